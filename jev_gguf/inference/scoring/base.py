"""The scorer interface: a question becomes a `ScoringPlan`, and the engine's outputs become one logit per option."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from jev_gguf.engine.prompt import Prompt, PromptOutput
from jev_gguf.errors import ModelError
from jev_gguf.schema.answers import Floats
from jev_gguf.schema.request import Question

# The outputs of all prompts that were submitted to the engine together. Prompts hash by identity.
type OutputsByPrompt = Mapping[Prompt, PromptOutput]


class LogitFormula(Protocol):
    def evaluate(self, outputs: OutputsByPrompt) -> Floats:
        """Return one logit per option, in display order."""


@dataclass(frozen=True)
class ScoringPlan:
    """The prompts to submit for one option order of a question, and the formula for its logits."""

    prompts: list[Prompt]  # the first one supplies the hidden state for a linear probe
    formula: LogitFormula
    render_prompt: Callable[[], str]  # called only for a debug response
    continuation_texts: Sequence[list[str]] = ()  # the scored texts of each option; empty if labels are scored


class Scorer(Protocol):
    @property
    def input_tokens(self) -> int:
        """The token count of all prompts built so far, with the state counted once and regardless of cache hits."""

    def build_plan(self, question: Question, order: Sequence[int]) -> ScoringPlan:
        """Build the prompts for `question`. `order` lists the option indexes in display order."""


def compute_logits(plan: ScoringPlan, outputs: OutputsByPrompt) -> Floats:
    """Return one logit per option, in display order. Plans that share `outputs` may be evaluated in any order."""
    logits = plan.formula.evaluate(outputs)
    if not np.isfinite(logits).all():
        raise ModelError("the model returned logits that are not finite; check it with `jev-gguf verify`")
    return logits
