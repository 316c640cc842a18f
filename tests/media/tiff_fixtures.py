"""TIFF files of pages and thumbnails."""

import io

from PIL import ExifTags, Image, TiffImagePlugin

PAGE_SIZE, THUMBNAIL_SIZE = (40, 20), (8, 4)


def encode_tiff(*sizes):
    buffer = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(buffer, new=True) as file:
        for size in sizes:
            Image.new("L", size).save(
                file, "TIFF", tiffinfo={ExifTags.Base.NewSubfileType: int(size == THUMBNAIL_SIZE)}
            )
            file.newFrame()
        return buffer.getvalue()
