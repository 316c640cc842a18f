"""Merges results into a workbook that the user has saved, preserving the user's edits.

Each row's hidden metadata cell holds checksums of the cells that `jev-gguf batch` wrote. Only those cells and blank
cells are modified. A row without valid metadata is overwritten if its id matches a result; if any of its values
differ, the workbook is backed up first.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from itertools import product
from operator import attrgetter
from pathlib import Path

from jev_gguf.errors import JevError
from jev_gguf.offline.batch.workbook import row_metadata
from jev_gguf.offline.batch.workbook.cells import CellValue, clear_cell, to_stored_value, write_cell
from jev_gguf.offline.batch.workbook.layout import MAX_ROWS, SheetRow, WorkbookLayout
from jev_gguf.offline.batch.workbook.new_sheet import init_column
from jev_gguf.offline.batch.workbook.results_table import ResultsTable
from jev_gguf.offline.batch.workbook.row_metadata import RowMetadata

log = logging.getLogger(__name__)

# Existing workbooks contain this text, so keep it unchanged.
REMOVED_ROW_MESSAGE = "this row has left the input, and stays for what was written in it"


class WorkbookMerger:
    def __init__(
        self, table: ResultsTable, layout: WorkbookLayout, path: Path, *, has_unsupported_features: bool
    ) -> None:
        self._table, self._layout, self._path = table, layout, path
        self.has_changes = False
        self.backup_reason = "has merged cells among its answers" if table.unmerge_all() else None
        # Existing columns must not move if a formula, or a feature that openpyxl cannot load, may reference them.
        self._has_fixed_columns = has_unsupported_features or table.has_column_references()
        self._add_missing_columns()
        self._columns = table.map_headers()
        self._metadata_by_row = {row: self._read_metadata(row) for row in table.data_row_numbers}
        self._manual_edit_counts: Counter[str] = Counter()  # by header
        self._cleared_headers: set[str] = set()  # columns no longer in the layout, in which the merge cleared a cell

    def merge(self, iter_results: Callable[[], Iterator[SheetRow]]) -> None:
        table = self._table
        rows_by_index = self._match_rows(iter_results)
        for index, result in enumerate(iter_results()):
            if index in rows_by_index:
                row = rows_by_index[index]
                self._write_row(row, result.metadata, result.cells, self._metadata_by_row[row])
        batch_written_rows = {row for row, metadata in self._metadata_by_row.items() if metadata}
        self._remove_obsolete_rows(batch_written_rows - {*rows_by_index.values()})
        for index, result in enumerate(iter_results()):
            if index not in rows_by_index:
                if table.last_row + 1 >= MAX_ROWS:  # the last row is reserved for a table's totals
                    raise JevError(f"{self._path} would exceed the sheet's row limit; delete rows that you added")
                table.last_row += 1
                self._write_row(table.last_row, result.metadata, result.cells, None)
        self._remove_obsolete_columns()
        table.finalize()
        if self._manual_edit_counts:
            counts = ", ".join(f"{header} ({count})" for header, count in self._manual_edit_counts.most_common(10))
            log.warning("Manually edited cells in %s are preserved until they are cleared: %s", self._path, counts)

    def _add_missing_columns(self) -> None:
        """Insert each missing column after its predecessor in the layout, or at the end if columns must not move."""
        table, columns = self._table, self._table.map_headers()
        insertions: dict[int, list[str]] = {}
        previous_column = 0
        for header in self._layout.headers:
            if header in columns:
                previous_column = columns[header]
            else:
                insertions.setdefault(table.column_count if self._has_fixed_columns else previous_column, []).append(
                    header
                )
        if not insertions:
            return
        order = [entry for column in range(table.column_count + 1) for entry in (column, *insertions.get(column, ()))][
            1:
        ]
        table.arrange_columns([entry if isinstance(entry, int) else None for entry in order])
        for column, entry in enumerate(order, 1):
            if isinstance(entry, str):
                header_cell = table.get_cell(table.header_row, column)
                init_column(self._layout, entry, header_cell, table.sheet.column_dimensions[header_cell.column_letter])
        self.has_changes = True

    def _read_metadata(self, row: int) -> RowMetadata | None:
        """Parse the row's metadata cell. Return None for a user-added row, or if the metadata belongs to another id.

        The latter happens when the user sorts only some of the columns.
        """
        metadata = RowMetadata.parse(self._get_value(row, row_metadata.HEADER))
        row_id = self._get_value(row, "id")
        if metadata and (row_id is None or row_metadata.compute_checksum("id", row_id) in metadata.checksums):
            return metadata
        return None

    def _match_rows(self, iter_results: Callable[[], Iterator[SheetRow]]) -> dict[int, int]:
        """Map result indices to worksheet rows. Rows that share an id are distinguished by their content hash."""
        result_metadata = [result.metadata for result in iter_results()]
        rows_by_index: dict[int, int] = {}
        for get_key in (attrgetter("id_hash", "content_hash"), attrgetter("id_hash")):
            unmatched_rows: dict[object, deque[int]] = {}
            matched_rows = {*rows_by_index.values()}
            for row, metadata in self._metadata_by_row.items():
                if metadata and row not in matched_rows:
                    unmatched_rows.setdefault(get_key(metadata), deque()).append(row)
            for index, metadata in enumerate(result_metadata):
                if index not in rows_by_index and unmatched_rows.get(get_key(metadata)):
                    rows_by_index[index] = unmatched_rows[get_key(metadata)].popleft()
        return rows_by_index | self._match_rows_by_id(iter_results, rows_by_index.keys())

    def _match_rows_by_id(
        self, iter_results: Callable[[], Iterator[SheetRow]], matched_indices: Collection[int]
    ) -> dict[int, int]:
        """Match the remaining results to the worksheet rows that have no metadata, by their `id` cells."""
        rows_by_id: dict[str, list[int]] = {}
        for row, metadata in self._metadata_by_row.items():
            if not metadata:
                rows_by_id.setdefault(row_metadata.normalize_cell_text(self._get_value(row, "id")), []).append(row)
        rows_by_index = {}
        for index, result in enumerate(iter_results() if rows_by_id else ()):
            if index in matched_indices:
                continue
            candidate_rows = rows_by_id.pop(row_metadata.normalize_cell_text(to_stored_value(result.id)), [])
            if len(candidate_rows) > 1 or (candidate_rows and result.metadata.has_generated_id):
                raise JevError(
                    f"{self._path}, row {candidate_rows[0]} has no valid cell in the hidden column "
                    f"{row_metadata.HEADER}, and its id does not identify an input row; "
                    "restore the workbook, or move the file"
                )
            if candidate_rows:
                rows_by_index[index] = candidate_rows[0]
        return rows_by_index

    def _write_row(
        self, row: int, new_metadata: RowMetadata, cells: dict[str, CellValue], previous_metadata: RowMetadata | None
    ) -> None:
        """Write `cells` and their metadata to `row`, skipping manually edited cells and clearing obsolete ones."""
        checksums = []
        for header, column in self._columns.items():
            cell = self._table.get_cell(row, column)
            if header == row_metadata.HEADER or (header not in cells and cell.value is None):
                continue
            value = cells.get(header)
            actual_checksum = row_metadata.compute_checksum(header, cell.value)
            expected_checksum = row_metadata.compute_checksum(header, to_stored_value(value))
            if previous_metadata and cell.value is not None and actual_checksum not in previous_metadata.checksums:
                self._manual_edit_counts.update([header] if header in cells else [])
            elif header in cells:
                if not previous_metadata and cell.value is not None and actual_checksum != expected_checksum:
                    self.backup_reason = (
                        f"has rows without a {row_metadata.HEADER} cell, whose answers may have been edited manually"
                    )
                self._set_value(row, column, value)
                checksums.append(expected_checksum)
            elif previous_metadata:
                self._set_value(row, column, None)
                self._cleared_headers.add(header)
        self._set_value(row, self._columns[row_metadata.HEADER], new_metadata.serialize(checksums))

    def _remove_obsolete_rows(self, obsolete_rows: set[int]) -> None:
        """Remove rows that are no longer in the input. If a row has user content, keep it and clear its results."""
        retained_rows = {row for row in obsolete_rows if self._has_user_content(row)}
        for row in retained_rows:
            metadata = self._metadata_by_row[row]
            assert metadata
            # A generated id is cleared too, because that row number may now identify another input row.
            retained_headers = [*self._layout.input_headers, *([] if metadata.has_generated_id else ["id"])]
            checksums = []
            for header, column in self._columns.items():
                checksum = row_metadata.compute_checksum(header, self._get_value(row, header))
                if checksum in metadata.checksums and header in retained_headers:
                    checksums.append(checksum)
                elif checksum in metadata.checksums:
                    self._set_value(row, column, None)
            if self._get_value(row, "error") is None:
                self._table.get_cell(row, self._columns["error"]).value = REMOVED_ROW_MESSAGE
                checksums.append(row_metadata.compute_checksum("error", REMOVED_ROW_MESSAGE))
            self._set_value(row, self._columns[row_metadata.HEADER], metadata.serialize(checksums))
        if retained_rows:
            log.info(
                "Rows removed from the input but retained in %s for their notes: %d", self._path, len(retained_rows)
            )
        self._table.remove_rows(obsolete_rows - retained_rows)
        self.has_changes |= obsolete_rows != retained_rows

    def _has_user_content(self, row: int) -> bool:
        """Return whether the row has a comment or a value that no batch wrote.

        Formulas are ignored, because a filled-down formula would retain every row indefinitely.
        """
        metadata = self._metadata_by_row[row]
        assert metadata
        headers_by_column = {column: header for header, column in self._columns.items()}
        for cell in self._table.get_row_cells(row):
            if cell.comment:
                return True
            header = headers_by_column.get(cell.column, "")
            is_value = cell.value is not None and cell.data_type != "f" and header != row_metadata.HEADER
            if is_value and row_metadata.compute_checksum(header, cell.value) not in metadata.checksums:
                return True
        return False

    def _remove_obsolete_columns(self) -> None:
        """Remove the columns of a dropped question or flag, unless they contain user content."""
        table = self._table

        def is_blank(column: int) -> bool:
            cells = (table.get_cell(row, column) for row in range(table.header_row + 1, table.last_row + 1))
            return all(cell.value is None and not cell.comment for cell in cells)

        blank_columns = {self._columns[header] for header in self._cleared_headers if is_blank(self._columns[header])}
        if blank_columns and not self._has_fixed_columns:
            for row, column in product(range(table.header_row, table.last_row + 1), blank_columns):
                clear_cell(table.get_cell(row, column))
            table.arrange_columns(
                [column for column in range(1, table.column_count + 1) if column not in blank_columns]
            )

    def _get_value(self, row: int, header: str) -> object:
        return self._table.get_cell(row, self._columns[header]).value

    def _set_value(self, row: int, column: int, value: CellValue) -> None:
        cell, stored = self._table.get_cell(row, column), to_stored_value(value)
        if cell.value != stored or cell.data_type == "f":  # pandas saves the text =1+1 as a formula
            write_cell(cell, value)
            self.has_changes = True
