"""Position debiasing: evaluates a question with its options rotated, and combines the results."""

from collections.abc import Iterator

import numpy as np

from jev_gguf.engine.prompt import PromptOutput
from jev_gguf.schema import limits
from jev_gguf.schema.answers import Floats, log_softmax
from jev_gguf.schema.calibration import Calibration
from jev_gguf.schema.request import Question
from jev_gguf.settings import Debias

FIRST_ROUND_ROTATIONS = 4  # rotations evaluated before early stopping is considered


def count_min_rotations(question: Question, debias: Debias, margin: float | None) -> int:
    """Return the number of rotations that are always evaluated, before `margin` can stop the evaluation early."""
    if isinstance(debias, int):
        return min(debias, len(question.options))
    if question.type == "score":
        return 1
    return min(len(question.options), FIRST_ROUND_ROTATIONS if margin else limits.MAX_OPTIONS)


class Rotations:
    """The rotations of one question's options: those that remain to be evaluated, and the combined result so far.

    An integer `debias` evaluates that many rotations. "full" evaluates all of them, or with `margin`, doubles their
    number each round until the two highest probabilities differ by at least `margin`.
    """

    def __init__(self, question: Question, debias: Debias, margin: float | None, *, yes_first: bool) -> None:
        self.question = question
        self._is_full = debias == "full"
        self._margin = margin if self._is_full else None
        option_count = len(question.options)
        self._base_order = list(range(option_count))
        if question.type == "noul" and not yes_first:
            self._base_order.reverse()
        if isinstance(debias, int):
            self._shifts = list(range(min(debias, option_count)))
        elif question.type == "score":
            self._shifts = [0]  # a score question's options are ordinal levels, so they are not rotated
        else:
            if question.type == "choice":
                self._base_order.sort(
                    key=lambda index: (question.options[index].key, repr(question.options[index].description))
                )
            # Bit-reversed order makes the first few rotations spread evenly around the cycle.
            self._shifts = sorted(range(option_count), key=lambda shift: f"{shift:08b}"[::-1])
        self._rotation_logits: list[Floats] = []  # label logits, mapped back to the order of `question.options`

    def iter_next_round(self, calibration: Calibration) -> Iterator[tuple[int, list[int]]]:
        """Yield each rotation of the next round, as its shift and the option index at each display position."""
        completed_count = len(self._rotation_logits)
        end_index = len(self._shifts)
        if self._margin is not None and 0 < completed_count < end_index:
            second_highest, highest = np.sort(self.compute_probabilities(calibration))[-2:]
            end_index = completed_count if highest - second_highest >= self._margin else 2 * completed_count
        elif self._margin is not None and not completed_count:
            end_index = FIRST_ROUND_ROTATIONS
        return (
            (shift, self._base_order[shift:] + self._base_order[:shift])
            for shift in self._shifts[completed_count:end_index]
        )

    def record_logits(self, order: list[int], label_logits: Floats, output: PromptOutput | None = None) -> None:
        logits = np.empty(len(order))
        logits[order] = label_logits
        self._rotation_logits.append(logits)

    def compute_logits(self) -> Floats:
        """Return the logits whose softmax is the uncalibrated answer."""
        if len(self._rotation_logits) == 1:
            return self._rotation_logits[0]
        log_probs = np.array([log_softmax(logits) for logits in self._rotation_logits])
        if self._is_full:
            return np.asarray(log_probs.mean(axis=0))
        return np.asarray(np.logaddexp.reduce(log_probs, axis=0) - np.log(len(log_probs)))

    def compute_probabilities(self, calibration: Calibration) -> Floats:
        if self._is_full or len(self._rotation_logits) == 1:
            return calibration.compute_probabilities(self.question, self.compute_logits())
        # Like OneJev's reference implementation, calibrate each rotation and then average the probabilities.
        result: Floats = np.mean(
            [calibration.compute_probabilities(self.question, logits) for logits in self._rotation_logits], axis=0
        )
        return result
