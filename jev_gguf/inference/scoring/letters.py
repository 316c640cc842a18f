"""The `letters` readout: the prompt gives each option a label, such as A or B, whose token's logit is its score."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from jev_gguf.engine.prompt import Prompt, PromptPart
from jev_gguf.formats.base import Format
from jev_gguf.formats.compiler import Compiler, PromptBuilder
from jev_gguf.inference.scoring.base import OutputsByPrompt, ScoringPlan
from jev_gguf.schema.answers import Floats
from jev_gguf.schema.request import Question, Request


@dataclass(frozen=True)
class LabelFormula:
    format: Format
    question: Question
    order: Sequence[int]
    prompts: list[Prompt]

    def evaluate(self, outputs: OutputsByPrompt) -> Floats:
        options = tuple(self.question.options[index] for index in self.order)
        reordered = Question(self.question.id, self.question.type, None, options)
        return self.format.compute_option_logits(reordered, [outputs[prompt].logits for prompt in self.prompts])


class LabelScorer:
    def __init__(self, compiler: Compiler, request: Request, media_parts: Sequence[Sequence[PromptPart]]) -> None:
        self._format = compiler.format
        self._builder = PromptBuilder(compiler, request, media_parts)

    @property
    def input_tokens(self) -> int:
        return self._builder.input_tokens

    @property
    def state_tokens(self) -> int:
        return self._builder.state_tokens

    def build_plan(self, question: Question, order: Sequence[int]) -> ScoringPlan:
        prompts = [
            self._builder.build_prompt(question, permutation)
            for permutation in self._format.get_option_orders(question, order)
        ]
        if self._format.option_end_token_id is not None:
            prompts += _truncate_at_occurrences(prompts[0], self._format.option_end_token_id)
        formula = LabelFormula(self._format, question, order, prompts)
        return ScoringPlan(prompts, formula, partial(self._builder.render_debug_text, question, order))


def _truncate_at_occurrences(prompt: Prompt, token_id: int) -> list[Prompt]:
    """Return one copy of `prompt` per occurrence of `token_id` in its suffix, truncated after that occurrence.

    The engine returns an output only at a prompt's last token. It computes the copies' shared prefixes once.
    """
    return [replace(prompt, suffix=prompt.suffix[: index + 1]) for index in np.flatnonzero(prompt.suffix == token_id)]
