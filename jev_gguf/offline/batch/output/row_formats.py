"""Serializes and parses output records. A record is the bytes of one JSONL line, or of one CSV row or header."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from jev_gguf.errors import JevError, RequestError
from jev_gguf.offline.backends.base import RowResult
from jev_gguf.offline.batch.output.columns import TEXT_COLUMN, AnswerField, Columns, assign_keep_headers
from jev_gguf.offline.batch.review import Review
from jev_gguf.offline.inputs.rows import Body, InputOptions, Row, RowSource

_MAX_COLUMNS = 16384  # Excel's limit
# A formula in the middle of a cell. In locales whose list separator is a semicolon, a spreadsheet program starts a new
# cell after a semicolon, tab or line break, even inside quotes.
_INNER_FORMULA = re.compile(r'(?<=[;\t\r\n])(?=(?:[^\S\t\r\n]|")*[=+\-@＝＋－＠])')
_NEGATIVE_NUMBER = re.compile(r"-\d[\d.,]*([eE][-+]?\d+)?%?")
_FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f\ufeff]*[=+\-@＝＋－＠]")


class StoredResult(NamedTuple):
    id: str
    error: str  # the error message, or "" if the row was answered
    answers: Body | None  # by question id; None for an error row


def parse_json_result(row: Any) -> StoredResult:
    """Parse a decoded JSONL record. Raise ValueError if it is not a batch result."""
    try:
        if "error" in row:
            return StoredResult(str(row["id"]), str(row["error"]["message"]), None)
        return StoredResult(str(row["id"]), "", row["answers"])
    except (LookupError, TypeError) as error:
        raise ValueError("not a batch result") from error


def parse_csv_answers(cells: Iterable[tuple[AnswerField, str]]) -> Body:
    """Rebuild answers by question id from (field, cell text) pairs, skipping empty cells."""
    answers: Body = {}
    for (question_id, key, *option), value in cells:
        if value and option:
            answers.setdefault(question_id, {}).setdefault("probabilities", {})[option[0]] = float(value)
        elif value:
            is_text = key in ("choice", "window", TEXT_COLUMN)
            answers.setdefault(question_id, {})[key] = value if is_text else float(value)
    return answers


class RowFormat(Protocol):
    header: bytes  # the encoded header record, or b"" if the format has none

    def encode(self, row: Row, result: RowResult, review: Review | None = None) -> bytes: ...

    def parse_answers(self, record: bytes, header: bytes) -> Body | None:
        """Return API-format answers by question id, or None if unavailable. `header` is that of the record's file."""

    def parse_id_and_error(self, record: bytes) -> tuple[str, str]:
        """Return a complete record's id and its error message or "". Works for records with any set of columns."""

    def encode_prefix(self, row_id: str | int) -> bytes:
        """Return the bytes that this row's record starts with, for an answer or an error."""

    def iter_records(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        """Yield (record, is_complete). Only the last record can be incomplete."""

    def matches_format(self, record: bytes) -> bool:
        """Return whether `record` looks like a row or header in this format, with or without its line terminator."""

    def is_error(self, record: bytes) -> bool:
        """Return whether a complete record is an error row. Raise ValueError if it does not match this format."""

    def needs_review(self, record: bytes) -> bool:
        """Return whether a record is marked for review. The record must have been validated by `is_error`."""


def choose_row_format(
    output_path: Path, source: RowSource, input_options: InputOptions, with_review: bool, is_combined: bool
) -> RowFormat:
    if output_path.suffix.lower() in (".xls", ".xlsm", ".xlsb", ".ods", ".tsv", ".parquet"):
        raise JevError(f"{output_path.suffix} files cannot be written; --out must end with .xlsx, .csv or .jsonl")
    if output_path.suffix.lower() == ".csv":
        return CsvFormat(Columns(source, input_options, with_review, is_combined, _MAX_COLUMNS))
    return JsonlFormat(with_review, input_options.keep, with_text=input_options.keep_text and not is_combined)


class JsonlFormat:
    header = b""

    def __init__(self, with_review: bool, keep_columns: Sequence[str], *, with_text: bool = False) -> None:
        self._review_keys = ["top", "review", "unsure"] if with_review else []
        self._text_keys = [TEXT_COLUMN] if with_text else []
        reserved_keys = ["id", "answers", "error", *self._text_keys, *self._review_keys]
        self._keep_keys = assign_keep_headers(keep_columns, reserved_keys)
        self._input_keys = [*self._keep_keys.values(), *self._text_keys]

    def _collect_input_values(self, row: Row) -> list[object]:
        """Return the values copied from the input row, in the order of `_input_keys`."""
        return [*map(row.keep_values.get, self._keep_keys), *(row.load_state_text() for _ in self._text_keys)]

    def encode(self, row: Row, result: RowResult, review: Review | None = None) -> bytes:
        result_fields: dict[str, Any]
        if isinstance(result, RequestError):
            result_fields = {"error": {"message": str(result), "code": result.code, "param": result.param}}
        else:
            result_fields = {
                "answers": {question_id: answer.api_answer for question_id, answer in result.by_id.items()}
            }
        if review:
            result_fields |= {
                "top": review.max_probabilities,
                "review": review.needed,
                "unsure": review.below_threshold,
            }
        input_fields = dict(zip(self._input_keys, self._collect_input_values(row), strict=True))
        if input_fields:  # an input value of 1e999 parses as Infinity, which is invalid JSON, so write it as a string
            input_fields = json.loads(json.dumps(input_fields), parse_constant=str)
        return _encode_utf8(json.dumps({"id": row.id, **input_fields, **result_fields}, ensure_ascii=False) + "\n")

    def parse_answers(self, record: bytes, header: bytes) -> Body | None:
        return parse_json_result(json.loads(record)).answers

    def parse_id_and_error(self, record: bytes) -> tuple[str, str]:
        result = parse_json_result(json.loads(record))
        return result.id, result.error

    def encode_prefix(self, row_id: str | int) -> bytes:
        return _encode_utf8(json.dumps({"id": row_id}, ensure_ascii=False)[:-1] + ", ")

    def iter_records(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        return ((line, line.endswith(b"\n")) for line in lines)

    def matches_format(self, record: bytes) -> bool:
        try:
            return record.startswith(b'{"id": ') and bool({"answers", "error"} & json.loads(record).keys())
        except ValueError:
            return False

    def is_error(self, record: bytes) -> bool:
        keys = list(json.loads(record))
        if keys not in (["id", *self._input_keys, key, *self._review_keys] for key in ("answers", "error")):
            raise ValueError("not a batch result")
        return "error" in keys

    def needs_review(self, record: bytes) -> bool:
        return bool(self._review_keys and json.loads(record)["review"])


class CsvFormat:
    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._status_headers = columns.status_headers
        leading_headers = ["id", *columns.keep_headers.values(), *columns.text_headers]
        self._first_answer_index = len(leading_headers)
        self.header = _encode_csv_record([*leading_headers, *columns.answer_headers, *columns.status_headers])

    def encode(self, row: Row, result: RowResult, review: Review | None = None) -> bytes:
        columns = self._columns
        leading_cells = [row.id, *(_format_keep_cell(row.keep_values.get(name)) for name in columns.keep_headers)]
        leading_cells += [_format_keep_cell(row.load_state_text()) for _ in columns.text_headers]
        if isinstance(result, RequestError):
            return _encode_csv_record([*leading_cells, *columns.build_result_cells({}, review, str(result))])
        answers = {question_id: answer.api_answer for question_id, answer in result.by_id.items()}
        return _encode_csv_record([*leading_cells, *columns.build_result_cells(answers, review, "")])

    def parse_answers(self, record: bytes, header: bytes) -> Body | None:
        column_names, values = _parse_csv_record(header), _parse_csv_record(record)
        cells = dict(zip(column_names, values, strict=True))
        if values[-1] or (header != self.header and len(cells) < len(column_names)):
            return None
        if header == self.header:  # match by position, since dots in names can produce duplicate headers
            values = values[self._first_answer_index :]
        else:
            values = [cells.get(escape_formula(column_name), "") for column_name in self._columns.answer_headers]
        return parse_csv_answers(zip(self._columns.answer_fields, values, strict=False))

    def parse_id_and_error(self, record: bytes) -> tuple[str, str]:
        cells = _parse_csv_record(record)
        return cells[0], cells[-1]

    def encode_prefix(self, row_id: str | int) -> bytes:
        return _encode_csv_record([row_id]).removesuffix(b"\r\n") + b","

    def iter_records(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        pending_lines: list[bytes] = []
        quote_count = 0
        for line in lines:
            pending_lines.append(line)
            quote_count += line.count(b'"')
            if line.endswith(b"\n") and quote_count % 2 == 0:  # the count is odd at a line break inside a quoted cell
                yield b"".join(pending_lines), True
                pending_lines.clear()
        if pending_lines:
            yield b"".join(pending_lines), False

    def matches_format(self, record: bytes) -> bool:
        # The last cell is the error, which `encode` quotes even if empty. A spreadsheet program drops those quotes on
        # save, so a re-saved file does not match.
        return record.rstrip(b"\r\n").endswith(b'"') and record.count(b'"') % 2 == 0

    def is_error(self, record: bytes) -> bool:
        return bool(self._parse_status_cells(record)["error"])

    def needs_review(self, record: bytes) -> bool:
        return "review" in self._status_headers and self._parse_status_cells(record)["review"] == "yes"

    def _parse_status_cells(self, record: bytes) -> dict[str, str]:
        cells = _parse_csv_record(record)
        if len(cells) != self._first_answer_index + len(self._columns.answer_fields) + len(self._status_headers):
            raise ValueError("not a batch result")
        return dict(zip(self._status_headers, cells[-len(self._status_headers) :], strict=True))


def _parse_csv_record(record: bytes) -> list[str]:
    csv.field_size_limit(max(csv.field_size_limit(), len(record)))  # a --keep cell may be long
    try:
        return next(csv.reader(io.StringIO(record.decode(), newline="")))
    except csv.Error as error:
        raise ValueError("not a batch result") from error


class _NumericText(str):
    """A numeric string, which is exempt from formula escaping although it starts with a minus sign."""


def _format_keep_cell(value: object) -> object:
    if isinstance(value, str) and _NEGATIVE_NUMBER.fullmatch(value):
        return _NumericText(value)
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else value


def escape_formula(cell: str) -> str:
    """Insert apostrophes where a spreadsheet would otherwise evaluate the cell as a formula."""
    return _INNER_FORMULA.sub("'", "'" + cell if _FORMULA.match(cell) else cell)


def _encode_csv_record(cells: list[Any]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerow(
        escape_formula(cell) if type(cell) is str else cell for cell in cells
    )
    return _encode_utf8(buffer.getvalue())


def _encode_utf8(text: str) -> bytes:
    # A lone surrogate, from a JSON escape or a file name, is written as a backslash escape.
    return text.encode("utf-8", "backslashreplace")
