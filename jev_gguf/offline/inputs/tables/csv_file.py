"""Detect the dialect of a CSV or TSV file, and parse its lines into records."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from io import StringIO
from itertools import chain, islice

from clevercsv.detect_pattern import pattern_score
from clevercsv.dialect import SimpleDialect

from jev_gguf.common.files import compute_sha256
from jev_gguf.common.text_file import TextFile
from jev_gguf.offline.inputs.tables.records import TableRecord

# CleverCSV only scores these candidates. Its dialect detection mistakes backticks and apostrophes for quote characters.
# Common dialects come first and win ties. Spark and MySQL escape with a backslash, and many TSV files have no quoting.
_DIALECTS = [SimpleDialect(delimiter, '"', escape) for escape in ("", "\\") for delimiter in ",;\t|"]
_UNQUOTED_TSV = SimpleDialect("\t", "", "")
_ONE_COLUMN = SimpleDialect("\x1f", '"', "")  # a delimiter that does not occur in text
_SAMPLE_LINES, _SAMPLE_QUOTED_LINES, _SAMPLE_CHARS = 100, 900, 2**21
_MAX_CELL_CHARS = 2**22  # far above any context length; bounds the memory used by an unclosed quote
_BACKSLASH_ESCAPE = re.compile(r'\\([\\"\n])')


class CsvFile:
    hidden_columns: frozenset[int] = frozenset()

    def __init__(self, file: TextFile) -> None:
        self._file, self.path = file, file.path
        lines = file.iter_lines()
        # The first lines determine the delimiter. Quoting is detected from lines with quotes, which may be much later.
        sample_lines = chain(
            islice(lines, _SAMPLE_LINES), islice((line for line in lines if '"' in line), _SAMPLE_QUOTED_LINES)
        )
        sample = "".join(sample_lines)[:_SAMPLE_CHARS]

        def score_dialect(dialect: SimpleDialect) -> tuple[float, int]:
            records = _iter_records(enumerate(StringIO(sample), 1), dialect)
            error_count = sum(bool(record.error_message) for record in records)
            return pattern_score(sample, dialect), -error_count

        candidates = [*_DIALECTS, _UNQUOTED_TSV] if _has_one_row_per_line(sample) else _DIALECTS
        self._dialect = max(candidates, key=score_dialect)
        self.extra_cells_hint = f"quote text that contains {self._dialect.delimiter!r}"

    def compute_digest(self) -> str:
        return compute_sha256(self.path)

    def iter_records(self, first_line: int = 1) -> Iterator[TableRecord]:
        return _iter_records(islice(enumerate(self._file.iter_lines(), 1), first_line - 1, None), self._dialect)

    def iter_records_below(self, header: TableRecord) -> Iterator[TableRecord]:
        """Yield the records after `header`. If `header` has a single cell, delimiters are part of the text."""
        dialect = self._dialect if len(header.cells) > 1 else _ONE_COLUMN
        return _iter_records(islice(enumerate(self._file.iter_lines(), 1), header.last_line, None), dialect)


def _has_one_row_per_line(sample: str) -> bool:
    """Return whether `sample` can be unquoted TSV: no quoted cell appears to span lines.

    That is assumed if every line, from the one before the first quote on, has the same number of tabs.
    """
    lines = [line for line in sample.split("\n") if line]
    first_quote_index = next((index for index, line in enumerate(lines) if '"' in line), 0)
    return len({line.count("\t") for line in lines[max(first_quote_index - 1, 0) :]}) == 1


def _iter_records(lines: Iterator[tuple[int, str]], dialect: SimpleDialect) -> Iterator[TableRecord]:
    """Yield records. An unmatched quote invalidates only its line; the lines consumed after it are parsed again."""
    csv.field_size_limit(_MAX_CELL_CHARS)
    pending_lines: deque[tuple[int, str]] = deque()
    consumed_lines: list[tuple[int, str]] = []

    def iter_lines() -> Iterator[str]:
        while item := pending_lines.popleft() if pending_lines else next(lines, None):
            consumed_lines.append(item)
            yield item[1]

    while True:
        consumed_lines.clear()
        cells = _parse_record(iter_lines(), dialect)
        if not consumed_lines:
            return
        first_line, last_line = consumed_lines[0][0], consumed_lines[-1][0]
        if cells is None:  # manually aligned columns have spaces after their closing quotes
            padding = re.compile(f'(?<=") +(?={re.escape(dialect.delimiter or "")}|$)')
            cells = _parse_record((padding.sub("", line) for _, line in consumed_lines), dialect)
        if cells is None:
            pending_lines.extendleft(reversed(consumed_lines[1:]))
            error_message = f'line {first_line} has an unmatched quote; write a quote inside a cell as ""'
            yield TableRecord(first_line, first_line, [], error_message)
        elif any(cells):
            yield TableRecord(first_line, last_line, cells)


def _parse_record(lines: Iterable[str], dialect: SimpleDialect) -> list[str] | None:
    """Return the cells of the first record, or None if its quoting is malformed."""
    if dialect.escapechar:  # csv's own `escapechar` would also drop the backslash of C:\tmp
        lines = (_BACKSLASH_ESCAPE.sub(lambda match: match[1].replace('"', '""'), line) for line in lines)
    delimiter, quote = dialect.delimiter or ",", dialect.quotechar or None
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    try:
        return [cell.strip("\0").strip() for cell in next(reader, [])]
    except csv.Error:
        return None
