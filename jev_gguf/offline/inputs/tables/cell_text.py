"""Format a spreadsheet value as text. The number format adds units and leading zeros, but never drops digits."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from typing import NamedTuple

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import WINDOWS_EPOCH, from_excel

from jev_gguf.offline.inputs.rows import TypedCell

# Number format tokens: "text", \t, _padding, *fill, [color or currency], and single characters.
_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]|General|.', re.IGNORECASE | re.DOTALL)
_DIGIT_PLACEHOLDERS = ("0", "#", "?", "general")


def format_cell(value: object, number_format: str, epoch: datetime) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and _is_date_format(number_format):
        with suppress(OverflowError, ValueError):  # outside the date range, so it remains a number
            value = from_excel(value, epoch, timedelta=is_timedelta_format(number_format))
    if isinstance(value, int | float):
        return _format_number(value, number_format)
    if isinstance(value, date | time | timedelta):
        return _format_datetime(value, number_format.lower())
    return _unescape_text(str(value))


def make_typed_cell(value: object, number_format: str, epoch: datetime) -> TypedCell | None:
    if not isinstance(value, int | float):
        return None
    if (
        epoch != WINDOWS_EPOCH
        and value >= 1
        and _is_date_format(number_format)
        and not is_timedelta_format(number_format)
    ):
        value += (epoch - WINDOWS_EPOCH).days
    return TypedCell(value, number_format)


_is_date_format = cache(is_date_format)


def _unescape_text(text: str) -> str:
    if "_x" in text:  # characters that XML cannot represent are escaped as UTF-16 code units, such as _x000D_
        text = re.sub("_x([0-9A-Fa-f]{4})_", lambda match: chr(int(match[1], 16)), text)
        text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").strip("\0").strip()


def _format_datetime(value: date | time | timedelta, number_format: str) -> str:
    """Format a date or time in ISO 8601 order, because a number format's day and month order depends on the locale."""
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' if value < timedelta() else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, time):
        return _format_datetime(datetime.combine(date.min, value), "h" + number_format).partition(" ")[2]
    if not isinstance(value, datetime) or (value.time() == time() and not re.search("h(?![^[]*])", number_format)):
        return value.isoformat()[:10]
    if "s.0" in number_format:
        return value.isoformat(" ", "milliseconds")
    with suppress(OverflowError):
        value += timedelta(seconds=0.5)  # round: a floating-point fraction of a day is often just below the second
    return value.isoformat(" ", "seconds")


def _format_number(value: int | float, number_format: str) -> str:
    sections = _parse_number_format(number_format)
    section_index = 1 if value < 0 else 2 if value == 0 else 0
    scale, prefix, digit_separators, suffix = sections[section_index if section_index < len(sections) else 0]
    # The negative section supplies the sign, unless it differs from the positive section only in color.
    section_has_sign = len(sections) > 1 and sections[1].affixes not in ("", sections[0].affixes)
    magnitude = abs(value) * scale
    if magnitude < 2**53 and magnitude == int(magnitude):
        magnitude = int(magnitude)
    # Spreadsheets store 15 significant digits; further digits are floating-point error.
    text = str(magnitude) if isinstance(magnitude, int) else f"{magnitude:.15g}"
    if 1e-12 < magnitude < 1e21:
        text = format(Decimal(text), "f")
    if digit_separators and text.isdecimal():
        digits = text.zfill(len(digit_separators))
        first_group_length = len(digits) - len(digit_separators) + 1
        digit_groups = (digits[:first_group_length], *digits[first_group_length:])
        text = "".join(map(str.__add__, digit_groups, digit_separators, strict=False))
    return f"{'-' if value < 0 and not section_has_sign else ''}{prefix}{text}{suffix}".strip()


class _Section(NamedTuple):
    scale: int = 1
    prefix: str = ""
    digit_separators: tuple[str, ...] = ()  # the literal text after each digit of a format such as 000-00
    suffix: str = ""

    @property
    def affixes(self) -> str:
        return (self.prefix + self.suffix).strip()


@cache
def _parse_number_format(number_format: str) -> list[_Section]:
    """Parse the positive, negative and zero sections that `number_format` defines (ECMA-376 18.8.31)."""
    if re.search(r"\[[<>=]", number_format):  # conditional sections: their units may not apply to this value
        return [_Section()]
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    positive, *other_sections = [_parse_section(tokens) for tokens in sections if "@" not in tokens] or [None]
    positive = positive or _Section()
    # A section that displays no number inherits the scale of the positive section.
    return [
        positive,
        *(section or _Section(positive.scale, suffix="%" * (positive.scale > 1)) for section in other_sections),
    ]


def _parse_section(tokens: list[str]) -> _Section | None:
    """Parse one `;`-separated section of a number format. Return None if it does not display the value's digits."""
    digit_indexes = [index for index, token in enumerate(tokens) if token.lower() in _DIGIT_PLACEHOLDERS]
    if not digit_indexes:
        return None
    first_index, last_index = digit_indexes[0], digit_indexes[-1]
    # A trailing comma divides the displayed value by 1,000, and accounting formats display a dash for zero.
    if "," in tokens[last_index:] or tokens[first_index - 1 : first_index + 1] == ['"-"', "?"]:
        return None
    digit_tokens = tokens[first_index : last_index + 1]
    digit_separators: list[str] = []
    if digit_tokens[0] == "0" and {*digit_tokens}.isdisjoint("#?.,/Ee"):
        for token in digit_tokens:
            digit_separators += [""] if token == "0" else [digit_separators.pop() + _render_token(token)]
    return _Section(
        scale=100 if "%" in tokens else 1,
        prefix="".join(map(_render_token, tokens[:first_index])),
        digit_separators=tuple(digit_separators),
        suffix="".join(map(_render_token, tokens[last_index + 1 :])),
    )


def _render_token(token: str) -> str:
    """Return the literal text that a number format token displays, such as € for [$€-407]."""
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]
    return "" if token[0] in "[_*." else token.strip('"') if token[0] == '"' else token[-1]
