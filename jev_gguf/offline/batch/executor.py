"""Produces a batch's results in input order, from the backend and, with --update, from reusable previous answers."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from typing import NamedTuple

from jev_gguf.errors import RequestError
from jev_gguf.offline.backends.base import (
    Backend,
    BackendConfig,
    RowAnswer,
    RowAnswers,
    RowResult,
    iter_ordered_results,
)
from jev_gguf.offline.batch.combine import CombineRule, combine_results
from jev_gguf.offline.batch.output.digests import NO_ROW_KEY
from jev_gguf.offline.batch.output.keys import AnswerKeys, RowKeys
from jev_gguf.offline.batch.output.update import PreviousAnswers
from jev_gguf.offline.batch.warnings import BatchWarnings
from jev_gguf.offline.inputs.rows import Body, InputOptions, Row, group_by_parent_row
from jev_gguf.schema.request import parse_questions


class RowTask(NamedTuple):
    """One request for an output row. No request is sent if all of the row's answers are reused."""

    row: Row
    row_key: str  # the cache key of the row's content
    answer_keys: dict[str, str]  # the cache key of each answer, by question id; empty for an unreadable row
    reused_answers: Body  # the previous answers that are still valid
    part: Row  # the window or page to send with --combine; otherwise `row`

    @property
    def is_fully_reused(self) -> bool:
        return bool(self.reused_answers) and len(self.reused_answers) == len(self.answer_keys)


@dataclass
class BatchExecutor:
    backend: Backend
    backend_config: BackendConfig
    readout: str | None
    input_options: InputOptions
    combine: CombineRule | None
    row_keys: RowKeys
    answer_keys: AnswerKeys
    previous_answers: PreviousAnswers | None
    reused_row_keys: set[str] = field(default_factory=set)  # keys of the rows that reused at least one answer
    # The number of new answers computed for those rows, by question id.
    recomputed_counts: Counter[str] = field(default_factory=Counter)

    def iter_results(self, parts: Iterable[Row], completed_count: int) -> Generator[tuple[RowTask, RowResult]]:
        """Yield the result of each output row after the first `completed_count`. Each of `parts` is one request."""
        tasks = self._iter_tasks(parts, completed_count)
        max_in_flight = self.backend_config.max_in_flight
        with closing(iter_ordered_results(self.backend, tasks, self._submit_task, max_in_flight)) as results:
            for task, result in self._combine_parts(self._log_warnings(results)):
                yield task, self._merge_reused_answers(task, result)

    def _iter_tasks(self, all_parts: Iterable[Row], completed_count: int) -> Iterator[RowTask]:
        rows = group_by_parent_row(all_parts) if self.combine else ((row, [row]) for row in all_parts)
        for row, parts in islice(rows, completed_count, None):
            row_key, covers_media = self.row_keys.compute_key(row)
            answer_keys = {} if row_key == NO_ROW_KEY else self.answer_keys.compute_keys(row)
            reused_answers = {}
            if self.previous_answers and covers_media:
                reused_answers = self.previous_answers.find(row_key, answer_keys)
            task = RowTask(row, row_key, answer_keys, reused_answers, row)
            yield from [task] if task.is_fully_reused else (task._replace(part=part) for part in parts)

    def _submit_task(self, task: RowTask) -> Future[RowAnswers]:
        if task.is_fully_reused:
            future: Future[RowAnswers] = Future()
            future.set_result(RowAnswers({}))
            return future
        body = task.part.load()
        if task.reused_answers:
            pending_questions = {
                question_id: question
                for question_id, question in body["questions"].items()
                if question_id not in task.reused_answers
            }
            body = body | {"questions": pending_questions}
        return self.backend.submit(body, debias=self.backend_config.debias, readout=self.readout)

    def _log_warnings(self, results: Iterable[tuple[RowTask, RowResult]]) -> Iterator[tuple[RowTask, RowResult]]:
        warnings = BatchWarnings(self.input_options, self.combine)
        for task, result in results:
            warnings.check_result(task.part, result)
            yield task, result

    def _combine_parts(self, results: Iterable[tuple[RowTask, RowResult]]) -> Iterator[tuple[RowTask, RowResult]]:
        if not self.combine:
            yield from results
            return
        for _, group in groupby(results, key=lambda item: item[0].row):
            remaining = iter(group)
            task, result = next(remaining)
            if not task.is_fully_reused:
                parts = chain([(task.part, result)], ((part_task.part, result) for part_task, result in remaining))
                result = combine_results(self.combine, parts, with_text=self.input_options.keep_text)
            yield task, result

    def _merge_reused_answers(self, task: RowTask, result: RowResult) -> RowResult:
        """Merge the row's new and reused answers, in question order."""
        if not task.reused_answers or isinstance(result, RequestError):
            return result
        self.reused_row_keys.add(task.row_key)
        self.recomputed_counts.update(result.by_id.keys())
        questions = parse_questions(self.row_keys.load_questions(task.row))
        return RowAnswers(
            {
                question.id: result.by_id.get(question.id) or RowAnswer(question, task.reused_answers[question.id])
                for question in questions
            }
        )
