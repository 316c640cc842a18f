"""Read a video file sequentially. No per-frame state is stored, so the file may be of any length."""

import math
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from jev_gguf.media.video import container_formats
from jev_gguf.media.video.container import VideoContainer

_GAP_WARNING_THRESHOLD_S, _MAX_TIMESTAMP_JUMP_S = 2, 60
_MIN_CORRUPTION_GAP_S = 0.5  # if corruption causes a shorter gap, the preceding frame substitutes for the lost frames
# Seek this far before the target: in an open GOP, leading B-frames follow a keyframe but reference the previous GOP.
_SEEK_MARGIN_S = 2


class SequentialVideoReader(VideoContainer):
    def __init__(self, path: Path, param: str) -> None:
        """`param` is the request field that errors name."""
        super().__init__(path, param)
        first_timestamp = first_keyframe_timestamp = math.inf
        last_timestamp, frame_count = -math.inf, 0
        longest_gap = 0.0, 0.0  # the longest gap between two frames, and the timestamp at which it starts
        self._lost_ranges: list[tuple[float, float]] = []  # the timestamps that bound each range lost to corruption
        with self._open_container() as (av_container, stream):
            self._time_base = stream.time_base
            for timestamp, is_keyframe, follows_corruption in self._scan_packets(av_container, stream):
                if frame_count:
                    gap = timestamp - last_timestamp
                    if follows_corruption and gap * self._time_base > _MIN_CORRUPTION_GAP_S:
                        self._lost_ranges.append((last_timestamp, timestamp))
                    longest_gap = max(longest_gap, (gap, last_timestamp))
                first_timestamp, last_timestamp = min(first_timestamp, timestamp), max(last_timestamp, timestamp)
                frame_count += 1
                if is_keyframe:
                    first_keyframe_timestamp = min(first_keyframe_timestamp, timestamp)
        # A captured stream may start mid-GOP, with frames that cannot be decoded.
        may_start_mid_gop = (
            self._format_name not in container_formats.SEEKABLE_FORMATS and first_keyframe_timestamp < math.inf
        )
        self._first_timestamp = first_keyframe_timestamp if may_start_mid_gop else first_timestamp
        self._last_timestamp = last_timestamp
        span_s = float((last_timestamp - first_timestamp) * self._time_base)
        frame_interval_s = span_s / (frame_count - 1) if frame_count > 1 else math.inf
        # Clamp `_end_s` to one frame after `last_timestamp`: one invalid timestamp or duration can inflate it by hours.
        last_frame_end_s = float(last_timestamp * self._time_base) + frame_interval_s
        end_s = max(self._declared_duration_s, min(self._end_s, last_frame_end_s))
        self.duration_s = end_s - float(self._first_timestamp * self._time_base)
        # The container's seek index may follow the last packet, so some trailing bytes are normal.
        self._has_trailing_data = self._file_size - self._last_packet_end_offset > max(0.2 * self._file_size, 2**16)
        if self._has_trailing_data and self.duration_s - self._to_seconds(last_timestamp) > _MIN_CORRUPTION_GAP_S:
            self._lost_ranges.append((last_timestamp, math.inf))
        gap_s, gap_start_s = float(longest_gap[0] * self._time_base), self._to_seconds(longest_gap[1])
        self.warnings = list(self._check_gaps(gap_s, gap_start_s, frame_interval_s))

    def _check_gaps(self, gap_s: float, gap_start_s: float, frame_interval_s: float) -> Iterator[str]:
        """Raise for definite corruption, and yield a warning for each symptom that an intact file can also have."""
        last_frame_s = self._to_seconds(self._last_timestamp)
        is_mpeg_stream = self._format_name in container_formats.STREAM_FORMATS
        exceeds_declared_duration = 0 < self._declared_duration_s < last_frame_s - _MAX_TIMESTAMP_JUMP_S
        if gap_s > _MAX_TIMESTAMP_JUMP_S and (is_mpeg_stream or exceeds_declared_duration):
            raise self._make_error(
                f"has a timestamp that jumps by {gap_s:.0f} s at {gap_start_s:.1f} s, as in concatenated or damaged "
                "recordings; send each recording separately, or convert it to MP4"
            )
        gap_s, gap_start_s = max((gap_s, gap_start_s), (self.duration_s - last_frame_s, last_frame_s))
        if gap_s > max(_GAP_WARNING_THRESHOLD_S, 2 * frame_interval_s):
            yield (
                f"has no frames from {gap_start_s:.1f} s to {gap_start_s + gap_s:.1f} s, where it is static or "
                "damaged; an --every window in that range fails if corruption is detected, and otherwise uses the "
                "last frame before the gap"
            )
        if self._has_trailing_data:
            trailing_fraction = 1 - self._last_packet_end_offset / self._file_size
            yield f"has no frames in its last {trailing_fraction:.0%} of bytes, so it may be damaged"

    def _to_seconds(self, timestamp: float) -> float:
        return float((timestamp - self._first_timestamp) * self._time_base)

    def iter_frames(self, times: Iterator[float]) -> Iterator[Image.Image | None]:
        """Yield the frame displayed at each of the ascending `times`, or None where the file is damaged."""
        target_timestamps = (self._first_timestamp + math.floor(seconds / self._time_base + 1e-6) for seconds in times)
        target_timestamp = next(target_timestamps, None)
        if target_timestamp is None:
            return
        # A seek may overshoot, or reach a non-keyframe. In that case, decode from the start of the file.
        attempts = (True, False) if self._format_name in container_formats.SEEKABLE_FORMATS else (False,)
        for may_seek in attempts:
            with self._open_container() as (av_container, stream):
                seek_timestamp = int(min(target_timestamp, self._last_timestamp) - _SEEK_MARGIN_S / self._time_base)
                is_seeking = may_seek and seek_timestamp > self._first_timestamp
                if is_seeking:
                    av_container.seek(seek_timestamp, stream=stream)
                decoded_frames = self._decode_frames(av_container, stream, self._first_timestamp)
                frame_timestamp, current_frame = next(decoded_frames, (self._first_timestamp, None))
                if is_seeking and not (
                    current_frame and current_frame.key_frame and frame_timestamp <= target_timestamp
                ):
                    continue
                next_frame = next(decoded_frames, None)
                while target_timestamp is not None:
                    while next_frame and next_frame[0] <= target_timestamp:
                        current_frame, next_frame = next_frame[1], next(decoded_frames, None)
                    is_lost = any(
                        range_start < target_timestamp < range_end for range_start, range_end in self._lost_ranges
                    )
                    yield None if current_frame is None or is_lost else self._to_display_image(current_frame, stream)
                    target_timestamp = next(target_timestamps, None)
                return
