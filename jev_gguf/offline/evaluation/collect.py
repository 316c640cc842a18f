"""Run the labeled questions of each row, and collect the results for scoring and fitting."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from jev_gguf.common.progress import track_progress
from jev_gguf.errors import JevError, RequestError
from jev_gguf.offline.backends.base import Backend, BackendConfig, RowAnswers, iter_ordered_results
from jev_gguf.offline.batch.review import MeasuredOn
from jev_gguf.offline.evaluation.labeled_input import LabeledInput
from jev_gguf.offline.evaluation.labels import load_labeled_request
from jev_gguf.offline.evaluation.metrics import MIN_PROBABILITY, Example
from jev_gguf.offline.inputs.rows import Body
from jev_gguf.schema import systemone
from jev_gguf.schema.calibration import compute_question_key
from jev_gguf.schema.request import Question, as_body
from jev_gguf.settings import Debias

log = logging.getLogger(__name__)

_EXCERPT_CHARS = 400


@dataclass
class EvalResults:
    model: str
    row_count: int
    debias: Debias = 1
    model_id: str = ""
    vision_id: str | None = None  # a hash of the projector and --max-image-tokens, if any row had media
    examples: list[Example] = field(default_factory=list)
    skipped: list[tuple[str | int, str]] = field(default_factory=list)  # (row id, reason)
    unmatched_labels: list[str] = field(default_factory=list)  # labels that match no row
    measured_on: MeasuredOn | None = None  # the model and debias setting to store in a thresholds file


@dataclass(frozen=True)
class _LabeledRequest:
    row_index: int
    row_id: str | int
    body: Body
    labels: list[tuple[Question, int]]  # (question, index of the correct option)
    debias: Debias


def collect_results(
    source: LabeledInput,
    backend_config: BackendConfig,
    *,
    order_flips: bool,
    validate_debias: Callable[[Debias], None] = lambda _: None,
    fixed_option_order: bool = False,
) -> EvalResults:
    """Answer every labeled row. With `order_flips`, also measure whether reversing the options changes each answer.

    `validate_debias` is called before the first row with the effective debias setting, which may be a server's default.
    With `fixed_option_order`, every row lists a choice question's options in the order of its first occurrence.
    """
    path, row_count, skipped = source.path, source.row_count, _find_unusable_rows(source)
    report_skipped_rows(path, skipped, row_count)
    with backend_config.open() as backend:
        identity = backend.identity
        debias = backend_config.debias or identity.debias
        validate_debias(debias)
        results = EvalResults(identity.name, row_count, debias, identity.model_id, skipped=list(skipped))
        results.unmatched_labels = source.unmatched_labels
        results.measured_on = MeasuredOn(model=identity.name, fingerprint=identity.fingerprint, debias=debias)
        with track_progress(f"Answering {path}", row_count=row_count - len(skipped)) as report_progress:
            requests = _iter_requests(source, debias)
            if fixed_option_order:
                requests = _normalize_option_order(requests)
            completed_rows = _run_requests(requests, backend, backend_config, order_flips, results)
            for completed_count, _ in enumerate(completed_rows, 1):
                report_progress(completed_count)
    if len(results.skipped) > len(skipped):
        report_skipped_rows(path, results.skipped[len(skipped) :], row_count - len(skipped))
    return results


def _find_unusable_rows(source: LabeledInput) -> list[tuple[str | int, str]]:
    skipped = []
    for row in source.iter_rows():
        try:
            load_labeled_request(row)
        except RequestError as error:
            skipped.append((row.id, str(error)))
    return skipped


def report_skipped_rows(path: Path, skipped: list[tuple[str | int, str]], row_count: int) -> None:
    """Log `skipped` by reason, so that a misspelled label stands out among unlabeled rows. Raise if no row remains."""
    row_ids_by_reason: dict[str, list[str | int]] = {}
    for row_id, reason in skipped:
        row_ids_by_reason.setdefault(reason, []).append(row_id)
    if len(skipped) == row_count:
        reasons = [f"row {ids[0]}: {reason}" for reason, ids in row_ids_by_reason.items()]
        raise JevError(f"no row of {path} can be scored; " + "\n".join(reasons[:3]))
    for reason, (first_id, *other_ids) in list(row_ids_by_reason.items())[:5]:
        log.warning("Skipping row %s%s: %s", first_id, f" and {len(other_ids)} more" if other_ids else "", reason)
    if remaining_count := sum(map(len, list(row_ids_by_reason.values())[5:])):
        log.warning("Skipping %d more rows", remaining_count)


def compute_group_key(row_id: str | int, body: Body) -> str:
    """Return `Example.group`: a hash of the row's state and media, or of `row_id` if it has neither."""
    content = {key: value for key, value in body.items() if key != "questions"}
    text = json.dumps(content or row_id, default=lambda data: hashlib.sha256(data).hexdigest())
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def format_state_excerpt(body: Body) -> str:
    state = body.get("state", "")
    text = state if isinstance(state, str) else json.dumps(state, ensure_ascii=False)
    return text[:_EXCERPT_CHARS] + "…" if len(text) > _EXCERPT_CHARS else text


def _run_requests(
    requests: Iterable[_LabeledRequest],
    backend: Backend,
    backend_config: BackendConfig,
    order_flips: bool,
    eval_results: EvalResults,
) -> Iterator[None]:
    """Append each row's examples or error to `eval_results`, and yield once per completed row."""

    def submit_request(request: _LabeledRequest) -> Future[RowAnswers]:
        return backend.submit(request.body, debias=request.debias, logits=True)

    if order_flips:
        requests = (variant for request in requests for variant in _iter_with_reversed_options(request))
    with closing(iter_ordered_results(backend, requests, submit_request, backend_config.max_in_flight)) as results:
        for _, group in groupby(results, lambda result: result[0].row_index):
            row_requests, outcomes = zip(*group, strict=True)
            if error := next((outcome for outcome in outcomes if isinstance(outcome, RequestError)), None):
                eval_results.skipped.append((row_requests[0].row_id, str(error)))
            else:
                eval_results.examples += _iter_examples(row_requests[0], order_flips, *outcomes)
                if systemone.parse_request(row_requests[0].body).request.media:
                    eval_results.vision_id = backend.identity.vision_id
            yield


def _iter_requests(source: LabeledInput, debias: Debias) -> Iterator[_LabeledRequest]:
    for row_index, row in enumerate(source.iter_rows()):
        try:
            body, labels = load_labeled_request(row)
        except RequestError:  # already reported from `_find_unusable_rows`
            continue
        yield _LabeledRequest(row_index, row.id, body, labels, debias)


def _normalize_option_order(requests: Iterable[_LabeledRequest]) -> Iterator[_LabeledRequest]:
    first_occurrences: dict[str, Question] = {}
    for request in requests:
        questions, labels = dict(request.body["questions"]), []
        for question, label_index in request.labels:
            if question.type == "choice":
                label = question.names[label_index]
                first_occurrence = first_occurrences.setdefault(compute_question_key(question), question)
                question = replace(first_occurrence, id=question.id)
                questions[question.id], label_index = as_body(question), question.names.index(label)
            labels.append((question, label_index))
        yield replace(request, body=request.body | {"questions": questions}, labels=labels)


def _iter_with_reversed_options(request: _LabeledRequest) -> Iterator[_LabeledRequest]:
    """Yield the row's request, then requests for the same questions with their options reversed.

    Separate requests reuse the state's prefix cache entry, and each stays within the per-request limits.
    """
    yield request
    questions = [question for question, _ in request.labels]
    choices = {
        question.id: as_body(replace(question, options=question.options[::-1]))
        for question in questions
        if question.type == "choice"
    }
    if choices:
        yield replace(request, body=request.body | {"questions": choices})
    # The API cannot reorder a noul (yes/no) question, but debias="full" runs both orders: see `_is_noul_flipped`.
    nouls = {question.id: request.body["questions"][question.id] for question in questions if question.type == "noul"}
    if nouls and request.debias == 1:
        yield replace(request, body=request.body | {"questions": nouls}, debias="full")


def _iter_examples(
    request: _LabeledRequest, order_flips: bool, answers: RowAnswers, *reversed_answers: RowAnswers
) -> Iterator[Example]:
    group, excerpt = compute_group_key(request.row_id, request.body), format_state_excerpt(request.body)
    reversed_by_id = {
        question_id: answer.api_answer
        for reversed_answer in reversed_answers
        for question_id, answer in reversed_answer.by_id.items()
    }
    for question, label_index in request.labels:
        answer, reversed_answer = answers.by_id[question.id], reversed_by_id.get(question.id)
        assert answer.logits is not None
        if not order_flips or question.type == "score":
            flipped = None
        elif answer.is_learned or reversed_answer is None:
            # A learned readout uses its stored option order, and a noul with `debias` != 1 already covers both orders.
            flipped = False
        elif question.type == "choice":
            flipped = reversed_answer["choice"] != answer.api_answer["choice"]
        else:
            flipped = _is_noul_flipped(answer.api_answer["noul"], reversed_answer["noul"])
        yield Example(
            request.row_id,
            group,
            excerpt,
            question,
            label_index,
            answer.probabilities,
            answer.logits,
            flipped,
            answer.hidden_state,
            answer.is_learned,
        )


def _is_noul_flipped(single_order_probability: float, debiased_probability: float) -> bool:
    """Return whether reversing yes and no changes the answer, given P(yes) with debias=1 and with debias="full".

    The debiased log-odds are the mean of both orders' log-odds, with or without a calibration, so the reversed order's
    log-odds can be solved for.
    """
    probabilities = np.clip([single_order_probability, debiased_probability], MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    single_order_log_odds, mean_log_odds = np.log(probabilities / (1 - probabilities))
    return bool((single_order_log_odds >= 0) != (2 * mean_log_odds - single_order_log_odds >= 0))
