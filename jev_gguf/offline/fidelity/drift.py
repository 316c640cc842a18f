"""Drift: for one question, the largest difference between two models' probabilities of an option."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from jev_gguf.offline.fidelity.record import RecordedCase, detect_modality


@dataclass(frozen=True)
class AnswerPair:
    """The reference's and the tested model's probabilities for one question."""

    name: str  # "case name/question id"
    modality: str
    expected: Sequence[float]
    actual: Sequence[float]

    @property
    def drift(self) -> float:
        return float(np.abs(np.subtract(self.expected, self.actual)).max())

    @property
    def top_option_changed(self) -> bool:
        return bool(np.argmax(self.expected) != np.argmax(self.actual))


@dataclass(frozen=True)
class DriftSummary:
    question_count: int
    max_drift: float
    mean_drift: float
    changed_count: int  # questions whose most probable option differs from the reference's
    max_drift_question: str


def iter_answer_pairs(expected: Sequence[RecordedCase], actual: Sequence[RecordedCase]) -> Iterator[AnswerPair]:
    for reference_case, case in zip(expected, actual, strict=True):
        for question_id, probabilities in reference_case.probabilities.items():
            name = f"{case.name}/{question_id}"
            yield AnswerPair(name, detect_modality(case.request), probabilities, case.probabilities[question_id])


def summarize_drift(pairs: Sequence[AnswerPair]) -> dict[str, DriftSummary]:
    """Return a summary for each modality that occurs, followed by one for "all"."""
    groups = {
        modality: [pair for pair in pairs if pair.modality == modality] for modality in ("text", "image", "video")
    }
    summaries = {}
    for modality, group in (groups | {"all": list(pairs)}).items():
        if group:
            max_drift_pair = max(group, key=lambda pair: pair.drift)
            summaries[modality] = DriftSummary(
                question_count=len(group),
                max_drift=max_drift_pair.drift,
                mean_drift=fmean(pair.drift for pair in group),
                changed_count=sum(pair.top_option_changed for pair in group),
                max_drift_question=max_drift_pair.name,
            )
    return summaries


def has_collapsed(pairs: Sequence[AnswerPair]) -> bool:
    """Return whether `actual` is nearly uniform: its summed margin over uniform is under 25% of that of `expected`."""

    def compute_margin(probabilities: Sequence[float]) -> float:
        return max(probabilities) - 1 / len(probabilities)

    return sum(compute_margin(pair.actual) for pair in pairs) < sum(compute_margin(pair.expected) for pair in pairs) / 4
