"""Load the answers in an output file of `jev-gguf batch` for evaluation, without running a model."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jev_gguf.common.names import normalize_name
from jev_gguf.common.strict_json import parse_json
from jev_gguf.common.text_file import TextFile
from jev_gguf.errors import JevError, RequestError
from jev_gguf.offline.backends.base import RowAnswer
from jev_gguf.offline.batch.output.columns import format_field_header, list_probability_fields
from jev_gguf.offline.batch.output.paths import get_rows_path
from jev_gguf.offline.batch.output.row_formats import escape_formula, parse_csv_answers, parse_json_result
from jev_gguf.offline.batch.output.run_record import hash_questions, read_active_record
from jev_gguf.offline.batch.review import MeasuredOn
from jev_gguf.offline.evaluation.collect import (
    EvalResults,
    compute_group_key,
    format_state_excerpt,
    report_skipped_rows,
)
from jev_gguf.offline.evaluation.keyed_table import KeyedTable, match_ids
from jev_gguf.offline.evaluation.labeled_input import LabeledInput, open_labeled_input
from jev_gguf.offline.evaluation.labels import load_labeled_request
from jev_gguf.offline.evaluation.metrics import MIN_PROBABILITY, Example
from jev_gguf.offline.inputs.readers import is_media_input
from jev_gguf.offline.inputs.rows import InputOptions
from jev_gguf.offline.inputs.tables.csv_file import CsvFile
from jev_gguf.schema.answers import Floats
from jev_gguf.schema.request import Question

log = logging.getLogger(__name__)

_HINT = "pass --answers the unmodified output of `jev-gguf batch`, and resume that run if it was interrupted"
_ORIGINAL_INPUT_HINT = "pass the batch's original input, with the labels in --labels"


@dataclass(frozen=True)
class _ResultRow:
    """One output row, with either `answers` from JSONL or `cells` by CSV header."""

    line: int
    id: str
    error: str
    answers: Any = None
    cells: dict[str, str] | None = None

    def parse_probabilities(self, question: Question) -> Floats:
        """Return the option probabilities of `question`. Raise LookupError, TypeError or ValueError if invalid."""
        answers = self.answers
        if self.cells is not None:
            # A probability has no thousands separator, so a comma is a spreadsheet's decimal separator.
            answers = parse_csv_answers(
                (field, self.cells[escape_formula(format_field_header(field)).strip()].replace(",", "."))
                for field in list_probability_fields(question)
            )
        probabilities = RowAnswer(question, answers[question.id]).probabilities.astype(float)
        if not (probabilities.min() >= 0 and abs(probabilities.sum() - 1) < 1e-4):
            raise ValueError
        return probabilities


def read_batch_results(
    path: Path, input_options: InputOptions, answers_path: Path, labels_file: Path | None = None
) -> EvalResults:
    """Join the answers in `answers_path` by row id to the labels of the input `path`, or to those in `labels_file`.

    Order flips are not measured. The output stores no logits, so `Example.logits` are the logs of its probabilities.
    """
    rows_path = get_rows_path(answers_path)
    if answers_path.is_file() and not rows_path.exists():
        raise JevError(f"the sidecar file {rows_path.name} of {answers_path} is missing; keep the files together")
    file = TextFile(rows_path if answers_path.is_file() else answers_path)
    run_record = read_active_record(answers_path)
    if run_record is None:
        raise JevError(
            f"{answers_path} is empty, or its sidecar file {answers_path.name}.run.json, which identifies the "
            "questions, is missing; keep the two files together, as `jev-gguf batch` wrote them"
        )
    if run_record.get("questions") != hash_questions(input_options.questions):
        raise JevError(f"{answers_path} answers other questions; pass the --questions that the batch used")
    labeled_input = open_labeled_input(
        path, replace(input_options, state_optional=True), labels_file, combined=bool(run_record.get("combine"))
    )
    is_original_input = _is_original_input(labeled_input, input_options, answers_path, run_record)

    result_rows = list(_iter_csv_rows(file) if answers_path.suffix.lower() == ".csv" else _iter_jsonl_rows(file))
    input_ids = {str(row.id) for row in labeled_input.iter_rows()}
    input_id_by_result_id = match_ids((result_row.id for result_row in result_rows), input_ids)
    result_rows_by_id: dict[str | None, list[_ResultRow]] = {}
    for result_row in result_rows:
        result_rows_by_id.setdefault(input_id_by_result_id.get(result_row.id), []).append(result_row)
    if unmatched_rows := result_rows_by_id.get(None):
        log.warning(
            "Answers in %s that match no row of %s: %d, such as %r",
            answers_path,
            path,
            len(unmatched_rows),
            unmatched_rows[0].id,
        )

    measured_on = MeasuredOn(
        model=run_record["model"], fingerprint=run_record["fingerprint"], debias=run_record.get("debias")
    )
    results = EvalResults(
        measured_on.model,
        labeled_input.row_count,
        measured_on.debias or 1,
        unmatched_labels=labeled_input.unmatched_labels,
        measured_on=measured_on,
    )
    for row in labeled_input.iter_rows():
        try:
            body, labels = load_labeled_request(row)
            if row.has_generated_id and not is_original_input:
                raise RequestError(
                    f"it has no id, and its row number may differ from the batch's; {_ORIGINAL_INPUT_HINT}"
                )
            result_row = _get_single_result(result_rows_by_id.get(str(row.id), []), answers_path)
        except RequestError as error:
            results.skipped.append((row.id, str(error)))
            continue
        group, excerpt = compute_group_key(row.id, body), format_state_excerpt(body)
        for question, label_index in labels:
            try:
                probabilities = result_row.parse_probabilities(question)
            except LookupError, TypeError, ValueError:
                raise JevError(
                    f"{answers_path}, line {result_row.line} has no probabilities for {question.id!r} that sum to 1; "
                    f"{_HINT}"
                ) from None
            logits = np.log(np.maximum(probabilities, MIN_PROBABILITY))
            results.examples.append(Example(row.id, group, excerpt, question, label_index, probabilities, logits))
    report_skipped_rows(path, results.skipped, labeled_input.row_count)
    return results


def _is_original_input(
    labeled_input: LabeledInput, input_options: InputOptions, answers_path: Path, run_record: dict[str, Any]
) -> bool:
    """Return whether `labeled_input` has the input digest in `run_record`. Raise if its rows cannot be joined by id."""
    path = labeled_input.path
    if labeled_input.source.compute_digest() == run_record["input"]:
        if not is_media_input(path) and run_record["id_column"] != input_options.id_name:
            raise JevError(
                f"the ids in {answers_path} are not from column {input_options.id_name!r}; "
                f"pass --id-column {run_record['id_column']}"
            )
        return True
    if input_options.questions is None:
        raise JevError(
            f"{path} is not the input of {answers_path}, so its questions may differ; {_ORIGINAL_INPUT_HINT}"
        )
    log.info("%s is not the input that the batch read, so its rows are matched only by id.", path)
    return False


def _get_single_result(matches: list[_ResultRow], answers_path: Path) -> _ResultRow:
    if len(matches) != 1:
        raise RequestError(f"{answers_path} has {'several rows' if matches else 'no row'} with this id")
    if matches[0].error:
        raise RequestError(f"the batch could not answer it: {matches[0].error}")
    return matches[0]


def _iter_jsonl_rows(file: TextFile) -> Iterator[_ResultRow]:
    for line_number, line in enumerate(file.iter_lines(), 1):
        if line.strip():
            try:
                result = parse_json_result(parse_json(line))
            except ValueError:
                raise JevError(f"{file.path}, line {line_number} is not a batch's result; {_HINT}") from None
            yield _ResultRow(line_number, result.id, result.error, answers=result.answers)


def _iter_csv_rows(file: TextFile) -> Iterator[_ResultRow]:
    table = KeyedTable(CsvFile(file), ["id"], ["error"], _HINT)
    header, error_index = table.header.cells, table.find_column("error")
    if duplicate := next((name for name in header if normalize_name(name) and header.count(name) > 1), None):
        raise JevError(f"{file.path} has two columns named {duplicate!r}; score a batch that was written as JSONL")
    for record in table.iter_records():
        if len(record.cells) <= max(table.id_index, error_index):
            raise JevError(f"{file.path}, line {record.line} is truncated; {_HINT}")
        cells = dict(zip(header, record.cells, strict=False))
        yield _ResultRow(record.line, record.cells[table.id_index], record.cells[error_index], cells=cells)
