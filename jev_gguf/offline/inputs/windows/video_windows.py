"""Split a video into time windows, each sampled as a short list of frames."""

import math
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from jev_gguf.errors import MediaError
from jev_gguf.media.video.sequential_reader import SequentialVideoReader
from jev_gguf.offline.inputs.rows import Windowing

_ERROR_PARAM = "videos.0"  # the request field that a MediaError reports; a window is its request's only video
_MAX_FRAME_PIXELS = 2**20  # limits the memory of in-flight windows; above the frame resolution of the OneJev models


class VideoWindows:
    """The time windows of one video. All sample frames from one uniform time grid, so overlapping ones share frames."""

    def __init__(self, path: Path, seconds: float, windows: Windowing) -> None:
        self._reader = SequentialVideoReader(path, _ERROR_PARAM)
        self.warnings = self._reader.warnings
        self._duration_s = max(self._reader.duration_s, 0.001)
        self._window_s, self._stride_s = seconds, seconds - windows.overlap_seconds
        self._frames_per_window = windows.frames_per_window
        self._frame_interval_s = min(seconds, self._duration_s) / self._frames_per_window
        self._frame_iterator: Iterator[Image.Image | None] | None = None
        self._next_grid_index = 0  # the grid index of the next frame from `_frame_iterator`
        self._previous_frames: dict[int, Image.Image | None] = {}  # the previous window's frames, by grid index

    def iter_spans(self) -> Iterator[tuple[float, float]]:
        for index in count():
            start = index * self._stride_s
            # A remainder too short to contain a grid point is merged into the previous window.
            if start + self._window_s + self._frame_interval_s / 2 >= self._duration_s:
                yield start, self._duration_s
                return
            yield start, start + self._window_s

    def load_window(self, start: float, end: float) -> dict[str, Any]:
        """Return an item for a request's `videos`. If windows are loaded in order, the file is decoded only once."""
        first_index = self._to_grid_index(start)
        frame_count = min(self._frames_per_window, max(2, self._to_grid_index(end) - first_index))
        grid_indexes = range(first_index, first_index + frame_count)
        cached_frames = self._previous_frames
        self._previous_frames = {
            grid_index: cached_frames[grid_index] if grid_index in cached_frames else self._decode_frame(grid_index)
            for grid_index in grid_indexes
        }
        frames = []
        for grid_index, frame in self._previous_frames.items():
            if frame is None:
                raise MediaError(f"is damaged near {self._to_seconds(grid_index):.1f} s", _ERROR_PARAM)
            frames.append(frame)
        size = frames[0].size  # the frame size can change mid-stream, as in a recording of a resized window
        return {
            "frames": [image if image.size == size else ImageOps.pad(image, size) for image in frames],
            "fps": 1 / self._frame_interval_s,
        }

    def _decode_frame(self, grid_index: int) -> Image.Image | None:
        frame_iterator, self._frame_iterator = self._frame_iterator, None  # stays None if the generator raises
        if frame_iterator is None or grid_index < self._next_grid_index:
            frame_iterator = self._reader.iter_frames(map(self._to_seconds, count(grid_index)))
            self._next_grid_index = grid_index
        for _ in range(grid_index - self._next_grid_index + 1):
            frame = next(frame_iterator)
        self._frame_iterator, self._next_grid_index = frame_iterator, grid_index + 1
        if frame is None or frame.width * frame.height <= _MAX_FRAME_PIXELS:
            return frame
        return ImageOps.scale(frame, math.sqrt(_MAX_FRAME_PIXELS / (frame.width * frame.height)))

    def _to_seconds(self, grid_index: int) -> float:
        return (grid_index + 0.5) * self._frame_interval_s

    def _to_grid_index(self, seconds: float) -> int:
        """Return the index of the first grid point at or after `seconds`."""
        return math.ceil(seconds / self._frame_interval_s - 0.5 - 1e-9)


def format_time_fragment(start: float, end: float) -> str:
    """Format a span as a media fragment (`t=START,END`), which browsers accept in a video URL."""
    return "t=" + ",".join(f"{seconds:.3f}".rstrip("0").rstrip(".") for seconds in (start, end))
