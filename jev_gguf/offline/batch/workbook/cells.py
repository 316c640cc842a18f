"""Converts result values to worksheet cells, without letting text be interpreted as a number or a formula."""

import re
from datetime import date, time, timedelta

from openpyxl.cell.cell import Cell
from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import from_excel

from jev_gguf.offline.inputs.rows import TypedCell

type CellValue = str | int | float | TypedCell | None
MAX_CHARS = 32767  # per cell, in UTF-16 code units
TRUNCATION_SUFFIX = " … [cut, as a cell holds no more]"  # existing workbooks contain this text, so keep it unchanged
_MAX_EXACT_INTEGER = 10**15  # a spreadsheet stores 15 significant digits
_MAX_NUMBER = 1e308
# Characters that are invalid in XML, and an underscore that would be read as an `_xHHHH_` escape (ECMA-376 22.9.2.19).
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def to_stored_value(value: CellValue) -> str | float | date | time | timedelta | None:
    """Convert `value` to the form that openpyxl stores and reads back."""
    if isinstance(value, TypedCell):
        number, number_format = value
        # Serial date 2,958,465 is the last day of the year 9999.
        is_date = is_date_format(number_format) and not isinstance(number, bool) and 0 <= number < 2_958_466
        if is_date:
            return from_excel(number, timedelta=is_timedelta_format(number_format))
        return _to_stored_number(number)
    if isinstance(value, int) and abs(value) >= _MAX_EXACT_INTEGER:
        return str(value)
    if isinstance(value, str):
        return _to_stored_text(value) or None
    return None if value is None else _to_stored_number(value)


def write_cell(cell: Cell, value: CellValue) -> None:
    cell.value = stored = to_stored_value(value)
    if isinstance(value, TypedCell):
        cell.number_format = value.number_format
    elif isinstance(stored, str):
        cell.data_type = "s"  # openpyxl would infer a formula for =1+1, and an error for #N/A
        if stored.startswith(_FORMULA_PREFIXES):
            cell.quotePrefix = True  # so that the cell remains text after it is edited


def clear_cell(cell: Cell) -> None:
    cell.value = cell.hyperlink = None
    cell.style = "Normal"


def _to_stored_number(number: float) -> float | str:
    """Round to 15 significant digits, as spreadsheet programs do on save. Otherwise a save would look like an edit."""
    if abs(number) >= _MAX_NUMBER:
        return str(number)
    if isinstance(number, int) and abs(number) < _MAX_EXACT_INTEGER:
        return number
    return float(f"{number:.15g}") or 0.0  # a worksheet has no negative zero


def _to_stored_text(text: str) -> str:
    text = text.encode("utf-8", "backslashreplace").decode()  # escape lone surrogates, as the other formats do
    escaped = _escape_text(text[: MAX_CHARS + 1])
    if _count_utf16_units(escaped) <= MAX_CHARS:
        return escaped
    max_units = MAX_CHARS - len(TRUNCATION_SUFFIX)
    prefix = escaped.encode("utf-16-le")[: 2 * max_units].decode("utf-16-le", "ignore")
    return re.sub("_x[0-9A-F]{0,4}$", "", prefix) + TRUNCATION_SUFFIX


def _escape_text(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _count_utf16_units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2
