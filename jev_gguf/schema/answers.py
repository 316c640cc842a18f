"""Answers and decisions, and the values that every API protocol derives from a question's probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jev_gguf.schema.request import Question

type Floats = NDArray[np.float64]
DECIMALS = 6


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max()
    result: Floats = shifted - np.log(np.exp(shifted).sum())
    return result


@dataclass(frozen=True)
class Answer:
    question: Question
    exact_probabilities: Floats  # unrounded probabilities, in the order of the question's options
    logits: Floats | None = None  # in the same order, before calibration
    hidden_state: Floats | None = None  # the last transformer layer's input, if the model was loaded to return it

    @property
    def best_index(self) -> int:
        return int(self.exact_probabilities.argmax())

    @property
    def probabilities(self) -> list[float]:
        """The probabilities, rounded to `DECIMALS` digits as in OneJev's reference implementation.

        If their sum would then differ from 1 by over 1e-6, the largest remainder method is used instead.
        """
        rounded = [round(probability, DECIMALS) for probability in self.exact_probabilities.tolist()]
        if abs(sum(rounded) - 1) <= 10**-DECIMALS:
            return rounded
        scaled = self.exact_probabilities * 10**DECIMALS
        units = np.floor(scaled)
        units[np.argsort(units - scaled, kind="stable")[: round(10**DECIMALS - units.sum())]] += 1
        result: list[float] = (units / 10**DECIMALS).tolist()
        return result

    @property
    def yes_probability(self) -> float:
        return round(float(self.exact_probabilities[0]), DECIMALS)

    @property
    def score(self) -> float:
        return round(float(self.exact_probabilities @ np.arange(len(self.exact_probabilities))), DECIMALS)

    @property
    def confidence(self) -> float:
        """From 0 (uniform) to 1 (certain), by the Jev API's formulas, so thresholds carry over from other servers."""
        option_count = len(self.exact_probabilities)
        if option_count == 1:
            return 1.0
        if self.question.type == "score":
            levels = np.arange(option_count)
            expected_distance = self.exact_probabilities @ np.abs(levels - self.best_index)
            uniform_distance = np.abs(levels - (option_count - 1) / 2).mean()
            value = 1 - expected_distance / uniform_distance
        else:
            value = (option_count * self.exact_probabilities.max() - 1) / (option_count - 1)
        return round(min(1.0, max(0.0, float(value))), DECIMALS)


@dataclass(frozen=True)
class Decision:
    model: str
    answers: tuple[Answer, ...]
    input_tokens: int  # the tokens of the state, counted once, and of each question, regardless of cache hits
    tokens_computed: int
    timings_ms: dict[str, float]
    debug: dict[str, Any] | None = None
    media_details: Sequence[dict[str, Any]] = ()  # the pages or timestamps read from each multi-page or video file
    warnings: Sequence[str] = ()
    learned_ids: Sequence[str] = ()  # the ids of the questions that a linear probe answered

    @property
    def tokens_reused(self) -> int:
        return max(0, self.input_tokens - self.tokens_computed)

    @property
    def extension_fields(self) -> dict[str, Any]:
        """The `x_*` extension fields that are added to every protocol's response."""
        fields = {
            "x_learned": self.learned_ids,
            "x_media": self.media_details,
            "x_warnings": self.warnings,
            "x_jev": self.debug,
        }
        return {name: value for name, value in fields.items() if value}
