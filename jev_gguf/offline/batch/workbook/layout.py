"""The worksheet's columns: the id, each question's top option, then the same columns as in CSV output.

Worksheet rows are built from `FILE.rows`, the JSONL sidecar file that results are appended to.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jev_gguf.errors import JevError
from jev_gguf.offline.batch.output.columns import Columns, assign_keep_headers, format_answer_label
from jev_gguf.offline.batch.output.digests import NO_ROW_KEY, compute_digest, read_digests
from jev_gguf.offline.batch.output.row_formats import JsonlFormat, parse_json_result
from jev_gguf.offline.batch.output.writer import iter_complete_records
from jev_gguf.offline.batch.review import Review
from jev_gguf.offline.batch.workbook import row_metadata
from jev_gguf.offline.batch.workbook.cells import CellValue, to_stored_value
from jev_gguf.offline.batch.workbook.row_metadata import RowMetadata
from jev_gguf.offline.inputs.rows import InputOptions, Row, RowSource, TypedCell

SHEET_NAME = "answers"
MAX_ROWS = 2**20  # per sheet, including the header


class SheetRow(NamedTuple):
    id: str | int
    metadata: RowMetadata
    cells: dict[str, CellValue]  # by header, without the metadata column


class WorkbookRowFormat(JsonlFormat):
    """The format of `FILE.rows`: JSONL output with two more keys. The version in `.run.json` applies to it.

    `numbered` is `Row.has_generated_id`, and `cells` lists the --keep and --keep-text values.
    """

    def __init__(self, with_review: bool, columns: Columns) -> None:
        super().__init__(with_review, ("numbered", "cells"))
        self._columns = columns

    def _collect_input_values(self, row: Row) -> list[object]:
        keep_cells = [
            row.keep_typed_cells.get(name) or _to_single_cell(row.keep_values.get(name))
            for name in self._columns.keep_headers
        ]
        return [row.has_generated_id, [*keep_cells, *(row.load_state_text() for _ in self._columns.text_headers)]]


class WorkbookLayout:
    def __init__(self, source: RowSource, input_options: InputOptions, with_review: bool, is_combined: bool) -> None:
        self._columns = columns = Columns(source, input_options, with_review, is_combined, row_metadata.MAX_COLUMNS)
        self.row_format = WorkbookRowFormat(with_review, columns)
        label_headers = [f"{question_id}.answer" for question_id in columns.question_ids]
        result_headers = [*columns.answer_headers, *columns.status_headers]
        keep_headers = assign_keep_headers(
            input_options.keep, ["id", *label_headers, *columns.text_headers, *result_headers, row_metadata.HEADER]
        )
        # Normalize headers to the form that is read back from a sheet, so that they match on the next update.
        self.input_headers = [*map(_normalize_header, [*keep_headers.values(), *columns.text_headers])]
        self._value_headers = [
            "id",
            *map(_normalize_header, label_headers),
            *self.input_headers,
            *map(_normalize_header, result_headers),
        ]
        # The hidden metadata column is not last, or a user who selects a range to sort could omit it.
        self.headers = [*self._value_headers[:-1], row_metadata.HEADER, "error"]
        if len(self.headers) > row_metadata.MAX_COLUMNS:
            raise JevError(
                f"these questions need more than {row_metadata.MAX_COLUMNS} columns; use an --out that ends with .jsonl"
            )
        if len(set(self.headers)) < len(self.headers):
            duplicate = next(header for header in self.headers if self.headers.count(header) > 1)
            raise JevError(f"two columns would be named {duplicate!r}; rename a question or an option")

    def iter_sheet_rows(self, output_path: Path) -> Iterator[SheetRow]:
        records = iter_complete_records(output_path, self.row_format)
        for record, entry in zip(records, read_digests(output_path), strict=False):
            row = json.loads(record)
            result = parse_json_result(row)
            answers = result.answers or {}
            review = Review(row["review"], row["top"], row["unsure"]) if "review" in row else None
            label_cells = [
                format_answer_label(answers[question_id]) if question_id in answers else None
                for question_id in self._columns.question_ids
            ]
            cells: list[Any] = [
                row["id"],
                *label_cells,
                *(TypedCell(*cell) if isinstance(cell, list) else cell for cell in row["cells"]),
                *self._columns.build_result_cells(answers, review, result.error),
            ]
            content_hash = (compute_digest(record) if entry.row_key == NO_ROW_KEY else entry.row_key)[:16]
            id_hash = content_hash if row["numbered"] else row_metadata.hash_row_id(to_stored_value(row["id"]))
            cells_by_header = dict(zip(self._value_headers, cells, strict=True))
            yield SheetRow(row["id"], RowMetadata(id_hash, content_hash), cells_by_header)


def _to_single_cell(value: object) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _normalize_header(header: str) -> str:
    return row_metadata.normalize_cell_text(to_stored_value(header))
