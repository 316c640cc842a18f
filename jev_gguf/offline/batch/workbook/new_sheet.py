"""Builds a new workbook that contains only the results, streaming one row at a time."""

from collections.abc import Iterable

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import Cell
from openpyxl.styles import Font
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.dimensions import ColumnDimension

from jev_gguf.offline.batch.workbook import row_metadata
from jev_gguf.offline.batch.workbook.cells import CellValue, to_stored_value, write_cell
from jev_gguf.offline.batch.workbook.layout import SHEET_NAME, SheetRow, WorkbookLayout

_MIN_COLUMN_WIDTH, _MAX_COLUMN_WIDTH = 14, 40  # in characters
_FILTER_BUTTON_WIDTH = 4


def build_workbook(layout: WorkbookLayout, results: Iterable[SheetRow]) -> Workbook:
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet(SHEET_NAME)

    def create_cell(value: CellValue) -> Cell:
        cell: Cell = WriteOnlyCell(sheet)
        write_cell(cell, value)
        return cell

    header_cells = [create_cell(None) for _ in layout.headers]
    for column, (header, cell) in enumerate(zip(layout.headers, header_cells, strict=True), 1):
        init_column(layout, header, cell, sheet.column_dimensions[get_column_letter(column)])
    sheet.freeze_panes = "B2"
    sheet.append(header_cells)
    last_row = 1
    for result in results:
        checksums = (
            row_metadata.compute_checksum(header, to_stored_value(value)) for header, value in result.cells.items()
        )
        cells = result.cells | {row_metadata.HEADER: result.metadata.serialize(checksums)}
        sheet.append([create_cell(cells[header]) for header in layout.headers])
        last_row += 1
    sheet.auto_filter.ref = f"A1:{get_column_letter(len(layout.headers))}{last_row}"
    return workbook


def init_column(layout: WorkbookLayout, header: str, header_cell: Cell, dimension: ColumnDimension) -> None:
    write_cell(header_cell, header)
    header_cell.font = Font(name="Calibri", size=11, bold=True)
    if header in ("error", *layout.input_headers):
        dimension.width = _MAX_COLUMN_WIDTH
    else:
        dimension.width = min(_MAX_COLUMN_WIDTH, max(_MIN_COLUMN_WIDTH, len(header) + _FILTER_BUTTON_WIDTH))
    dimension.hidden = header == row_metadata.HEADER
