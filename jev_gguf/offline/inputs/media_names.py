"""Recognize images and videos by file name, in a directory or in a column value."""

import json
import re
from contextlib import suppress
from typing import Any

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif"}
VIDEO_SUFFIXES = {
    ".mp4",
    ".m4v",
    ".mov",
    ".webm",
    ".mkv",
    ".avi",
    ".flv",
    ".mpg",
    ".mpeg",
    ".wmv",
    ".m2ts",
    ".mts",
    ".ts",
}
TYPESCRIPT_SUFFIXES = {".ts", ".mts"}  # the VIDEO_SUFFIXES that TypeScript source files also use

_SUFFIX_PATTERN = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES | VIDEO_SUFFIXES)))
_MEDIA_NAME = re.compile(rf"data:(image|video)/.*|[^\n]*({_SUFFIX_PATTERN})(?:\?\S*)?", re.IGNORECASE | re.DOTALL)
# A separator counts only after a suffix, because file names and data URLs can also contain these characters.
_SEPARATOR = re.compile(rf"({_SUFFIX_PATTERN})\s*[;,|\n]\s*", re.IGNORECASE)


def parse_media_names(value: object) -> list[object]:
    """Parse a cell or field value: one file name, several delimited file names, or a JSON list."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, str):
        return [name for name in _SEPARATOR.sub("\\1\0", value.strip()).split("\0") if name]
    return value if isinstance(value, list) else [] if value is None else [value]


def is_media_name(name: object) -> bool:
    match = isinstance(name, str) and _MEDIA_NAME.fullmatch(name)
    return bool(match and (match[2] or "").lower() not in TYPESCRIPT_SUFFIXES)


def add_media(body: dict[str, Any], column: str, value: object) -> None:
    """Append each file name in `value` to the `images` or `videos` of `body`."""
    for name in parse_media_names(value):
        match = _MEDIA_NAME.fullmatch(name) if isinstance(name, str) else None
        has_video_name = match and (match[1] == "video" or (match[2] or "").lower() in VIDEO_SUFFIXES)
        field = "videos" if has_video_name or column in ("video", "videos") else "images"
        body[field] = [*parse_media_names(body.get(field)), name]
