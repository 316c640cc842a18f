"""Base class of the two video readers: opens a file safely, scans its timestamps, and converts frames for display.

`FrameSampler` indexes every frame, so that it can seek to a request's samples, and rejects a file at any corruption.
`SequentialVideoReader` builds no index, so `jev-gguf batch` can read a file of any length, and skips corrupt ranges.
"""

import heapq
import io
import mmap
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
from av.sidedata.sidedata import SideDataContainer
from PIL import Image, ImageOps

from jev_gguf.errors import MediaError
from jev_gguf.media import color
from jev_gguf.media.image.loader import validate_size
from jev_gguf.media.sizes import Size
from jev_gguf.media.video import container_formats
from jev_gguf.schema import limits

type TimestampedFrame = tuple[float, Any]  # a timestamp and its frame, which is None if it cannot be decoded
# FFmpeg demuxes video packets a few frames late, so a corrupt packet or another stream's packet that is stored between
# two frames can be returned up to this many frames before them.
_DEMUX_DELAY_FRAMES = 3


class PacketInfo(NamedTuple):
    timestamp: int
    is_keyframe: bool
    follows_corruption: bool  # a corrupt packet or an unexplained byte gap shortly precedes this frame


class VideoContainer:
    """A video file's container format, frame size and duration. A file on disk is never read into memory in full."""

    # Set once `_scan_packets` has finished.
    size: Size  # before rotation
    _end_s: float  # the end time, on the file's own timeline, which need not start at 0
    _declared_duration_s: float  # 0 if the file declares no duration
    _last_packet_end_offset = 0

    def __init__(self, source: bytes | Path, param: str) -> None:
        self._source, self._param = source, param
        with self._map_file() as data:
            format_name = container_formats.detect_container(data)
            if format_name is None:
                raise self._make_error(
                    f'is not an {container_formats.FORMAT_NAMES} file; convert it, or send its "frames"'
                )
            self._format_name = format_name
            self._file_size, self._declared_size = len(data), container_formats.read_declared_size(data, format_name)

    @contextmanager
    def _map_file(self) -> Iterator[container_formats.FileBuffer]:
        if isinstance(self._source, bytes):
            yield self._source
            return
        try:
            with self._source.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                yield data
        except ValueError:  # from mmap
            raise self._make_error("is an empty file") from None
        except OSError as error:
            raise self._make_error(f"cannot be read ({error.strerror})") from None

    def _open_source(self) -> BinaryIO:
        return io.BytesIO(self._source) if isinstance(self._source, bytes) else self._source.open("rb")

    def _scan_packets(self, av_container: Any, stream: Any) -> Iterator[PacketInfo]:
        """Yield each frame's packet metadata in storage order, then validate the file."""
        frame_count, end_s, last_keyframe, previous_packet = 0, 0.0, None, None
        is_mpeg_stream = self._format_name in container_formats.STREAM_FORMATS
        # One second, since a browser's recorder may repeat a timestamp.
        timestamp_tolerance = 0 if is_mpeg_stream else 1 / stream.time_base
        corrupt_until_frame = 0  # a frame index
        overhead_bytes = container_formats.PACKET_OVERHEAD_BYTES.get(self._format_name, 0)
        # The size of the other streams' packets before each recent frame.
        other_stream_bytes = deque([0], maxlen=_DEMUX_DELAY_FRAMES)
        for packet in iter_packets(av_container):
            timestamp = get_timestamp(packet)
            if packet.is_corrupt:
                corrupt_until_frame = frame_count + _DEMUX_DELAY_FRAMES
            if timestamp is None or packet.is_corrupt or not packet.time_base:
                continue
            self._last_packet_end_offset = max(self._last_packet_end_offset, (packet.pos or 0) + packet.size)
            end_s = max(end_s, float((timestamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != stream.index or packet.is_discard:
                other_stream_bytes[-1] += packet.size + overhead_bytes
                continue
            if packet.is_keyframe and last_keyframe is not None and timestamp <= last_keyframe - timestamp_tolerance:
                raise self._make_error(
                    f"has a timestamp that jumps back after {frame_count} frames, as in concatenated recordings; "
                    "send each recording separately, or convert it to MP4"
                )
            if packet.is_keyframe:
                last_keyframe = timestamp
            has_byte_gap = self._has_byte_gap(previous_packet, packet, sum(other_stream_bytes))
            yield PacketInfo(timestamp, packet.is_keyframe, frame_count < corrupt_until_frame or has_byte_gap)
            frame_count, previous_packet = frame_count + 1, packet
            other_stream_bytes.append(0)
        self._declared_duration_s = declared_duration_s = (
            0 if is_mpeg_stream else (av_container.duration or 0) / av.time_base
        )
        # A screen recording has no frames during a static ending, so the declared size is more reliable than duration.
        is_truncated = (
            self._file_size < self._declared_size if self._declared_size else end_s + 0.5 < 0.95 * declared_duration_s
        )
        if is_truncated:
            raise self._make_error(f"ends after {end_s:.1f} s, before its declared length; send the complete file")
        width, height = stream.codec_context.width, stream.codec_context.height
        if previous_packet is None or not width:
            raise self._make_error("contains no frames")
        if self._format_name == "avi":
            self._validate_avi(previous_packet, stream.frames)
        self.size = round(width * (stream.sample_aspect_ratio or 1)), height
        validate_size(self.size, self._param)
        self._end_s = max(end_s, declared_duration_s)

    def _has_byte_gap(self, previous_packet: Any, packet: Any, other_stream_bytes: int) -> bool:
        overhead_bytes = container_formats.PACKET_OVERHEAD_BYTES.get(self._format_name)
        if previous_packet is None or overhead_bytes is None:
            return False
        # A frame's alpha channel is stored as side data, which `size` excludes.
        max_distance = 3 * previous_packet.size + other_stream_bytes + 8 * overhead_bytes
        return bool(packet.pos and previous_packet.pos and packet.pos - previous_packet.pos > max_distance)

    def _validate_avi(self, last_packet: Any, declared_frame_count: int) -> None:
        """Raise if FFmpeg skipped a corrupt frame. AVI timestamps are frame counts, so later ones would be too low."""
        missing_frame_count = declared_frame_count - (last_packet.dts + 1)
        if not missing_frame_count:
            return
        # Intact files can also declare a wrong frame count, or end with empty frames.
        end_offset = self._file_size if missing_frame_count > 0 else last_packet.pos
        with self._open_source() as source:
            corruption_offset = container_formats.find_avi_corruption(source, end_offset)
        if corruption_offset is not None:
            raise self._make_error(
                f"is damaged at byte {corruption_offset}, so the times of its later frames are unknown; "
                "copy it again, or convert it to MP4"
            )

    def _decode_frames(self, av_container: Any, stream: Any, first_timestamp: float) -> Iterator[TimestampedFrame]:
        """Yield the frames in presentation order. `first_timestamp` is that of the first decodable frame."""
        # These containers assign timestamps in decoding order, which differs from presentation order with B-frames.
        needs_reordering = self._format_name in ("avi", "asf") and stream.codec_context.has_b_frames
        pending_timestamps: list[int] = []  # a min-heap; the minimum belongs to the next frame in presentation order
        current_timestamp = first_timestamp
        for packet in iter_packets(av_container, stream):
            timestamp = get_timestamp(packet)
            try:
                frames = packet.decode()
            except av.FFmpegError:
                if timestamp is not None and timestamp >= first_timestamp:
                    yield timestamp, None
                continue
            if needs_reordering and timestamp is not None and timestamp >= first_timestamp:
                heapq.heappush(pending_timestamps, timestamp)
            for frame in frames:
                if pending_timestamps:
                    current_timestamp = heapq.heappop(pending_timestamps)
                elif frame.pts is not None:
                    current_timestamp = frame.pts
                yield current_timestamp, frame
            # Timestamps in excess of the decoder's reorder depth belong to frames that it dropped without an error.
            while len(pending_timestamps) > stream.codec_context.reorder_depth:
                heapq.heappop(pending_timestamps)

    def _to_display_image(self, frame: Any, stream: Any) -> Image.Image:
        has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
        # threads=1: PyAV caches its scaler, and a forked child process would deadlock waiting for the scaler's threads.
        image = Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24", threads=1))
        if lut := color.build_lut(stream.codec_context.color_primaries, stream.codec_context.color_trc):
            image = image.filter(lut)
        if stream.sample_aspect_ratio and stream.sample_aspect_ratio != 1:
            display_size = round(image.width * stream.sample_aspect_ratio), image.height
            validate_size(display_size, self._param)
            image = image.resize(display_size, Image.Resampling.BICUBIC)
        # `frame.side_data` would create a reference cycle, which retains each frame until garbage collection.
        matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
        return image if matrix is None else _apply_display_matrix(image, bytes(matrix))

    @contextmanager
    def _open_container(self) -> Iterator[tuple[Any, Any]]:
        options: dict[str, Any] = {"max_pixels": str(limits.MAX_VIDEO_PIXELS)}
        try:
            with (
                self._open_source() as source,
                av.open(source, "r", format=self._format_name, options=options) as av_container,
            ):
                stream = av_container.streams.best("video")
                if not isinstance(stream, av.VideoStream) or stream.codec_context is None or not stream.time_base:
                    raise self._make_error("contains no decodable video stream")
                width, height = stream.codec_context.width, stream.codec_context.height
                if width * height > limits.MAX_VIDEO_PIXELS:
                    raise self._make_error(f"is {width}x{height}; scale it down to 8K or less")
                stream.codec_context.options = options
                yield av_container, stream
        except (av.FFmpegError, ValueError, OverflowError, OSError) as error:
            reason = getattr(error, "strerror", None) or error
            raise self._make_error(f"is a corrupt or incomplete video ({reason}); send the complete file") from None

    def _make_error(self, message: str) -> MediaError:
        return MediaError(message, self._param)


def _apply_display_matrix(image: Image.Image, matrix: bytes) -> Image.Image:
    """Apply the nearest of the eight rotations and flips to `matrix`, which maps (x, y) to (ax + cy, bx + dy)."""
    a, b, _, c, d = struct.unpack_from("5i", matrix)
    if abs(b) > abs(a):
        image, a, d = image.transpose(Image.Transpose.TRANSPOSE), c, b
    if a < 0:
        image = ImageOps.mirror(image)
    return ImageOps.flip(image) if d < 0 else image


def iter_packets(av_container: Any, *streams: Any) -> Iterator[Any]:
    # After flushing the known streams at end of file, PyAV raises IndexError for a stream that first appeared mid-file.
    with suppress(IndexError):
        yield from av_container.demux(*streams)


def get_timestamp(packet: Any) -> int | None:
    timestamp: int | None = packet.dts if packet.pts is None else packet.pts
    return timestamp
