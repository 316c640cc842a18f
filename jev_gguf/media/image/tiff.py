"""Distinguish the pages of a TIFF file from its thumbnails."""

import io
import itertools
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image

_THUMBNAIL_FLAG = 1  # the NewSubfileType bit for a reduced-resolution copy of another image


class PageScanResult(NamedTuple):
    indexes: list[int]  # frame indexes for Pillow's `seek`, which also counts thumbnails
    is_damaged: bool = False  # a read error ended the scan, so later pages are missing from `indexes`
    is_over_limit: bool = False  # the file has more than `max_images` images, and the rest were not read
    has_thumbnails: bool = False


def find_pages(source: bytes | Path, max_images: int | None = None) -> PageScanResult:
    """Find every image that is not a thumbnail. Index 0 is always included, even if it is unreadable."""
    indexes = [0]
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=["TIFF"]) as image:
            for index in itertools.count(1):
                image.seek(index)
                if index == max_images:
                    break
                if not image.getexif().get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_FLAG:
                    indexes.append(index)
    except EOFError:
        return PageScanResult(indexes, has_thumbnails=len(indexes) < index)
    except Exception:  # Pillow raises many exception types on a damaged file
        return PageScanResult(indexes, is_damaged=True)
    return PageScanResult(indexes, is_over_limit=True)
