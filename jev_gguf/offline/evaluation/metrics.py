"""Evaluation metrics. Calibration error and coverage use the maximum option probability, not the API's `confidence`."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jev_gguf.offline.evaluation.risk import find_lowest_threshold
from jev_gguf.schema.answers import DECIMALS, Floats
from jev_gguf.schema.request import Question

MIN_PROBABILITY = 10.0**-DECIMALS  # probabilities are rounded to DECIMALS, so 0 means less than this value
BIN_COUNT = 10


@dataclass(frozen=True)
class Example:
    """One labeled question of one row, with the model's answer."""

    row_id: str | int
    group: str  # cross-validation group: equal for rows with the same state and media
    state_excerpt: str  # for display
    question: Question
    label_index: int
    probabilities: Floats
    logits: Floats  # before any calibration
    flipped: bool | None = None  # whether reversing the options changed the answer; None if not measured
    hidden_state: Floats | None = None  # the input of the model's last layer, if the backend returned it
    learned: bool = False  # answered by a learned readout

    @property
    def predicted_index(self) -> int:
        return int(self.probabilities.argmax())

    @property
    def max_probability(self) -> float:
        return float(self.probabilities.max())

    @property
    def label(self) -> str:
        return self.question.names[self.label_index]

    @property
    def correct(self) -> bool:
        return self.predicted_index == self.label_index

    @property
    def loss(self) -> float:
        return -math.log(max(float(self.probabilities[self.label_index]), MIN_PROBABILITY))


@dataclass(frozen=True)
class ReliabilityBin:
    low: float
    high: float
    count: int
    probability: float  # the mean `max_probability` of the examples in the bin
    accuracy: float


@dataclass(frozen=True)
class Coverage:
    """The answers that a threshold on the maximum probability accepts. The field names are keys of `eval --json`."""

    share: float  # the fraction of answers that reach `threshold`
    threshold: float | None  # None if no threshold bounds the error rate
    error: float | None  # the observed error rate of the accepted answers
    error_bound: float | None  # the upper confidence bound on the error rate; the largest of any question
    accepted: int = 0  # the number of answers that reach `threshold`


@dataclass(frozen=True)
class OptionMetrics:
    """Counts, precision and recall of one option. The field names are keys of `eval --json`."""

    labelled: int  # examples with this label (the support)
    answered: int  # examples with this prediction
    caught: int  # true positives
    precision: float | None
    recall: float | None


@dataclass(frozen=True)
class MetricsSummary:
    """Aggregate metrics of a set of examples. The field names are keys of `eval --json`."""

    answers: int  # the number of examples
    accuracy: float
    log_loss: float
    brier: float
    calibration_error: float  # expected calibration error (ECE) over BIN_COUNT bins
    flip_rate: float | None  # the fraction of answers that change when the options are reversed
    coverage: Coverage
    majority_baseline: float


def compute_metrics(examples: Sequence[Example], error_rate: float = 0.05) -> MetricsSummary:
    order_flips = [example.flipped for example in examples if example.flipped is not None]
    # The squared distance from a one-hot vector, expanded.
    brier_scores = [
        example.probabilities @ example.probabilities - 2 * example.probabilities[example.label_index] + 1
        for example in examples
    ]
    total_calibration_error = sum(
        reliability_bin.count * abs(reliability_bin.accuracy - reliability_bin.probability)
        for reliability_bin in compute_reliability_bins(examples)
    )
    majority_count = sum(
        find_majority_label(question_examples)[1] for question_examples in group_by_question(examples).values()
    )
    return MetricsSummary(
        answers=len(examples),
        accuracy=sum(example.correct for example in examples) / len(examples),
        log_loss=sum(example.loss for example in examples) / len(examples),
        brier=float(np.mean(brier_scores)),
        calibration_error=total_calibration_error / len(examples),
        flip_rate=sum(order_flips) / len(order_flips) if order_flips else None,
        coverage=compute_coverage(examples, error_rate),
        majority_baseline=majority_count / len(examples),
    )


def compute_reliability_bins(examples: Sequence[Example]) -> list[ReliabilityBin]:
    """Return the non-empty equal-width probability bins of a reliability diagram."""
    bins: dict[int, list[Example]] = {}
    for example in examples:
        bins.setdefault(min(int(example.max_probability * BIN_COUNT), BIN_COUNT - 1), []).append(example)
    return [
        ReliabilityBin(
            index / BIN_COUNT,
            (index + 1) / BIN_COUNT,
            len(members),
            sum(member.max_probability for member in members) / len(members),
            sum(member.correct for member in members) / len(members),
        )
        for index, members in sorted(bins.items())
    ]


def compute_coverage(examples: Sequence[Example], error_rate: float) -> Coverage:
    """Find the lowest threshold that bounds the error rate on new rows by `error_rate`.

    For several questions, use the maximum of their thresholds: pooling would let an easy question mask a hard one.
    """
    answers_by_question = [
        [
            (round(example.max_probability, DECIMALS), example.correct)
            for example in deduplicate_examples(question_examples)
        ]
        for question_examples in group_by_question(examples).values()
    ]
    results = [*filter(None, (find_lowest_threshold(answers, error_rate) for answers in answers_by_question))]
    if not results or len(results) < len(answers_by_question):
        return Coverage(0.0, None, None, None)
    threshold = max(result.threshold for result in results)
    all_answers = [answer for answers in answers_by_question for answer in answers]
    accepted_outcomes = [correct for max_probability, correct in all_answers if max_probability >= threshold]
    return Coverage(
        share=len(accepted_outcomes) / len(all_answers),
        threshold=threshold,
        error=accepted_outcomes.count(False) / len(accepted_outcomes),
        error_bound=max(result.error_bound for result in results),
        accepted=len(accepted_outcomes),
    )


def deduplicate_examples(examples: Sequence[Example]) -> list[Example]:
    """Keep one of a question's `examples` per `Example.group`, because duplicate rows are not independent samples."""
    return list({example.group: example for example in examples}.values())


def find_majority_label(examples: Sequence[Example]) -> tuple[str, int]:
    """Return the most frequent label of one question, and its count."""
    return Counter(example.label for example in examples).most_common(1)[0]


def compute_option_metrics(examples: Sequence[Example]) -> dict[str, OptionMetrics]:
    """Compute precision and recall per option. All `examples` must belong to one question."""
    label_counts = Counter(example.label for example in examples)
    answer_counts = Counter(example.question.names[example.predicted_index] for example in examples)
    true_positives = Counter(example.label for example in examples if example.correct)
    return {
        name: OptionMetrics(
            label_counts[name],
            answer_counts[name],
            true_positives[name],
            precision=true_positives[name] / answer_counts[name] if answer_counts[name] else None,
            recall=true_positives[name] / label_counts[name] if label_counts[name] else None,
        )
        for name in dict.fromkeys(name for example in examples for name in example.question.names)
    }


def find_zero_recall_options(options: dict[str, OptionMetrics]) -> list[str]:
    return [name for name, metrics in options.items() if metrics.recall == 0]


def group_by_question(examples: Sequence[Example]) -> dict[str, list[Example]]:
    groups: dict[str, list[Example]] = {}
    for example in examples:
        groups.setdefault(example.question.id, []).append(example)
    return groups
