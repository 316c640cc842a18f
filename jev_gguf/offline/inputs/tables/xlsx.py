"""A streaming parser for the XML of an .xlsx file (ECMA-376).

No library's public API provides all the required data. openpyxl's read-only mode exposes neither merged cells nor
hidden rows, and rejects a file for a font error; its default mode uses too much memory. python-calamine does not expose
number formats.
"""

import posixpath
from collections.abc import Generator
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.cell import column_index_from_string, get_column_letter
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_ISO8601
from openpyxl.worksheet.cell_range import CellRange

from jev_gguf.offline.inputs.rows import TypedCell
from jev_gguf.offline.inputs.tables.cell_text import format_cell, make_typed_cell

_NAMESPACE = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_RELATIONSHIP_ID = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}id"
_TRUE_VALUES = ("1", "true")
# openpyxl lacks the built-in Chinese, Japanese and Korean date and time formats.
_NUMBER_FORMATS = dict.fromkeys((*range(27, 37), *range(50, 59)), "yyyy-mm-dd") | BUILTIN_FORMATS
_NUMBER_FORMATS[44] = (
    '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'  # openpyxl's copy lacks the semicolons
)
_NO_RESULT_MESSAGE = (
    "is a formula with no saved result; recalculate and save the file in a spreadsheet program, "
    "or export it as CSV if the cell is text that starts with ="  # which pandas writes as a formula
)


@dataclass
class SheetRow:
    number: int
    is_hidden: bool
    cells: dict[int, str] = field(default_factory=dict)  # by column number; blank cells are omitted
    cell_errors: dict[int, str] = field(default_factory=dict)
    typed_cells: dict[int, TypedCell] = field(default_factory=dict)


@dataclass
class SheetLayout:
    merged_ranges: list[CellRange] = field(default_factory=list)
    hidden_columns: list[range] = field(default_factory=list)


class XlsxFile:
    """The sheets of an .xlsx archive. If it is damaged, exceptions from zipfile and the XML parser propagate."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        # Excel accepts part names in any letter case and with backslashes.
        self._parts = {name.replace("\\", "/").lstrip("/").lower(): name for name in archive.namelist()}
        (workbook_part,) = self._read_relationships("", "officeDocument").values()
        workbook = self._parse_part(workbook_part)
        if workbook.tag != f"{_NAMESPACE}workbook":
            raise ValueError("it is another kind of Office file, or a Strict Open XML Spreadsheet")
        uses_1904_epoch = any(item.get("date1904") in _TRUE_VALUES for item in workbook.iter(f"{_NAMESPACE}workbookPr"))
        self._epoch = MAC_EPOCH if uses_1904_epoch else WINDOWS_EPOCH
        self._needs_recalculation = any(
            item.get("fullCalcOnLoad") in _TRUE_VALUES for item in workbook.iter(f"{_NAMESPACE}calcPr")
        )
        parts = self._read_relationships(workbook_part, "worksheet")
        sheets = [sheet for sheet in workbook.iter(f"{_NAMESPACE}sheet") if sheet.get(_RELATIONSHIP_ID) in parts]
        self.sheets = {sheet.attrib["name"]: parts[sheet.attrib[_RELATIONSHIP_ID]] for sheet in sheets}
        self.hidden_sheets = {sheet.attrib["name"] for sheet in sheets if sheet.get("state", "visible") != "visible"}
        style_parts = self._read_relationships(workbook_part, "styles").values()
        self._number_formats = [
            item for part in style_parts if part in self._parts for item in self._read_number_formats(part)
        ]
        string_parts = self._read_relationships(workbook_part, "sharedStrings").values()
        self._shared_strings = [
            _extract_text(element) for part in string_parts for element in self._iter_elements(part, f"{_NAMESPACE}si")
        ]

    def iter_rows(self, sheet: str, layout: SheetLayout) -> Generator[SheetRow]:
        """Yield the non-blank rows, and populate `layout`, which is complete only when the generator is exhausted."""
        row_number = 0
        for element in self._iter_elements(
            self.sheets[sheet], f"{_NAMESPACE}row", f"{_NAMESPACE}mergeCell", f"{_NAMESPACE}col"
        ):
            if element.tag == f"{_NAMESPACE}mergeCell":
                layout.merged_ranges.append(CellRange(element.attrib["ref"]))
                continue
            if element.tag == f"{_NAMESPACE}col":
                if element.get("hidden") in _TRUE_VALUES or float(element.get("width", 1)) == 0:
                    layout.hidden_columns.append(range(int(element.attrib["min"]), int(element.attrib["max"]) + 1))
                continue
            row_number = int(float(element.get("r", row_number + 1)))
            row = SheetRow(row_number, element.get("hidden") in _TRUE_VALUES)
            column = 0
            for cell in element.findall(f"{_NAMESPACE}c"):
                reference = cell.get("r")
                column = column_index_from_string(reference.rstrip("0123456789")) if reference else column + 1
                text, error_message, typed_value = self._read_cell(cell)
                if text:
                    row.cells[column] = text
                if text and typed_value:
                    row.typed_cells[column] = typed_value
                if text and error_message:
                    row.cell_errors[column] = f"cell {get_column_letter(column)}{row_number} {error_message}"
            if row.cells:
                yield row

    def _read_cell(self, cell: Element) -> tuple[str, str | None, TypedCell | None]:
        """Return the cell's text, its error message if any, and its typed value if it is not text."""
        cell_type, raw_value = cell.get("t", "n"), cell.findtext(f"{_NAMESPACE}v")
        formula, inline_string = cell.find(f"{_NAMESPACE}f"), cell.find(f"{_NAMESPACE}is")
        value: object = raw_value
        if inline_string is not None:
            value = _extract_text(inline_string)
        elif formula is not None and not self._has_saved_result(cell_type, raw_value):
            return f"={formula.text or ''}", _NO_RESULT_MESSAGE, None
        elif not raw_value:
            return "", None, None
        elif cell_type == "e":
            return raw_value, f"contains the error {raw_value}; correct it, or clear it", None
        elif cell_type == "s":
            value = self._shared_strings[int(raw_value)]
        elif cell_type == "b":
            value = raw_value in _TRUE_VALUES
        elif cell_type == "d":
            value = from_ISO8601(raw_value)
        elif cell_type == "n":
            value = int(raw_value) if raw_value.lstrip("-").isdecimal() else float(raw_value)
        style_index = int(cell.get("s") or 0)
        number_format = self._number_formats[style_index] if style_index < len(self._number_formats) else "General"
        return format_cell(value, number_format, self._epoch), None, make_typed_cell(value, number_format, self._epoch)

    def _has_saved_result(self, cell_type: str, raw_value: str | None) -> bool:
        """Return whether a formula cell's `raw_value` is a computed result.

        Libraries do not evaluate formulas: openpyxl omits the result, and XlsxWriter writes 0 and sets fullCalcOnLoad.
        """
        if cell_type == "str":
            return raw_value is not None
        return bool(raw_value) and not (raw_value == "0" and self._needs_recalculation)

    def _read_relationships(self, part: str, relationship_type: str) -> dict[str, str]:
        """Map the id of each `relationship_type` relationship of `part` to its target. The package root is part ""."""
        directory, name = posixpath.split(part)
        targets = {}
        for relationship in self._parse_part(posixpath.join(directory, "_rels", f"{name}.rels")):
            if relationship.attrib["Type"].endswith(f"/{relationship_type}"):
                target = posixpath.join("/", directory, relationship.attrib["Target"].replace("\\", "/").lower())
                targets[relationship.attrib["Id"]] = posixpath.normpath(target).lstrip("/")
        return targets

    def _read_number_formats(self, part: str) -> list[str]:
        """Return the number format of each cell style."""
        styles = self._parse_part(part)
        custom_formats = {
            int(item.attrib["numFmtId"]): item.get("formatCode") for item in styles.iterfind("{*}numFmts/*")
        }
        format_ids = (int(item.get("numFmtId", 0)) for item in styles.iterfind("{*}cellXfs/*"))
        return [custom_formats.get(format_id) or _NUMBER_FORMATS.get(format_id, "General") for format_id in format_ids]

    def _parse_part(self, part: str) -> Element:
        return fromstring(self._archive.read(self._parts[part]))

    def _iter_elements(self, part: str, *tags: str) -> Generator[Element]:
        with self._archive.open(self._parts[part]) as file:
            for _, element in iterparse(file):
                if element.tag in tags:
                    yield element
                    element.clear()


def _extract_text(string: Element) -> str:
    """Return the text of a plain or rich string, without Japanese phonetic runs."""
    return "".join(run.findtext(f"{_NAMESPACE}t", "") for run in (string, *string.findall(f"{_NAMESPACE}r")))
