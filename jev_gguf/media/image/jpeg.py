"""Repair a JPEG that has no end-of-image marker. Some phones write a panorama trailer instead of it."""

import io
import re

from PIL import Image, JpegImagePlugin

_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # any marker but a restart marker ends a scan
_END_MARKER = b"\xff\xd9"
_NOISE = bytes(range(1, 255))
_TEST_PADDING = _NOISE + b"".join(bytes([0xFF, restart]) + _NOISE for restart in range(0xD0, 0xD8))


def add_end_marker(data: bytes) -> bytes | None:
    """Return `data` with an end-of-image marker after its scan, or None if the scan is incomplete."""
    file = io.BytesIO(data)
    header = JpegImagePlugin.JpegImageFile(file)
    scan_offset = file.tell()
    is_single_scan = (
        data.startswith(b"\xff\xda", scan_offset - 8 - 2 * len(header.getbands())) and "progressive" not in header.info
    )
    if not is_single_scan:
        return None
    match = _MARKER.search(data, scan_offset)
    scan_data = data[: match.start()] if match else data
    # libjpeg silently fills missing pixels with gray. A truncated scan is detected because padding changes its pixels.
    repaired, padded = scan_data + _END_MARKER, scan_data + _TEST_PADDING + _END_MARKER
    return repaired if _decode_thumbnail(repaired) == _decode_thumbnail(padded) else None


def _decode_thumbnail(data: bytes) -> bytes:
    image = Image.open(io.BytesIO(data), formats=["JPEG"])
    image.draft(None, (1, 1))
    return image.tobytes()
