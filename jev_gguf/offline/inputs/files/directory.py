"""Select and order the input files: a single file, or all supported files under a directory."""

import hashlib
import logging
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from jev_gguf.errors import JevError
from jev_gguf.media.video import container_formats
from jev_gguf.offline.inputs.files.documents import TEXT_SUFFIXES
from jev_gguf.offline.inputs.files.file_rows import FileRowReader, compute_content_digest
from jev_gguf.offline.inputs.media_names import IMAGE_SUFFIXES, TYPESCRIPT_SUFFIXES, VIDEO_SUFFIXES
from jev_gguf.offline.inputs.rows import InputOptions, Row

log = logging.getLogger(__name__)

_MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".pdf"}


class DirectorySource:
    def __init__(self, path: Path, input_options: InputOptions, ignored_suffixes: Collection[str] = ()) -> None:
        if input_options.questions is None:
            raise JevError(f"--questions is required for {path}")
        if input_options.keep:
            raise JevError(f"{path} has no columns; omit --keep, or pass --keep-text to keep its text")
        if input_options.list_required_columns() or input_options.header_line:
            flags = "--column, --id-column, --label-column" if input_options.labels_from else "--column, --id-column"
            raise JevError(f"{path} has no columns; omit {flags}, --media-column and --header-line")
        self._path = path
        self._iter_file_rows = FileRowReader(input_options).iter_file_rows
        self._excluded_files = {file.resolve() for file in input_options.excluded_files}
        self._ignored_suffixes = ignored_suffixes
        skipped_names = (name for name, file in _walk_files(path) if not self._should_read(file))
        if example := next(skipped_names, None):
            skipped_count = 1 + sum(1 for _ in skipped_names)
            log.info("Skipping files that are not text, image, video or PDF: %d, such as %s", skipped_count, example)

    def compute_digest(self) -> str:
        hasher = hashlib.sha256()
        for name, path in self._iter_files():
            hasher.update(os.fsencode(name) + b"\0" + compute_content_digest(path))
        return hasher.hexdigest()

    def iter_rows(self) -> Iterator[Row]:
        for name, path in self._iter_files():
            yield from self._iter_file_rows(name, path)

    def _iter_files(self) -> Iterator[tuple[str, Path]]:
        return ((name, path) for name, path in _walk_files(self._path) if self._should_read(path))

    def _should_read(self, path: Path) -> bool:
        if path.suffix.lower() in self._ignored_suffixes:
            return False
        is_text = path.suffix.lower() in TEXT_SUFFIXES and path.resolve() not in self._excluded_files
        return is_text or path == self._path or is_media_file(path)


def is_media_file(path: Path) -> bool:
    """Return whether `path` is an image, a video or a PDF. A .ts or .mts file must have an MPEG-TS signature."""
    suffix = path.suffix.lower()
    if suffix not in TYPESCRIPT_SUFFIXES or not path.is_file():
        return suffix in _MEDIA_SUFFIXES - TYPESCRIPT_SUFFIXES
    try:
        with path.open("rb") as file:
            return container_formats.detect_container(file.read(container_formats.SIGNATURE_BYTES)) == "mpegts"
    except OSError:
        return True  # so that the unreadable file produces an error row


def _walk_files(root: Path) -> Iterator[tuple[str, Path]]:
    if not root.is_dir():
        yield root.name, root
        return
    for directory, subdirectories, files in os.walk(root, onerror=_raise_error):
        subdirectories[:] = _sort_visible_names(subdirectories)
        for name in _sort_visible_names(files):
            path = Path(directory, name)
            yield path.relative_to(root).as_posix(), path


def _raise_error(error: OSError) -> None:
    raise error


def _sort_visible_names(names: list[str]) -> list[str]:
    """Drop hidden names, and sort the rest in natural order: scan2 before scan10."""

    def make_sort_key(name: str) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name

    return sorted((name for name in names if not name.startswith(".") and name != "__MACOSX"), key=make_sort_key)
