"""The record type and the interface shared by CSV files and workbook sheets."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from jev_gguf.common.names import normalize_name
from jev_gguf.offline.inputs.rows import TypedCell


@dataclass(frozen=True)
class TableRecord:
    line: int
    last_line: int
    cells: list[str]  # empty if the quoting is malformed
    error_message: str | None = None
    cell_errors: dict[int, str] = field(default_factory=dict)  # by cell index; reported only if the cell is used
    is_merged_with_above: bool = False  # shares a merged cell with the record above
    typed_cells: dict[int, TypedCell] = field(default_factory=dict)  # by cell index

    @property
    def names(self) -> list[str]:
        """The cells, normalized as column names."""
        return [normalize_name(cell) for cell in self.cells]

    @property
    def width(self) -> int:
        """The number of cells up to the last one that is not blank."""
        return max((index for index, cell in enumerate(self.cells, 1) if cell), default=0)

    def __str__(self) -> str:
        return repr(", ".join(self.cells)[:200])


class Grid(Protocol):
    """A CSV file or a workbook sheet, as rows of cells with no header identified yet."""

    path: Path
    extra_cells_hint: str  # appended to the error for a record with more cells than the header
    hidden_columns: frozenset[int]  # indexes into `TableRecord.cells`

    def iter_records(self, first_line: int = 1) -> Iterator[TableRecord]:
        """Yield the non-blank records, starting at `first_line`."""

    def iter_records_below(self, header: TableRecord) -> Iterator[TableRecord]:
        """Yield the records after `header`."""

    def compute_digest(self) -> str: ...


def find_record_error(grid: Grid, header: TableRecord, record: TableRecord) -> str | None:
    if record.width > header.width:
        return f"line {record.line} has more cells than the header; {grid.extra_cells_hint}"
    return record.error_message
