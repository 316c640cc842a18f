"""Answers a question with a linear probe from `jev-gguf learn`, in one round and without position debiasing."""

from collections.abc import Iterator

import numpy as np

from jev_gguf.engine.prompt import PromptOutput
from jev_gguf.schema.answers import Floats
from jev_gguf.schema.calibration import Calibration
from jev_gguf.schema.learned import LinearProbe
from jev_gguf.schema.request import Question


class LearnedQuestion:
    """The evaluation state of a question that has a linear probe, with the same interface as `debias.Rotations`.

    The prompt lists the options in the probe's training order, so the request's option order has no effect.
    """

    def __init__(self, question: Question, probe: LinearProbe, *, yes_first: bool) -> None:
        self.question = question
        self._probe = probe
        # The index in `question.options` of each of the probe's options.
        self._training_order = [question.names.index(name) for name in probe.question.names]
        is_reversed = question.type == "noul" and not yes_first
        self._display_order = self._training_order[::-1] if is_reversed else self._training_order
        self._logits = np.empty(len(self._training_order))
        self._probe_input: Floats | None = None

    def iter_next_round(self, calibration: Calibration) -> Iterator[tuple[int, list[int]]]:
        return iter([(0, self._display_order)] if self._probe_input is None else [])

    def record_logits(self, order: list[int], label_logits: Floats, output: PromptOutput) -> None:
        self._logits[order] = label_logits
        uses_hidden_state = self._probe.feature_type == "hidden"
        self._probe_input = (
            np.asarray(output.hidden_state, np.float64) if uses_hidden_state else self._logits[self._training_order]
        )

    def compute_logits(self) -> Floats:
        """Return the model's logits, before the linear probe."""
        return self._logits

    def compute_probabilities(self, calibration: Calibration) -> Floats:
        assert self._probe_input is not None
        result = np.empty(len(self._training_order))
        result[self._training_order] = self._probe.compute_probabilities(self._probe_input)
        return result
