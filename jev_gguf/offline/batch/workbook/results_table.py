"""The cell range that holds a batch's results in a user-saved workbook, and operations that move its rows and columns.

openpyxl creates every cell that is accessed, so operations are limited to the rows and columns in use: one formatted
cell at the end of a sheet must not allocate a million rows.
"""

import re
from collections.abc import Collection, Sequence
from copy import copy
from pathlib import Path
from zipfile import ZipFile

from openpyxl import Workbook
from openpyxl.cell.cell import Cell
from openpyxl.formula import Tokenizer
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.worksheet.formula import ArrayFormula
from openpyxl.worksheet.table import Table, TableColumn

from jev_gguf.errors import JevError
from jev_gguf.offline.batch.workbook import row_metadata
from jev_gguf.offline.batch.workbook.cells import clear_cell
from jev_gguf.offline.batch.workbook.layout import MAX_ROWS, SHEET_NAME
from jev_gguf.offline.inputs.tables.header import MAX_HEADER_SEARCH_ROWS
from jev_gguf.offline.inputs.tables.xlsx import SheetLayout, XlsxFile

_FILTER_NAME = "_xlnm._FilterDatabase"  # the defined name of every autofilter, which is regenerated on save
_MAX_TRAILING_COLUMNS = 20  # empty columns right of the data that move with their row, to keep fills and comments


class ResultsTable:
    def __init__(self, workbook: Workbook, path: Path) -> None:
        with ZipFile(path) as archive:
            file = XlsxFile(archive)
            sheet_name, self.header_row = _find_header(file, path)
            self.data_row_numbers: list[int] = []  # the non-empty rows below the header
            self.column_count = 0
            for row in file.iter_rows(sheet_name, SheetLayout()):
                if row.number >= self.header_row:
                    self.data_row_numbers.append(row.number)
                    self.column_count = max(self.column_count, *row.cells)
        self.last_row = self.data_row_numbers[-1]
        del self.data_row_numbers[0]
        self.sheet = workbook[sheet_name]
        self._trailing_column_count = max(0, min(_MAX_TRAILING_COLUMNS, self.sheet.max_column - self.column_count))
        self._workbook = workbook
        # The Excel table object over the results, if any. Its totals row is moved to row MAX_ROWS until `finalize`.
        tables = self.sheet.tables.values()
        self._excel_table = next((table for table in tables if CellRange(table.ref).min_row == self.header_row), None)
        if self._excel_table and self._excel_table.totalsRowCount:
            totals_row = CellRange(self._excel_table.ref).max_row
            self._move_row(totals_row, MAX_ROWS)
            self.data_row_numbers = [row for row in self.data_row_numbers if row != totals_row]
            self.last_row = max(self.data_row_numbers, default=self.header_row)

    def get_cell(self, row: int, column: int) -> Cell:
        cell = self.sheet.cell(row, column)
        assert isinstance(cell, Cell)  # `unmerge_all` has removed every MergedCell
        return cell

    def get_row_cells(self, row: int) -> list[Cell]:
        return [self.get_cell(row, column) for column in range(1, self.column_count + self._trailing_column_count + 1)]

    def map_headers(self) -> dict[str, int]:
        """Map each header to its 1-based column index. For a duplicate header, the leftmost column is used."""
        headers = [
            (row_metadata.normalize_cell_text(cell.value), cell.column) for cell in self.get_row_cells(self.header_row)
        ]
        return {header: column for header, column in reversed(headers) if header}

    def unmerge_all(self) -> bool:
        """Unmerge all merged cells in or below the header row. Return whether there were any."""
        merged = [cell_range for cell_range in self.sheet.merged_cells.ranges if cell_range.max_row >= self.header_row]
        for cell_range in merged:
            self.sheet.unmerge_cells(cell_range.coord)
        return bool(merged)

    def has_column_references(self) -> bool:
        """Return whether anything may reference a column by its letter, in which case columns must not move."""
        sheet = self.sheet
        has_formatting_validation_or_filter = bool(
            sheet.conditional_formatting or sheet.data_validations.dataValidation or sheet.auto_filter.filterColumn
        )
        defined_names = {*sheet.defined_names, *self._workbook.defined_names} - {_FILTER_NAME}
        has_named_ranges = bool(sheet.tables or defined_names)
        formulas = (
            cell.value for row in self.data_row_numbers for cell in self.get_row_cells(row) if cell.data_type == "f"
        )
        has_formulas = any(formula not in row_metadata.BOOLEAN_FORMULAS for formula in formulas)
        has_other_content = self.header_row > 1 or len(self._workbook.sheetnames) > 1
        return has_formatting_validation_or_filter or has_named_ranges or has_formulas or has_other_content

    def arrange_columns(self, order: Sequence[int | None]) -> None:
        """Move the columns into `order`: current column indices from left to right, with None for each new column."""
        trailing_columns = range(self.column_count + 1, self.column_count + self._trailing_column_count + 1)
        retained_columns = [column for column in order if column]
        is_append_only = retained_columns == [*order[: self.column_count]] == [*range(1, self.column_count + 1)]
        source_columns = order if is_append_only else [*order, *trailing_columns]
        moves = [(source, target) for target, source in enumerate(source_columns, 1) if source]
        left_moves = [(source, target) for source, target in moves if target < source]
        right_moves = [(source, target) for source, target in moves if target > source]
        for source, target in [*left_moves, *reversed(right_moves)]:
            self.sheet.move_range(CellRange(None, source, self.header_row, source, self.last_row), cols=target - source)
        # A loaded column dimension may span several columns, and dimensions must not overlap.
        dimensions = self.sheet.column_dimensions
        source_dimensions = list(dimensions.values())
        dimensions.clear()
        for source, target in moves:
            for source_dimension in source_dimensions:
                if (source_dimension.min or 0) <= source <= (source_dimension.max or 0):
                    dimensions[get_column_letter(target)] = dimension = copy(source_dimension)
                    dimension.index, dimension.min, dimension.max = get_column_letter(target), target, target
        for dimension in dimensions.values():
            dimension.reindex()
        self.column_count = len(order)

    def remove_rows(self, removed_rows: Collection[int]) -> None:
        """Delete `removed_rows` and shift the later rows up.

        A formula's relative references to its own row are updated. Other references are not, as in an Excel sort.
        """
        shift, dimensions = 0, self.sheet.row_dimensions
        for row in range(min(removed_rows, default=self.last_row + 1), self.last_row + 1):
            dimension = dimensions.pop(row, None)
            if row in removed_rows:
                shift += 1
                for cell in self.get_row_cells(row):
                    clear_cell(cell)
                continue
            for cell in self.get_row_cells(row):
                if cell.data_type == "f":
                    _rewrite_formula_row_references(cell, row - shift)
            self._move_row(row, row - shift)
            if dimension is not None:
                dimension.index = row - shift
                dimensions[row - shift] = dimension
        self.last_row -= shift

    def finalize(self) -> None:
        """Extend the autofilter or Excel table over all rows and columns, so that the next sort moves entire rows."""
        sheet = self.sheet
        for row in range(self.header_row, self.last_row + 1):
            for cell in self.get_row_cells(row):
                if cell.hyperlink:
                    cell.hyperlink.ref = cell.coordinate
        if sheet.auto_filter.ref:
            sheet.auto_filter.ref = self._expand_range(sheet.auto_filter.ref)
            sheet.auto_filter.sortState = None
        if self._excel_table:
            self._extend_excel_table(self._excel_table)

    def _extend_excel_table(self, table: Table) -> None:
        for column in range(CellRange(table.ref).max_col + 1, self.column_count + 1):
            header = self.get_cell(self.header_row, column)
            header.value = name = str(header.value or f"Column{column}")
            column_id = 1 + max(table_column.id for table_column in table.tableColumns)
            table.tableColumns.append(TableColumn(column_id, name=name))
        if table.autoFilter:
            table.autoFilter.ref = self._expand_range(table.ref)
        if table.totalsRowCount:
            self.last_row += 1
            self._move_row(MAX_ROWS, self.last_row)
        table.ref, table.sortState = self._expand_range(table.ref), None

    def _move_row(self, row: int, new_row: int) -> None:
        last_column = self.column_count + self._trailing_column_count
        self.sheet.move_range(CellRange(None, 1, row, last_column, row), rows=new_row - row)

    def _expand_range(self, ref: str) -> str:
        return CellRange(None, CellRange(ref).min_col, self.header_row, self.column_count, self.last_row).coord


def _find_header(file: XlsxFile, path: Path) -> tuple[str, int]:
    """Find the results' header, and return (sheet name, row number). If several sheets match, prefer SHEET_NAME."""
    candidates: list[tuple[bool, bool, str, int]] = []
    for name in file.sheets:
        for row in file.iter_rows(name, SheetLayout()):
            headers = {*row.cells.values()}
            if row_metadata.HEADER in headers or {"id", "error"} <= headers:
                candidates.append((name == SHEET_NAME, row_metadata.HEADER in headers, name, row.number))
                break
            if row.number >= MAX_HEADER_SEARCH_ROWS:
                break
    if not candidates:
        raise JevError(
            f"{path} has no sheet with the columns that this batch wrote ({row_metadata.HEADER!r}, or 'id' and "
            f"'error') in its first {MAX_HEADER_SEARCH_ROWS} rows; restore the header row, or move the file"
        )
    *_, name, row_number = max(candidates, key=lambda candidate: candidate[:2])
    return name, row_number


def _rewrite_formula_row_references(cell: Cell, new_row: int) -> None:
    """Rewrite the formula's references to `cell.row` as `new_row`. The cell itself is not moved."""
    formula = cell.value
    if isinstance(formula, ArrayFormula):
        formula.ref = _rewrite_row_references(f"={formula.ref}", cell.row, new_row)[1:]
        formula.text = _rewrite_row_references(formula.text or "=", cell.row, new_row)
    elif isinstance(formula, str):
        cell.value = _rewrite_row_references(formula, cell.row, new_row)


def _rewrite_row_references(formula: str, row: int, new_row: int) -> str:
    same_row_pattern = re.compile(rf"(\$?[A-Z]{{1,3}}){row}(?:(:\$?[A-Z]{{1,3}}){row})?")
    parts = []
    for token in Tokenizer(formula).items:
        match = same_row_pattern.fullmatch(token.value) if token.subtype == "RANGE" else None
        parts.append("".join(f"{column}{new_row}" for column in match.groups() if column) if match else token.value)
    return "=" + "".join(parts)
