"""Detect video containers by signature. FFmpeg's probing is unsafe here: its playlist formats open files and URLs."""

import re
from mmap import mmap
from typing import BinaryIO

type FileBuffer = bytes | mmap
FORMAT_NAMES = "MP4, MOV, WebM, MKV, AVI, WMV, FLV, MPEG or GIF"
SIGNATURE_BYTES = 3 * 192  # `detect_container` reads at most this many bytes
_SIGNATURES = {
    "mp4": rb".{4}(ftyp|moov|mdat|wide|free)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "gif": rb"GIF8",
    "avi": rb"RIFF.{4}AVI ",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "flv": rb"FLV\x01",
    "mpeg": rb"\x00\x00\x01\xba",
    # Three consecutive packets start with the sync byte "G". Packets are 188 bytes, or 192 with a camcorder timestamp,
    # and a capture may start mid-packet. Requiring a control byte excludes text such as TypeScript, which is also .ts.
    "mpegts": rb"(?=.{0,575}[\x01-\x08\x10-\x1a]).{0,191}?(G.{187}G.{187}G|G.{191}G.{191}G)",
}
# In other containers a seek may reach a non-keyframe, and each GIF frame is composited over the previous ones.
SEEKABLE_FORMATS = ("mp4", "matroska")
STREAM_FORMATS = ("mpeg", "mpegts")  # these declare no duration, and can be split or concatenated at any byte
# Container overhead per packet. In these formats packets are contiguous, so a much larger gap indicates corruption.
PACKET_OVERHEAD_BYTES = {"matroska": 32, "flv": 32, "mpegts": 4 * 192}
_AVI_CHUNK_ID = re.compile(rb"\d\d[A-Za-z_]{2}|ix\d\d|indx|LIST|JUN[KQ]")
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
_ASF_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


def detect_container(data: FileBuffer) -> str | None:
    """Return FFmpeg's name for the container format, or None if it is unsupported."""
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, data, re.DOTALL)), None)


def read_declared_size(data: FileBuffer, container: str) -> int | None:
    """Return the file size that the container declares, if any. A truncated file otherwise decodes without an error."""
    if container == "avi":
        size = int.from_bytes(data[4:8], "little")
        return 8 + size if 0 < size < 2**32 - 1 else None
    if container == "asf":
        offset = data.find(_ASF_PROPERTIES_GUID, 0, 2**16)
        size = int.from_bytes(data[offset + 40 : offset + 48], "little") if offset > 0 else 0
        return size or None
    if container == "matroska":
        segment_offset = data.find(_MATROSKA_SEGMENT_ID, 0, 256)
        offset = segment_offset + len(_MATROSKA_SEGMENT_ID)
        if segment_offset < 0 or offset >= len(data):
            return None
        width = 9 - data[offset].bit_length()  # an EBML integer has one additional byte per leading zero
        unknown_size = 2 ** (7 * width) - 1  # written by a live recorder, which cannot seek back to fill in the size
        size = int.from_bytes(data[offset : offset + width]) & unknown_size
        return None if size == unknown_size else offset + width + size
    if container == "mp4":
        offset = 0
        for _ in range(2**16):
            size, box_type = int.from_bytes(data[offset : offset + 4]), data[offset + 4 : offset + 8]
            size = int.from_bytes(data[offset + 8 : offset + 16]) if size == 1 else size
            if size < 8 or (offset + size > len(data) and box_type not in (b"mdat", b"moov", b"moof")):
                # End of file, or a camera's trailer. A fragmented file, or an mdat box of size 0, declares no size.
                return None if b"moof" in data[: 2**16] or box_type == b"mdat" else offset
            offset += size
            if offset > len(data):
                return offset
    return None


def find_avi_corruption(file: BinaryIO, end_offset: int) -> int | None:
    """Return the offset before `end_offset` at which an AVI's media chunks stop being contiguous, or None."""
    offset, in_media = 0, False
    while offset + 8 <= end_offset:
        file.seek(offset)
        header = file.read(12)
        chunk_id, size = header[:4], int.from_bytes(header[4:8], "little")
        if chunk_id in (b"RIFF", b"LIST") and header[8:] in (b"AVI ", b"AVIX", b"movi", b"rec "):
            in_media = header[8:] in (b"movi", b"rec ")
            offset += 12
            continue
        in_media = in_media and chunk_id != b"idx1"  # the index follows the media
        if in_media and (not _AVI_CHUNK_ID.fullmatch(chunk_id) or offset + 8 < end_offset < offset + 8 + size):
            return offset
        if not any(chunk_id):  # padding after the file's end
            break
        offset += 8 + size + size % 2
    return None
