"""Select the reader for an input path."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from jev_gguf.common.text_file import TextFile
from jev_gguf.errors import JevError
from jev_gguf.offline.inputs.files.directory import DirectorySource, is_media_file
from jev_gguf.offline.inputs.files.documents import TEXT_SUFFIXES, is_table
from jev_gguf.offline.inputs.media_names import VIDEO_SUFFIXES
from jev_gguf.offline.inputs.rows import InputOptions, Row, RowSource
from jev_gguf.offline.inputs.tables.csv_file import CsvFile
from jev_gguf.offline.inputs.tables.jsonl import JsonlSource
from jev_gguf.offline.inputs.tables.row_ids import DistinctIdSource
from jev_gguf.offline.inputs.tables.table import TableSource
from jev_gguf.offline.inputs.tables.workbook import Workbook, is_workbook

log = logging.getLogger(__name__)


def count_rows(path: Path, rows: Iterable[Row]) -> int:
    row_count = sum(1 for _ in rows)
    if not row_count:
        expected_content = "images, videos or PDFs, and no text files" if is_media_input(path) else "rows"
        raise JevError(f"{path} has no {expected_content}")
    return row_count


def is_media_input(path: Path) -> bool:
    """Return whether `path` is an image, a video, a PDF or any directory, even one of text files."""
    return path.is_dir() or (path.is_file() and is_media_file(path))


def create_reader(path: Path, input_options: InputOptions) -> RowSource:
    """Create the row source for `path`. File-level errors are raised here, before a model is loaded."""
    suffix = path.suffix.lower()
    if path.is_file():
        _validate_flags(path, input_options)
    if is_media_input(path):
        return DirectorySource(path, input_options)
    if is_workbook(path):
        return DistinctIdSource(TableSource(Workbook(path, input_options.sheet), input_options))
    file = TextFile(path, input_options.encoding)
    if input_options.as_text:
        return DirectorySource(path, input_options)
    if suffix in (".csv", ".tsv"):
        return DistinctIdSource(TableSource(CsvFile(file), input_options))
    first_line = next((line.strip() for line in file.iter_lines() if line.strip()), "")
    # A text document may start with template braces, so `{` alone does not identify JSON.
    starts_as_json = re.match(r'\{\s*("|}|$)', first_line) if suffix in TEXT_SUFFIXES else first_line.startswith("{")
    if suffix in (".jsonl", ".ndjson", ".json") or starts_as_json:
        return DistinctIdSource(JsonlSource(file, input_options))
    grid = CsvFile(file)
    try:
        if suffix in TEXT_SUFFIXES:
            if not is_table(grid, input_options):
                log.info("Reading %s as one document; if it is a table, specify the state column with --column", path)
                return DirectorySource(path, input_options)
            log.info("Reading %s as a table; if it is one document, pass --as-text", path)
        return DistinctIdSource(TableSource(grid, input_options))
    except JevError as error:
        if input_options.list_required_columns() or input_options.header_line or input_options.labels_from:
            raise
        raise JevError(f"{error}. If it is one document, pass --as-text") from None


def _validate_flags(path: Path, input_options: InputOptions) -> None:
    """Reject flags that have no effect on the file `path`. Directories are exempt, because their file types vary."""
    suffix, windows, is_media = path.suffix.lower(), input_options.windows, is_media_file(path)
    if (windows.seconds or windows.frames) and not (is_media and suffix in VIDEO_SUFFIXES):
        raise JevError(f"{path} is not a video; --frames and --every in seconds apply to video files and directories")
    if windows.tokens and is_media and not (suffix == ".pdf" and input_options.as_text):
        hint = "also pass --as-text" if suffix == ".pdf" else "a video is split by time, as with --every 5s"
        raise JevError(f"--every in tokens splits text, but {path} is read as images; {hint}")
    if input_options.sheet is not None and not is_workbook(path):
        raise JevError(f"{path} is not a workbook; omit --sheet")
    if input_options.as_text and (is_workbook(path) or (is_media and suffix != ".pdf")):
        raise JevError(f"{path} is neither plain text nor a PDF; omit --as-text")
