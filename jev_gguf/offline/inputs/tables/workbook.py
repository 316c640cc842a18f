"""Read an Excel sheet as the same records that its CSV export would produce."""

import gzip
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import BinaryIO
from zipfile import BadZipFile, ZipFile

from jev_gguf.common.files import compute_sha256
from jev_gguf.common.names import normalize_name
from jev_gguf.errors import JevError
from jev_gguf.offline.inputs.rows import TypedCell
from jev_gguf.offline.inputs.tables.records import TableRecord
from jev_gguf.offline.inputs.tables.xlsx import SheetLayout, XlsxFile

log = logging.getLogger(__name__)

ZIP_MAGIC, OLE_MAGIC = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
MAX_DECOMPRESSED_BYTES = 10**9
# A table compresses about 10:1. Above `_RATIO_EXEMPT_BYTES`, a file with a far higher ratio is rejected.
_MAX_COMPRESSION_RATIO, _RATIO_EXEMPT_BYTES = 100, 10**8
_HINT = "save it as CSV or as a standard .xlsx workbook"


def is_workbook(path: Path) -> bool:
    """Return whether `path` has a ZIP or OLE signature, regardless of its suffix. `Workbook` validates the content."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) in (ZIP_MAGIC, OLE_MAGIC)


class Workbook:
    """One sheet of an .xlsx file. Rows are cached gzipped in memory, because parsing is slow and inputs are reread."""

    extra_cells_hint = "give every column a name"

    def __init__(self, path: Path, sheet: str | None = None, *, default_sheets: Sequence[str] = ()) -> None:
        """Read `sheet`. It defaults to the first of `default_sheets` that has data, or else the only one with data."""
        self.path = path
        with path.open("rb") as file:
            try:
                workbook = XlsxFile(self._open_archive(file))
                self.sheet = (
                    self._find_sheet(workbook, sheet) if sheet else self._select_default_sheet(workbook, default_sheets)
                )
                self._cache_rows(workbook)
            except JevError:
                raise
            except Exception as error:  # zipfile, zlib and the XML parser raise unrelated exception types
                raise JevError(f"{path} cannot be read as a workbook ({error}); {_HINT}") from error

    def compute_digest(self) -> str:
        return f"{compute_sha256(self.path)}#{self.sheet}"

    def iter_records_below(self, header: TableRecord) -> Iterator[TableRecord]:
        return self.iter_records(header.last_line + 1)

    def iter_records(self, first_line: int = 1) -> Iterator[TableRecord]:
        """Yield non-blank rows, without blank columns. A vertically merged cell is repeated in each of its rows."""
        # Column number -> (last row number, text, error message) of the merged cell that covers it.
        merged_cells: dict[int, tuple[int, str, str | None]] = {}
        with gzip.open(BytesIO(self._compressed_rows)) as lines:
            for row_number, row_cells, typed_values in map(json.loads, lines):
                merged_cells = {column: cell for column, cell in merged_cells.items() if cell[0] >= row_number}
                is_merged_with_above = bool(merged_cells)
                cells, cell_errors = [""] * len(self._cell_index_by_column), {}
                repeated_cells = [(column, *cell[1:]) for column, cell in merged_cells.items()]
                for column, text, error_message in (*repeated_cells, *row_cells):
                    cells[self._cell_index_by_column[column]] = text
                    if error_message:
                        cell_errors[self._cell_index_by_column[column]] = error_message
                    if last_row := self._merge_end_rows.get((row_number, column)):
                        merged_cells[column] = last_row, text, error_message
                if row_number >= first_line:
                    typed_cells = {
                        self._cell_index_by_column[column]: TypedCell(*cell) for column, cell in typed_values
                    }
                    yield TableRecord(
                        row_number,
                        row_number,
                        cells,
                        cell_errors=cell_errors,
                        is_merged_with_above=is_merged_with_above,
                        typed_cells=typed_cells,
                    )

    def _open_archive(self, file: BinaryIO) -> ZipFile:
        if file.read(4) == OLE_MAGIC:
            raise JevError(f"{self.path} is password-protected, or is an Office 97-2003 file such as .xls; {_HINT}")
        try:
            archive = ZipFile(file)
        except BadZipFile:
            raise JevError(f"{self.path} is truncated or damaged; export it again, or save it as CSV") from None
        names = [name.replace("\\", "/").lower() for name in archive.namelist()]
        if not any(re.search(r"workbook\w*\.xml$", name) for name in names):
            raise JevError(
                f"{self.path} is not an .xlsx workbook, but another ZIP file such as .ods, .xlsb or .docx; "
                f"{_HINT}, or extract it if it is an archive"
            )
        # zipfile never reads beyond a part's declared `file_size`.
        decompressed_bytes = sum(part.file_size for part in archive.infolist())
        ratio_limit_bytes = max(_RATIO_EXEMPT_BYTES, _MAX_COMPRESSION_RATIO * self.path.stat().st_size)
        max_bytes = min(MAX_DECOMPRESSED_BYTES, ratio_limit_bytes)
        if decompressed_bytes > max_bytes:
            raise JevError(
                f"{self.path} decompresses to {decompressed_bytes / 1e6:,.0f} MB, "
                f"and the limit for a file of its size is {max_bytes / 1e6:,.0f} MB; save it as CSV"
            )
        if any("media/" in name for name in names):
            log.warning("%s contains embedded images, which are not read; list image files in a column", self.path)
        return archive

    def _find_sheet(self, workbook: XlsxFile, name: str) -> str:
        matches = [sheet_name for sheet_name in workbook.sheets if normalize_name(sheet_name) == normalize_name(name)]
        if name not in matches and len(matches) != 1:
            raise JevError(
                f"{self.path} has no worksheet named {name!r}; it has {_format_sheet_names(workbook, workbook.sheets)}"
            )
        return name if name in matches else matches[0]

    def _select_default_sheet(self, workbook: XlsxFile, default_sheets: Sequence[str]) -> str:
        nonempty_sheets = [name for name in workbook.sheets if next(workbook.iter_rows(name, SheetLayout()), None)]
        if not nonempty_sheets:
            raise JevError(f"{self.path} has no rows")
        visible_sheets = [name for name in nonempty_sheets if name not in workbook.hidden_sheets] or nonempty_sheets
        default_matches = [
            name for default_name in default_sheets for name in visible_sheets if normalize_name(name) == default_name
        ]
        selected_sheet, *other_sheets = default_matches[:1] or visible_sheets
        if other_sheets:
            hint = f"rename the target sheet to {default_sheets[0]!r}" if default_sheets else "choose one with --sheet"
            raise JevError(
                f"{self.path} has several sheets with data: {_format_sheet_names(workbook, nonempty_sheets)}; {hint}"
            )
        if skipped_sheets := [name for name in nonempty_sheets if name != selected_sheet]:
            log.warning(
                "%s: reading sheet %r and skipping %s",
                self.path,
                selected_sheet,
                _format_sheet_names(workbook, skipped_sheets),
            )
        return selected_sheet

    def _cache_rows(self, workbook: XlsxFile) -> None:
        layout = SheetLayout()
        columns: set[int] = set()
        hidden_row_count = 0
        buffer = BytesIO()
        with gzip.open(buffer, "wb", compresslevel=1) as lines:
            for row in workbook.iter_rows(self.sheet, layout):
                columns.update(row.cells)
                hidden_row_count += row.is_hidden
                cells = [(column, text, row.cell_errors.get(column)) for column, text in row.cells.items()]
                lines.write(
                    json.dumps([row.number, cells, [*row.typed_cells.items()]], ensure_ascii=False).encode() + b"\n"
                )
                if lines.tell() > MAX_DECOMPRESSED_BYTES:  # any number of cells can reference one long shared string
                    raise JevError(
                        f"{self.path} has over {MAX_DECOMPRESSED_BYTES / 1e6:,.0f} MB of text; save it as CSV"
                    )
        if not columns:
            raise JevError(f"{self.path} has no rows in the sheet {self.sheet!r}")
        if hidden_row_count:
            log.warning(
                "%s has hidden or filtered rows (%d), which are read like visible rows", self.path, hidden_row_count
            )
        self._compressed_rows = buffer.getvalue()
        self._cell_index_by_column = {column: index for index, column in enumerate(sorted(columns))}
        self.hidden_columns = frozenset(
            index
            for column, index in self._cell_index_by_column.items()
            if any(column in span for span in layout.hidden_columns)
        )
        self._merge_end_rows = {
            (cell_range.min_row, cell_range.min_col): cell_range.max_row
            for cell_range in layout.merged_ranges
            if cell_range.max_row > cell_range.min_row
        }


def _format_sheet_names(workbook: XlsxFile, names: Iterable[str]) -> str:
    return ", ".join(f"{name!r} (hidden)" if name in workbook.hidden_sheets else repr(name) for name in names)
