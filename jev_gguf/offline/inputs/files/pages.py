"""Read individual pages of a PDF or TIFF file."""

import io
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium
from PIL import ExifTags, Image

from jev_gguf.errors import RequestError
from jev_gguf.offline.inputs.files.text_layer import extract_page_text

_PAGE_DPI = 150
_MAX_PAGE_PIXELS = 2**22  # scanners often write one PDF point (1/72 inch) per pixel, which makes a page meters wide
_REOPEN_BYTES = 2**25


class Pdf:
    """A PDF that is reopened after about `_REOPEN_BYTES` of pages have been read.

    Opening takes time proportional to the page count, but PDFium caches all that it reads until the file is closed.
    After `close`, each page read reopens the file and closes it again.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._document: Any = None
        self._pages_since_open = 0
        try:
            file_size = path.stat().st_size
            self.page_count = len(self._ensure_open())
        except (pdfium.PdfiumError, OSError) as error:
            raise RequestError(f"the PDF is damaged or password-protected: {error}", code="invalid_row") from error
        self._max_pages_per_open = self.page_count * _REOPEN_BYTES // file_size

    def render_page(self, index: int) -> bytes:
        with self._open_page(index, "rendered") as page:
            scale = min(_PAGE_DPI / 72, math.sqrt(_MAX_PAGE_PIXELS / math.prod(page.get_size())))
            return encode_png(page.render(scale=scale).to_pil())

    def extract_text(self, index: int) -> str:
        """Return the page's text layer. Raise RenderingRequiredError if it does not represent the page's content."""
        with self._open_page(index, "read") as page:
            return extract_page_text(page)

    def close(self) -> None:
        self._max_pages_per_open = 0
        self._close_document()

    @contextmanager
    def _open_page(self, index: int, verb: str) -> Iterator[Any]:
        try:
            with closing(self._ensure_open()[index]) as page:
                yield page
        except (pdfium.PdfiumError, OSError, ValueError) as error:
            raise RequestError(f"the page cannot be {verb}: {error}", code="invalid_row") from error
        finally:
            self._pages_since_open += 1
            if self._pages_since_open >= self._max_pages_per_open:
                self._close_document()

    def _ensure_open(self) -> Any:
        if self._document is None:
            self._document = pdfium.PdfDocument(self._path)
            self._document.init_forms()  # otherwise filled-in form fields are rendered empty
        return self._document

    def _close_document(self) -> None:
        if self._document is not None:
            self._document.close()
        self._document, self._pages_since_open = None, 0


def read_tiff_page(path: Path, index: int) -> bytes:
    try:
        with Image.open(path, formats=["TIFF"]) as image:
            image.seek(index)
            return _encode_tiff_page(image)
    except (OSError, EOFError, ValueError, Image.DecompressionBombError) as error:
        raise RequestError(f"the page cannot be read: {error}", code="invalid_row") from error


def _encode_tiff_page(image: Image.Image) -> bytes:
    """Encode the current page as a TIFF with its resolution and color profile. PNG does not support CMYK."""
    # Read the tags directly, because Pillow's `info` retains a previous page's value for a tag that this page lacks.
    tags = image.getexif()
    x_resolution, y_resolution = tags.get(ExifTags.Base.XResolution), tags.get(ExifTags.Base.YResolution)
    icc_profile = tags.get(ExifTags.Base.InterColorProfile)
    if tags.get(ExifTags.Base.Orientation) in (5, 6, 7, 8):  # loading applies the orientation, which swaps the axes
        x_resolution, y_resolution = y_resolution, x_resolution
    resolution = {}
    if x_resolution and y_resolution and x_resolution > 0 and y_resolution > 0:
        resolution = {
            "x_resolution": x_resolution,
            "y_resolution": y_resolution,
            "resolution_unit": tags.get(ExifTags.Base.ResolutionUnit, 2),
        }
    page = image.convert("RGB") if image.mode == "YCbCr" else image.copy()
    page.info = {}
    buffer = io.BytesIO()
    page.save(buffer, "TIFF", compression="tiff_adobe_deflate", icc_profile=icc_profile, **resolution)
    return buffer.getvalue()


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
