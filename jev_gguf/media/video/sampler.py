"""Sample evenly spaced frames, with their presentation times, from a video file. One frame is in memory at a time."""

import bisect
import io
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image, ImageOps

from jev_gguf.errors import MediaError
from jev_gguf.media.video import container_formats
from jev_gguf.media.video.container import VideoContainer
from jev_gguf.schema import limits
from jev_gguf.schema.request import FrameSampling

DEFAULT_FRAME_COUNT = 8
_MAX_EXCERPT_PIXELS = 2**21  # per frame in `encode_excerpt`; about 1080p


class FrameSampler(VideoContainer):
    """The constructor selects frames by `sampling` from packet timestamps alone. `iter_frames` decodes them."""

    def __init__(self, source: bytes | Path, sampling: FrameSampling, param: str) -> None:
        super().__init__(source, param)
        self._keyframe_timestamps: list[int] = []
        with self._open_container() as (av_container, stream):
            timestamps = self._scan_timestamps(av_container, stream)
            self._first_timestamp, self._time_base = timestamps[0], stream.time_base
        time_base = self._time_base
        duration_s = self._end_s - float(timestamps[0] * time_base)
        if sampling.start and sampling.start >= duration_s:
            raise MediaError(f"is past the video's end at {duration_s:.1f} s", f"{param}.start")
        start_timestamp = timestamps[0] + round(sampling.start / time_base)
        end_timestamp = math.inf if sampling.end is None else timestamps[0] + round(sampling.end / time_base)
        # The frame that is displayed at `sampling.start` may have a much earlier timestamp.
        start_index = bisect.bisect_right(timestamps, start_timestamp) - 1
        end_index = bisect.bisect_right(timestamps, end_timestamp)
        visible_timestamps = timestamps[start_index:end_index]
        display_timestamps = [start_timestamp, *visible_timestamps[1:]]
        selected_indexes = _select_frame_indexes(display_timestamps, sampling, time_base)
        self._target_timestamps = [visible_timestamps[index] for index in selected_indexes]
        self.times = [self._to_seconds(display_timestamps[index]) for index in selected_indexes]

    def iter_frames(self) -> Iterator[Image.Image]:
        """Yield the selected frames, fitted to the first frame's size, since a screen recording can change size."""
        deadline, size = time.monotonic() + limits.MAX_VIDEO_DECODE_S, None
        with self._open_container() as (av_container, stream):
            decoded_frames = self._decode_frames(av_container, stream, self._first_timestamp)
            frame, current_timestamp = None, -math.inf
            for timestamp in self._target_timestamps:
                keyframe_index = bisect.bisect_right(self._keyframe_timestamps, timestamp) - 1
                if (
                    keyframe_index > 0
                    and self._keyframe_timestamps[keyframe_index] > current_timestamp
                    and self._format_name in container_formats.SEEKABLE_FORMATS
                ):
                    # Seek to the keyframe: in an open GOP, a seek to `timestamp` would overshoot.
                    av_container.seek(self._keyframe_timestamps[keyframe_index], stream=stream)
                    decoded_frames = self._decode_frames(av_container, stream, self._first_timestamp)
                while current_timestamp < timestamp:
                    if time.monotonic() > deadline:
                        raise self._make_error(
                            f"takes over {limits.MAX_VIDEO_DECODE_S:.0f} s to decode; send its frames"
                        )
                    next_frame = next(decoded_frames, None)
                    if next_frame is None:
                        if frame is None or self._format_name in container_formats.SEEKABLE_FORMATS:
                            raise self._make_error("ends before its last frame; send the complete file")
                        break  # a non-seekable file may be cut anywhere, even after frames that reference a later one
                    current_timestamp, frame = next_frame
                    if frame is None:
                        seconds = self._to_seconds(current_timestamp)
                        raise self._make_error(f"is corrupt or incomplete near {seconds:.1f} s; send the complete file")
                image = self._to_display_image(frame, stream)
                size = size or image.size
                yield image if image.size == size else ImageOps.pad(image, size)

    def encode_excerpt(self) -> bytes:
        """Encode the selected frames as a lossless video, at their original times. Frames over 1080p are downscaled."""
        try:
            self._write_excerpt(data := io.BytesIO())
        except av.FFmpegError as error:
            raise self._make_error(
                f"is too large to send, and its sampled frames cannot be re-encoded ({error.strerror})"
            ) from None
        return data.getvalue()

    def _write_excerpt(self, data: io.BytesIO) -> None:
        with av.open(data, "w", format="mov") as av_container:
            stream = av_container.add_stream(
                "png", time_base=self._time_base, options={"pred": "paeth", "compression_level": "1"}
            )
            # A single selected frame is listed twice, so deduplicate the timestamps.
            for timestamp, image in zip(dict.fromkeys(self._target_timestamps), self.iter_frames(), strict=False):
                if image.width * image.height > _MAX_EXCERPT_PIXELS:
                    image = ImageOps.scale(image, math.sqrt(_MAX_EXCERPT_PIXELS / (image.width * image.height)))
                frame = av.VideoFrame.from_ndarray(np.asarray(image.convert("RGBA")), format="rgba")
                frame.pts, frame.time_base = timestamp - self._target_timestamps[0], self._time_base
                if not frame.pts:
                    encoder = stream.codec_context
                    encoder.width, encoder.height, encoder.pix_fmt = image.width, image.height, "rgba"
                av_container.mux(stream.encode(frame))
            av_container.mux(stream.encode())

    def _to_seconds(self, timestamp: float) -> float:
        return float((timestamp - self._first_timestamp) * self._time_base)

    def _scan_timestamps(self, av_container: Any, stream: Any) -> list[int]:
        """Return every frame's timestamp in presentation order, and populate `_keyframe_timestamps`."""
        timestamps = []
        for timestamp, is_keyframe, _ in self._scan_packets(av_container, stream):
            timestamps.append(timestamp)
            if is_keyframe:
                self._keyframe_timestamps.append(timestamp)
            if len(timestamps) > limits.MAX_VIDEO_FILE_FRAMES:
                raise self._make_error(f"has more than {limits.MAX_VIDEO_FILE_FRAMES} frames; send a shorter video")
        self._keyframe_timestamps.sort()
        if self._keyframe_timestamps and self._format_name not in container_formats.SEEKABLE_FORMATS:
            # A captured stream may start mid-GOP, with frames that cannot be decoded.
            timestamps = [timestamp for timestamp in timestamps if timestamp >= self._keyframe_timestamps[0]]
        return sorted(set(timestamps))


def _select_frame_indexes(timestamps: list[int], sampling: FrameSampling, time_base: Any) -> list[int]:
    """Return the indexes of the `timestamps` nearest to evenly spaced times. A single index is returned twice.

    `timestamps` may be unevenly spaced, since the frame rate may be variable.
    """
    start_timestamp, end_timestamp = timestamps[0], timestamps[-1]
    frame_count = sampling.frame_count or (limits.MAX_FRAMES if sampling.fps else DEFAULT_FRAME_COUNT)
    target_timestamps: np.ndarray = np.linspace(start_timestamp, end_timestamp, frame_count)
    count_at_fps = int((end_timestamp - start_timestamp) * time_base * (sampling.fps or 0) + 1e-6) + 1
    if sampling.fps and count_at_fps <= frame_count:
        target_timestamps = start_timestamp + np.arange(count_at_fps) / float(sampling.fps * time_base)
    elif len(timestamps) <= frame_count:
        target_timestamps = np.array(timestamps)
    fractional_indexes = np.interp(target_timestamps, timestamps, np.arange(len(timestamps)))
    selected_indexes: list[int] = np.unique(fractional_indexes.round().astype(int)).tolist()
    return selected_indexes * 2 if len(selected_indexes) == 1 else selected_indexes
