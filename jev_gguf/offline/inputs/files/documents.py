"""Read a plain text file as one state, and distinguish it from a table saved as .txt."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path

from jev_gguf.common.text_file import TextFile
from jev_gguf.errors import JevError, RequestError
from jev_gguf.offline.inputs.column_names import STATE_NAMES
from jev_gguf.offline.inputs.rows import InputOptions
from jev_gguf.offline.inputs.tables.csv_file import CsvFile
from jev_gguf.offline.inputs.tables.header import MAX_HEADER_SEARCH_ROWS, find_header
from jev_gguf.offline.inputs.tables.records import TableRecord

TEXT_SUFFIXES = {".txt", ".text", ".md", ".markdown", ".rst"}


def read_document(path: Path, encoding: str | None, warn: Callable[..., None]) -> str:
    """Return the text with LF line endings. Errors are row-level RequestErrors, so other files are still processed."""
    try:
        text = "".join(TextFile(path, encoding, keep_code_fence=True, warn=warn).iter_lines()).rstrip("\0")
    except OSError as error:
        raise RequestError(f"the file cannot be read: {error.strerror}", code="invalid_row") from error
    except JevError as error:
        # Remove the path, so that the output does not depend on the location of the input directory.
        raise RequestError(str(error).replace(str(path), "the file"), code="invalid_row") from error
    if "\0" in text:
        raise RequestError("the file contains NUL bytes, so it is not plain text", code="invalid_row")
    if not text.strip():
        raise RequestError("the file is empty", code="invalid_row")
    return text


def is_table(file: CsvFile, input_options: InputOptions) -> bool:
    """Return whether the text file `file` is a table rather than one document.

    Flags that only apply to tables force True. Raise JevError if it looks tabular but no header can be identified.
    """
    if (
        input_options.list_required_columns()
        or input_options.header_line
        or input_options.labels_from
        or input_options.questions is None
    ):
        return True
    first_records = list(islice(file.iter_records(), MAX_HEADER_SEARCH_ROWS))
    try:
        header = find_header(file, input_options)
    except JevError:
        if _has_tabular_start(first_records, input_options):
            raise
        return False
    if len(header.cells) == 1:
        # The header may be a document title that equals a question id, such as INVOICE. --every in tokens suggests a
        # document, because one-line rows rarely need to be split.
        return not input_options.windows.tokens or header.names[0] in STATE_NAMES
    # A document can contain a table, so measure the prose. A table file's title and footer are short, or are headings.
    sentence_chars = table_chars = 0
    for record in file.iter_records():
        text = " ".join(record.cells)
        min_words = 4 if text.endswith((".", "!", "?")) else 8
        if 1 < len(record.cells) <= len(header.cells):
            table_chars += len(text)
        elif len(text.split()) >= min_words and not text.lstrip().startswith("#"):
            sentence_chars += len(text)
    if file.path.suffix.lower() != ".txt":
        return not sentence_chars
    return sentence_chars <= table_chars or header.line == first_records[0].line


def _has_tabular_start(first_records: list[TableRecord], input_options: InputOptions) -> bool:
    if not first_records or not first_records[0].cells:
        return False
    first_record = first_records[0]
    is_grid = (
        len(first_records) > 2
        and first_record.width > 1
        and all(len(record.cells) == first_record.width for record in first_records)
    )
    has_short_names = all(len(name.split()) <= 3 for name in first_record.cells)
    return first_record.names[0] in (*STATE_NAMES, input_options.id_name) or (is_grid and has_short_names)
