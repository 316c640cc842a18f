"""Convert one file to rows: one for the file, one per page, or one per video window."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from jev_gguf.common.files import compute_sha256
from jev_gguf.common.warn_once import WarnOnce
from jev_gguf.errors import RequestError
from jev_gguf.media.image import tiff
from jev_gguf.offline.inputs.files import pages
from jev_gguf.offline.inputs.files.documents import read_document
from jev_gguf.offline.inputs.files.text_layer import RenderingRequiredError
from jev_gguf.offline.inputs.media_names import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from jev_gguf.offline.inputs.rows import Body, InputOptions, Row, make_error_row

log = logging.getLogger(__name__)


class FileRowReader:
    def __init__(self, input_options: InputOptions) -> None:
        self._input_options = input_options
        self._warn = WarnOnce(log)

    def iter_file_rows(self, name: str, path: Path) -> Iterator[Row]:
        suffix = path.suffix.lower()
        if suffix not in IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".pdf"}:
            encoding = self._input_options.encoding
            yield Row(name, cache(lambda: self._build_body(state=read_document(path, encoding, self._warn))))
            return
        file_row = Row(
            name, partial(self._load_file, path), media_digest=cache(lambda: compute_content_digest(path).hex())
        )
        try:
            if suffix == ".pdf":
                with closing(pages.Pdf(path)) as pdf:
                    yield from (self._make_pdf_page_row(file_row, pdf, index) for index in range(pdf.page_count))
            elif suffix in (".tif", ".tiff"):
                yield from self._iter_tiff_page_rows(file_row, path)
            elif suffix in VIDEO_SUFFIXES and self._input_options.windows.seconds:
                yield from self._iter_video_window_rows(file_row, path, self._input_options.windows.seconds)
            else:
                yield file_row
        except RequestError as error:
            yield make_error_row(name, str(error))

    def _load_file(self, path: Path) -> Body:
        if path.suffix.lower() in VIDEO_SUFFIXES:
            return self._build_body(videos=[{"data": path, "num_frames": self._input_options.windows.frames}])
        try:
            return self._build_body(images=[path.read_bytes()])
        except OSError as error:
            raise RequestError(f"the file cannot be read: {error.strerror}", code="invalid_row") from error

    def _make_pdf_page_row(self, file_row: Row, pdf: pages.Pdf, index: int) -> Row:
        image_row = self._make_part_row(file_row, f"page={index + 1}", "images", partial(pdf.render_page, index))
        if not self._input_options.as_text:
            return image_row
        try:
            return Row(image_row.id, partial(self._build_body, state=pdf.extract_text(index)), parent_row=file_row)
        except RequestError as error:
            return replace(make_error_row(image_row.id, str(error)), parent_row=file_row)
        except RenderingRequiredError as reason:
            self._warn(
                "%s %s, so it is rendered as an image, as are similar pages", image_row.id, reason, key=str(reason)
            )
            return image_row

    def _iter_tiff_page_rows(self, file_row: Row, path: Path) -> Iterator[Row]:
        tiff_pages = tiff.find_pages(path)
        if tiff_pages.has_thumbnails:
            # Change the digest, so that no --combine answer is reused from releases that counted thumbnails as pages.
            media_digest = cache(lambda: compute_content_digest(path).hex() + " without thumbnails")
            file_row = replace(file_row, media_digest=media_digest)
        # A damaged file is one row, so that decoding it reports the error.
        if tiff_pages.is_damaged or len(tiff_pages.indexes) == 1:
            yield file_row
            return
        # Page numbers count thumbnails, so an id in a stored output or a labels file always refers to the same image.
        for index in tiff_pages.indexes:
            load_page = partial(pages.read_tiff_page, path, index)
            yield self._make_part_row(file_row, f"page={index + 1}", "images", load_page)

    def _iter_video_window_rows(self, file_row: Row, path: Path, seconds: float) -> Iterator[Row]:
        # Imported lazily, because PyAV is slow to import.
        from jev_gguf.offline.inputs.windows.video_windows import VideoWindows, format_time_fragment

        windows = VideoWindows(path, seconds, self._input_options.windows)
        for warning in windows.warnings:
            self._warn("%s %s", file_row.id, warning, key=f"{file_row.id} {warning}")
        for span in windows.iter_spans():
            load_window = partial(windows.load_window, *span)
            yield self._make_part_row(file_row, format_time_fragment(*span), "videos", load_window)

    def _make_part_row(self, file_row: Row, fragment: str, field: str, load_content: Callable[[], object]) -> Row:
        """Return the row of one page or video window of `file_row`. `field` is "images" or "videos"."""

        def load_body() -> Body:
            return self._build_body(**{field: [load_content()]})

        return replace(file_row, id=f"{file_row.id}#{fragment}", load=load_body, parent_row=file_row)

    def _build_body(self, **fields: Any) -> Body:
        return {"state": "", **fields, "questions": self._input_options.questions}


def compute_content_digest(path: Path) -> bytes:
    try:
        # Read only regular files: a FIFO would block indefinitely.
        return bytes.fromhex(compute_sha256(path)) if path.is_file() else b"unreadable"
    except OSError:
        return b"unreadable"
