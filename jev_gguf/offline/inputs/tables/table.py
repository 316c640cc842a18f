"""Classify each table column as id, state, media, label or unused, and convert each record to a request."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any

from jev_gguf.common.names import normalize_name
from jev_gguf.errors import JevError
from jev_gguf.offline.inputs.column_names import MEDIA_NAMES, STATE_NAMES
from jev_gguf.offline.inputs.media_names import add_media
from jev_gguf.offline.inputs.rows import InputOptions, Row, make_error_row
from jev_gguf.offline.inputs.tables.column_checks import (
    SAMPLE_ROWS,
    ColumnSample,
    is_media_column,
    truncate_value,
    validate_media_columns,
    validate_state_column,
)
from jev_gguf.offline.inputs.tables.header import count_extra_header_rows, find_header
from jev_gguf.offline.inputs.tables.records import Grid, TableRecord, find_record_error

log = logging.getLogger(__name__)


class TableSource:
    def __init__(self, grid: Grid, input_options: InputOptions) -> None:
        if input_options.questions is None:
            raise JevError(f"{grid.path} is a table of states; specify a questions file with --questions")
        self._grid = grid
        self._input_options = input_options
        self._header = find_header(grid, input_options)
        self._column_names = self._header.names
        self._extra_header_count = count_extra_header_rows(grid, self._header)
        for name in input_options.list_required_columns():
            if normalize_name(name) not in self._column_names:
                raise JevError(f"{grid.path} has no column {name!r}; its columns are {self._format_header()}")
        # Column name -> index, for each --keep column whose name is unique.
        self._keep_indexes = {
            name: self._column_names.index(normalize_name(name))
            for name in input_options.keep
            if self._column_names.count(normalize_name(name)) == 1
        }

        # A hidden workbook column is sent to the model only if a flag names it. A same-named visible one is still sent.
        selected_columns = {*map(normalize_name, (*input_options.columns, *input_options.media_columns))}
        self._hidden_indexes = {index for index in grid.hidden_columns if index < len(self._column_names)}
        self._hidden_indexes -= {index for index, name in enumerate(self._column_names) if name in selected_columns}
        visible_columns = [name for index, name in enumerate(self._column_names) if index not in self._hidden_indexes]
        sample: dict[str, list[object]] = {name: [] for name in visible_columns if name}
        for record in islice(self._iter_records(), SAMPLE_ROWS):
            for name, cell in zip(self._column_names, record.cells, strict=False):
                if name in sample and cell:
                    sample[name].append(truncate_value(cell))
        self._media_columns = self._select_media_columns(sample)
        self._label_columns = {
            name: question_id
            for name, question_id in input_options.labels_from.items()
            if name in self._column_names and name not in self._media_columns
        }
        for name in (input_options.id_name, *self._label_columns):
            if self._column_names.count(name) > 1:
                raise JevError(f"{grid.path} has two columns named {name!r}; rename one")
        if input_options.labels_from and not self._label_columns:
            raise JevError(
                f"{grid.path} has no label column among {self._format_header()}; "
                "name a column after each question, or use --label-column or --labels"
            )
        other_columns = {
            name: cells for name, cells in sample.items() if name not in (input_options.id_name, *self._media_columns)
        }
        self._state_columns = self._select_state_columns(other_columns)
        validate_media_columns(
            grid.path, input_options, other_columns, self._state_columns, loads_media=bool(self._media_columns)
        )

        unsent_columns = [name for name in other_columns if name not in self._state_columns]
        columns_by_role = {
            "State from": self._state_columns,
            "Media from": self._media_columns,
            "Not sent (labels)": [name for name in unsent_columns if name in input_options.get_withheld_columns()],
            "Not sent (hidden)": [
                self._column_names[index] for index in sorted(self._hidden_indexes) if self._column_names[index]
            ],
            "Not sent": [name for name in unsent_columns if name not in input_options.get_withheld_columns()],
        }
        summary = " ".join(f"{role}: {', '.join(names)}." for role, names in columns_by_role.items() if names)
        log.info("Header on line %d. %s", self._header.line, summary)

    def compute_digest(self) -> str:
        return self._grid.compute_digest()

    def iter_rows(self) -> Iterator[Row]:
        for position, record in enumerate(self._iter_records(), 1):
            row = self._make_row(record, position)
            keep_typed_cells = {
                name: record.typed_cells[index]
                for name, index in self._keep_indexes.items()
                if index in record.typed_cells
            }
            yield replace(row, keep_typed_cells=keep_typed_cells) if keep_typed_cells else row

    def _iter_records(self) -> Iterator[TableRecord]:
        is_single_column = sum(map(bool, self._column_names)) == 1
        for record in islice(self._grid.iter_records_below(self._header), self._extra_header_count, None):
            # Concatenated exports repeat their header. With a single column, a data row can also equal the header.
            if record.names != self._column_names or (is_single_column and self._input_options.header_line):
                yield record
            elif is_single_column:
                raise JevError(
                    f"{self._grid.path}, line {record.line}: {self._format_header()} may be a data row or a repeated "
                    f"header; pass --header-line {self._header.line} to process it as a row, or delete the line"
                )

    def _group_cells(self, record: TableRecord, excluded_indexes: Collection[int] = ()) -> dict[str, list[str]]:
        """Group cells by column name. Ticket systems export one same-named column per comment or attachment."""
        cells: dict[str, list[str]] = {}
        for index, (name, cell) in enumerate(zip_longest(self._column_names, record.cells, fillvalue="")):
            if index not in excluded_indexes:
                cells.setdefault(name, []).append(cell)
        return cells

    def _make_row(self, record: TableRecord, position: int) -> Row:
        cells = self._group_cells(record)
        row_id = cells.get(self._input_options.id_name, [""])[0] or position
        keep_values = {name: _merge_cells(cells[normalize_name(name)]) for name in self._input_options.keep}
        has_generated_id = isinstance(row_id, int)
        if error_message := self._find_error(record):
            return make_error_row(row_id, error_message, keep_values, has_generated_id=has_generated_id)
        body: dict[str, Any] = {}
        visible_cells = (
            self._group_cells(record, excluded_indexes=self._hidden_indexes) if self._hidden_indexes else cells
        )
        state = {name: _merge_cells(visible_cells[name]) for name in self._state_columns}
        if any(state.values()):
            first_value, *other_values = state.values()
            body["state"] = first_value if isinstance(first_value, str) and not other_values else state
        for name in self._media_columns:
            for cell in visible_cells[name]:
                add_media(body, name, cell)
        if not body and not self._input_options.state_optional:
            error_message = f"line {record.line} has nothing in {', '.join(self._state_columns + self._media_columns)}"
            return make_error_row(row_id, error_message, keep_values, has_generated_id=has_generated_id)
        body["questions"] = self._input_options.questions
        labels = {question_id: cells[name][0] for name, question_id in self._label_columns.items()}
        return Row(row_id, lambda: body, labels, has_generated_id=has_generated_id, keep_values=keep_values)

    def _find_error(self, record: TableRecord) -> str | None:
        if error_message := find_record_error(self._grid, self._header, record):
            return error_message
        used_columns = (self._input_options.id_name, *self._state_columns, *self._media_columns, *self._label_columns)
        for index, error_message in record.cell_errors.items():
            if self._column_names[index] in used_columns:
                return error_message
        return None

    def _select_media_columns(self, sample: ColumnSample) -> list[str]:
        input_options = self._input_options
        if input_options.media_columns or (input_options.columns and not input_options.media_allowed):
            return list(dict.fromkeys(map(normalize_name, input_options.media_columns)))
        # Check the values too: a column in MEDIA_NAMES can also contain a count, a label or a list of source files.
        return [
            name
            for name in sample
            if name in MEDIA_NAMES
            and name not in map(normalize_name, input_options.columns)
            and (is_media_column(name, sample[name]) or (input_options.media_allowed and name in ("images", "videos")))
        ]

    def _select_state_columns(self, other_columns: ColumnSample) -> list[str]:
        input_options, path = self._input_options, self._grid.path
        if input_options.columns:
            return list(dict.fromkeys(map(normalize_name, input_options.columns)))
        data_columns = {
            name: cells for name, cells in other_columns.items() if name not in input_options.get_withheld_columns()
        }
        state_columns = [name for name in STATE_NAMES if name in other_columns]
        if len(state_columns) > 1:
            raise JevError(f"{path} has both a 'state' and a 'text' column; choose with --column")
        if state_columns == ["state"] and "state" in data_columns:
            validate_state_column(path, data_columns.pop("state"), data_columns)
        answer_columns = {
            normalize_name(f"{question_id}.{key}")
            for question_id in input_options.questions or ()
            for key in ("noul", "choice", "score")
        }
        if (
            input_options.labels_from
            and not state_columns
            and not input_options.state_optional
            and not answer_columns.isdisjoint(data_columns)
        ):
            raise JevError(
                f"{path} is a batch output, whose answers would be sent as the state; "
                "specify the state with --column, or pass this file as --labels with the batch's input"
            )
        if state_columns or data_columns or self._media_columns or input_options.state_optional:
            return state_columns or list(data_columns)
        if len(other_columns) == 1 and not input_options.labels_from:
            return list(other_columns)  # it is named after a question, but the only column must be the state
        hint = (
            ", or pass this file as --labels with the input that its ids refer to" if input_options.labels_from else ""
        )
        raise JevError(f"{path} has no state column among {self._format_header()}; specify one with --column{hint}")

    def _format_header(self) -> str:
        return ", ".join(repr(cell) for cell in self._header.cells if cell)


def _merge_cells(cells: list[str]) -> str | list[str]:
    """Return the value of a column name: its only cell, or the non-blank cells if several columns share the name."""
    return [*filter(None, cells)] if len(cells) > 1 else cells[0]
