"""Format an evaluation as terminal text, as JSON, or as a self-contained HTML file."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import resources
from statistics import fmean
from typing import Any

import jinja2

from jev_gguf.offline.evaluation.collect import EvalResults
from jev_gguf.offline.evaluation.metrics import (
    Example,
    MetricsSummary,
    compute_metrics,
    compute_option_metrics,
    compute_reliability_bins,
    deduplicate_examples,
    find_majority_label,
    find_zero_recall_options,
    group_by_question,
)
from jev_gguf.offline.evaluation.risk import SIGNIFICANCE, compute_min_sample_count

FILE_SIGNATURE = '<meta name="generator" content="jev-gguf eval">'
_MAX_DISPLAYED_ERRORS = 25
_MAX_CONFUSION_LABELS = 12  # with more labels, the most frequent errors are listed instead of a confusion matrix
_MAX_QUESTIONS = 60
_MAX_OPTIONS = 100
_METRIC_DESCRIPTIONS = {
    "Accuracy": "The fraction of answers that match the label.",
    "Majority baseline": "The accuracy of always predicting a question's most frequent label. A useful model beats it.",
    "Log loss": "The mean negative log probability of the label. 0 is perfect; a uniform guess gets {chance_loss:.3f}.",
    "Brier score": "The squared error of the probabilities. 0 is perfect, and 2 is the worst.",
    "Calibration error": "The mean difference between the predicted probability and the observed accuracy.",
    "Order flips": "The fraction of answers that change when the options are reversed.",
}


def format_metrics(summary: MetricsSummary) -> dict[str, str]:
    return {
        "Accuracy": f"{summary.accuracy:.1%}",
        "Majority baseline": f"{summary.majority_baseline:.1%}",
        "Log loss": f"{summary.log_loss:.3f}",
        "Brier score": f"{summary.brier:.3f}",
        "Calibration error": f"{summary.calibration_error:.1%}",
    } | ({} if summary.flip_rate is None else {"Order flips": f"{summary.flip_rate:.1%}"})


class QuestionReport:
    """The per-question content shared by the terminal output and the HTML report."""

    def __init__(self, examples: Sequence[Example], error_rate: float) -> None:
        self.id = examples[0].question.id
        self.summary = compute_metrics(examples, error_rate)
        self._examples = examples
        self._error_rate = error_rate
        self._options = compute_option_metrics(examples)
        self._display_names = {
            name: _format_option(example, index)
            for example in examples
            for index, name in enumerate(example.question.names)
        }

    def format_accuracy(self) -> str:
        summary, majority_label = self.summary, self._display_names[find_majority_label(self._examples)[0]]
        return (
            f"{summary.accuracy:.1%} of {summary.answers} answers are correct; "
            f"always answering {majority_label!r} gets {summary.majority_baseline:.1%}."
        )

    def build_option_table(self) -> list[list[str]]:
        """Return a header row and one row per option, for the `_MAX_OPTIONS` options that are most often the label."""
        displayed_options = set(
            heapq.nlargest(_MAX_OPTIONS, self._options, key=lambda name: self._options[name].labelled)
        )
        rows = [
            [
                self._display_names[name],
                str(metrics.labelled),
                str(metrics.answered),
                _format_percent(metrics.precision),
                _format_percent(metrics.recall),
            ]
            for name, metrics in self._options.items()
            if name in displayed_options
        ]
        if len(rows) < len(self._options):
            rows.append([f"and {len(self._options) - len(rows)} more", "", "", "", ""])
        return [["Option", "Labeled", "Answered", "Precision", "Recall"], *rows]

    def list_warnings(self) -> list[str]:
        warnings = []
        if zero_recall_options := find_zero_recall_options(self._options):
            descriptions = [
                f"{self._display_names[name]!r} (0 of {self._options[name].labelled})"
                for name in zero_recall_options[:12]
            ]
            suffix = f", and {len(zero_recall_options) - 12} more" if len(zero_recall_options) > 12 else ""
            warnings.append(f"Zero recall: {', '.join(descriptions)}{suffix}.")
        if self.summary.accuracy <= self.summary.majority_baseline < 1:
            warnings.append("No better than the majority baseline.")
        return warnings

    def format_threshold(self) -> str:
        coverage, target = self.summary.coverage, f"{100 * self._error_rate:g}%"
        count, min_count = len(deduplicate_examples(self._examples)), compute_min_sample_count(self._error_rate)
        answers = f"{count} answers" if count == len(self._examples) else f"{count} answers on distinct states"
        if coverage.threshold is not None:
            return (
                f"Threshold {coverage.threshold:g}, for an error rate within {target}: it accepts {coverage.accepted} "
                f"of {answers} ({coverage.share:.1%}), and {coverage.error:.1%} of those are wrong."
            )
        if math.isinf(min_count):
            return "No threshold: no finite sample can establish an error rate of 0."
        if count < min_count:
            return f"No threshold from {answers}: at least {min_count} are needed to bound the error rate by {target}."
        return f"No threshold: of {answers}, too few are confident and correct to bound the error rate by {target}."


def build_question_reports(results: EvalResults, error_rate: float) -> tuple[list[QuestionReport], int]:
    """Return reports for the `_MAX_QUESTIONS` most frequent questions, and the total question count."""
    examples_by_question = sorted(group_by_question(results.examples).values(), key=len, reverse=True)
    reports = [QuestionReport(examples, error_rate) for examples in examples_by_question[:_MAX_QUESTIONS]]
    return reports, len(examples_by_question)


def as_json(results: EvalResults, error_rate: float) -> dict[str, Any]:
    def serialize_question(examples: Sequence[Example]) -> dict[str, Any]:
        options = compute_option_metrics(examples)
        return asdict(compute_metrics(examples, error_rate)) | {
            "options": {name: asdict(metrics) for name, metrics in options.items()},
            "never_caught": find_zero_recall_options(options),
        }

    return {
        "model": results.model,
        "rows": results.row_count,
        "rows_left_out": len(results.skipped),
        "labels_unmatched": len(results.unmatched_labels),
        **asdict(compute_metrics(results.examples, error_rate)),
        "questions": {
            name: serialize_question(examples) for name, examples in group_by_question(results.examples).items()
        },
    }


def _format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def format_headline(results: EvalResults) -> str:
    skipped = f", {len(results.skipped)} left out" if results.skipped else ""
    row_count = results.row_count - len(results.skipped)
    debias = f", with --debias {results.debias}" if results.debias != 1 else ""
    unmatched = f"; labels that match no row: {len(results.unmatched_labels)}" if results.unmatched_labels else ""
    return f"{results.model}: {len(results.examples)} answers on {row_count} rows{skipped}{debias}{unmatched}"


@dataclass(frozen=True)
class _ConfusionMatrix:
    names: list[str]
    counts: Counter[tuple[str, str]]  # keyed by (label, answer)

    @property
    def is_displayable(self) -> bool:
        return len(self.names) <= _MAX_CONFUSION_LABELS

    def compute_row_fraction(self, label: str, answer: str) -> float:
        return self.counts[label, answer] / max(1, sum(self.counts[label, name] for name in self.names))

    def list_top_errors(self) -> list[tuple[tuple[str, str], int]]:
        return [(pair, count) for pair, count in self.counts.most_common() if pair[0] != pair[1]][
            :_MAX_DISPLAYED_ERRORS
        ]


def _build_confusion_matrix(examples: Sequence[Example]) -> _ConfusionMatrix:
    names = dict.fromkeys(
        _format_option(example, index) for example in examples for index in range(len(example.probabilities))
    )
    counts = Counter(
        (_format_option(example, example.label_index), _format_option(example, example.predicted_index))
        for example in examples
    )
    return _ConfusionMatrix(list(names), counts)


def _format_option(example: Example, index: int) -> str:
    option = example.question.options[index]
    if example.question.type == "score" and isinstance(option.description, str):
        return f"{index}: {option.description[:40]}"
    return example.question.names[index]


def render_html(results: EvalResults, input_name: str, error_rate: float) -> str:
    examples = results.examples
    reports, num_questions = build_question_reports(results, error_rate)
    examples_by_question = group_by_question(examples)
    chance_loss = fmean(math.log(len(example.probabilities)) for example in examples)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["percent"] = _format_percent
    template = environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    return template.render(
        title=input_name,
        headline=format_headline(results),
        metrics=format_metrics(compute_metrics(examples, error_rate)),
        descriptions={name: text.format(chance_loss=chance_loss) for name, text in _METRIC_DESCRIPTIONS.items()},
        error_rate=f"{100 * error_rate:g}%",
        confidence=f"{1 - SIGNIFICANCE:.0%}",
        bins=compute_reliability_bins(examples),
        questions=[(question, _build_confusion_matrix(examples_by_question[question.id])) for question in reports],
        num_questions=num_questions,
        worst_examples=heapq.nlargest(
            _MAX_DISPLAYED_ERRORS,
            (example for example in examples if not example.correct),
            key=lambda example: example.loss,
        ),
        skipped=results.skipped,
        unmatched=results.unmatched_labels,
        format_option=_format_option,
    )
