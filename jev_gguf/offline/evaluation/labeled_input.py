"""Attach labels to rows, from label columns, a separate labels table, or subdirectory names."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from jev_gguf.common.names import normalize_name
from jev_gguf.common.text_file import TextFile
from jev_gguf.errors import JevError, RequestError
from jev_gguf.offline.batch.workbook.layout import SHEET_NAME
from jev_gguf.offline.evaluation.keyed_table import KeyedTable, match_ids
from jev_gguf.offline.evaluation.labels import find_option_index
from jev_gguf.offline.inputs.readers import count_rows, create_reader, is_media_input
from jev_gguf.offline.inputs.rows import InputOptions, ParentRowSource, Row, RowSource, make_error_row
from jev_gguf.offline.inputs.tables.csv_file import CsvFile
from jev_gguf.offline.inputs.tables.records import Grid
from jev_gguf.offline.inputs.tables.workbook import Workbook, is_workbook
from jev_gguf.schema.request import Question, parse_questions

log = logging.getLogger(__name__)


class _LabelRecord(NamedTuple):
    line: int
    id: str
    labels: dict[str, str]  # by question id


@dataclass(frozen=True)
class LabeledInput:
    path: Path
    source: RowSource
    row_count: int
    attach_labels: Callable[[Row], Row] = lambda row: row
    unmatched_labels: list[str] = field(default_factory=list)  # labels that match no row

    def iter_rows(self) -> Iterator[Row]:
        return map(self.attach_labels, self.source.iter_rows())


def open_labeled_input(
    path: Path, input_options: InputOptions, labels_file: Path | None = None, *, combined: bool = False
) -> LabeledInput:
    """Open the input `path` and attach labels to its rows. `labels_file` overrides any labels in the rows.

    With `combined`, the pages or windows of a file form one row, as in the output of `batch --combine`.
    """
    if labels_file is None:
        row_options = replace(input_options, labels_from=input_options.map_label_columns())
    else:
        # If the input has no columns, --id-column is for `labels_file`. If it is not a workbook, so is --sheet.
        id_column = None if is_media_input(path) else input_options.id_column
        sheet = None if is_workbook(labels_file) and not is_workbook(path) else input_options.sheet
        row_options = replace(input_options, id_column=id_column, sheet=sheet)
    source = ParentRowSource(create_reader(path, row_options)) if combined else create_reader(path, row_options)
    row_count = count_rows(path, source.iter_rows())
    if labels_file:
        labels_table = _open_labels(labels_file, path, input_options)
        labeled_input = _label_by_table(path, source, row_count, labels_table, input_options)
    elif is_media_input(path):
        labeled_input = _label_by_directory(source, row_count, path, input_options)
    else:
        return LabeledInput(path, source, row_count)
    if labeled_input.unmatched_labels:
        log.warning(
            "Labels that match no row of %s: %d (%s)",
            path,
            len(labeled_input.unmatched_labels),
            _format_first_items(labeled_input.unmatched_labels),
        )
    return labeled_input


def _open_labels(path: Path, input_path: Path, input_options: InputOptions) -> Grid:
    if not is_workbook(path):
        return CsvFile(TextFile(path, input_options.encoding))
    if is_workbook(input_path):  # --sheet selects the input's sheet, not that of the labels
        return Workbook(path, default_sheets=("labels", SHEET_NAME))
    return Workbook(path, input_options.sheet)


def _label_by_directory(source: RowSource, row_count: int, path: Path, input_options: InputOptions) -> LabeledInput:
    """Use each file's top-level subdirectory as its label, for the question whose options match the most names."""

    def get_subdirectory(row: Row) -> str | None:
        return str(row.id).partition("/")[0] if "/" in str(row.id) else None

    class_names = {*filter(None, map(get_subdirectory, source.iter_rows()))}
    if not class_names:
        raise JevError(
            f"{path} has no labels; put the files in one subdirectory per answer, or pass --labels a CSV of ids and "
            f"labels, with ids such as {next(source.iter_rows()).id!r}"
        )
    questions = parse_questions(input_options.questions)
    match_counts = {question.id: sum(_is_valid_label(question, name) for name in class_names) for question in questions}
    question_id, *tied_ids = (name for name, count in match_counts.items() if count == max(match_counts.values()))
    if tied_ids and match_counts[question_id]:
        raise JevError(
            f"the subdirectories of {path} could be answers to {question_id!r} or to {tied_ids[0]!r}; "
            "use only one of these questions, or pass --labels"
        )
    log.info("Reading labels for %r from subdirectory names.", question_id)

    def attach_labels(row: Row) -> Row:
        if name := get_subdirectory(row):
            return replace(row, labels={question_id: name})
        return make_error_row(row.id, "the file is not in a subdirectory, so it has no label")

    visible_directories = (
        entry.name for entry in path.iterdir() if entry.is_dir() and not entry.name.startswith((".", "__MACOSX"))
    )
    unmatched_labels = [
        f"directory {name}, which is a symlink or has no media"
        for name in sorted(set(visible_directories) - class_names)
    ]
    return LabeledInput(path, source, row_count, attach_labels, unmatched_labels)


def _is_valid_label(question: Question, name: str) -> bool:
    with suppress(RequestError):
        find_option_index(question, name)
        return True
    return False


def _label_by_table(
    input_path: Path, source: RowSource, row_count: int, file: Grid, input_options: InputOptions
) -> LabeledInput:
    path = file.path
    questions = input_options.questions or _collect_question_ids(source)
    records = _read_labels(file, replace(input_options, questions=questions))
    id_counts = Counter(str(row.id) for row in source.iter_rows())
    table_ids = [record.id for record in records]
    row_id_by_table_id = match_ids(table_ids, {*id_counts, *map(_strip_page_fragment, id_counts)})
    labels: dict[str, dict[str, str]] = {}
    for record in records:
        if record.id not in row_id_by_table_id:
            continue
        merged_labels = labels.setdefault(row_id_by_table_id[record.id], {})
        for question_id, label in record.labels.items():
            if merged_labels.setdefault(question_id, label) != label:
                raise JevError(
                    f"{path}, line {record.line}: {record.id!r} is labeled {label!r}, "
                    f"but {merged_labels[question_id]!r} on an earlier line; remove one"
                )
    if not labels:
        raise JevError(
            f"no id in {path} matches a row: it has {_format_first_items(table_ids)}, "
            f"and the rows are {_format_first_items(list(id_counts))}; use the ids that `jev-gguf batch` writes"
        )

    def attach_labels(row: Row) -> Row:
        row_id = str(row.id)
        row_labels = labels.get(_strip_page_fragment(row_id), {}) | labels.get(row_id, {})
        if not row_labels:
            return make_error_row(row.id, f"the row has no label in {path}")
        if id_counts[row_id] > 1:
            return make_error_row(row.id, f"several rows have this id, so its label in {path} is ambiguous")
        return replace(row, labels=row_labels)

    unmatched_labels = [
        f"{record.id!r} on line {record.line} of {path}" for record in records if record.id not in row_id_by_table_id
    ]
    return LabeledInput(input_path, source, row_count, attach_labels, unmatched_labels)


def _read_labels(file: Grid, input_options: InputOptions) -> list[_LabelRecord]:
    """Return the records of `file` that have at least one label."""
    path, question_id_by_column = file.path, input_options.map_label_columns()
    example_columns = _format_first_items([*map(repr, question_id_by_column)])
    hint = (
        f"--labels takes a CSV or a sheet with an id column ({input_options.id_name!r}, or set --id-column) "
        f"and a label column (such as {example_columns}, or set --label-column)"
    )
    table = KeyedTable(file, (input_options.id_name, "id"), question_id_by_column, hint)
    for name in input_options.label_columns.values():
        if normalize_name(name) not in table.names:
            raise JevError(f"{path} has no column {name!r}; check --label-column")
    index_by_question: dict[str, int] = {}
    for name, question_id in question_id_by_column.items():
        if name in table.names:
            index = table.find_column(name)
            if index_by_question.setdefault(question_id, index) != index:
                raise JevError(f"{path} has two label columns for {question_id!r}; choose with --label-column")
    used_indexes = (table.id_index, *index_by_question.values())
    ignored_columns = [name for index, name in enumerate(table.names) if name and index not in used_indexes]
    ignored_note = f" Ignored columns: {_format_first_items(ignored_columns)}." if ignored_columns else ""
    labeled_questions = _format_first_items([*map(repr, index_by_question)])
    log.info("Reading labels for %s only from %s.%s", labeled_questions, path, ignored_note)
    label_records = []
    for record in table.iter_records():
        for index in used_indexes:
            if index in record.cell_errors:
                raise JevError(f"{path}: {record.cell_errors[index]}")
        cells = dict(enumerate(record.cells))
        labels = {question_id: cells[index] for question_id, index in index_by_question.items() if cells.get(index)}
        if labels:
            label_records.append(_LabelRecord(record.line, cells.get(table.id_index, ""), labels))
    if not label_records:
        raise JevError(f"{path} has no labels below its header on line {table.header.line}; add at least one")
    return label_records


def _collect_question_ids(source: RowSource) -> dict[str, None]:
    ids: dict[str, None] = {}
    for row in source.iter_rows():
        with suppress(RequestError):
            ids |= dict.fromkeys(question.id for question in parse_questions(row.load()["questions"]))
    return ids


def _strip_page_fragment(row_id: str) -> str:
    """Strip `#page=N` from `row_id` to get the file's id. A file's label is the default label for its pages."""
    return re.sub(r"#page=\d+$", "", row_id)


def _format_first_items(texts: list[str]) -> str:
    return ", ".join(texts[:5]) + (", ..." if len(texts) > 5 else "")
