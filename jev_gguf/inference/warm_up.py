"""Runs one question at load time, to page in weights, cache the template prefix and detect a wrong prompt format."""

import dataclasses
import logging

import numpy as np

from jev_gguf.engine.prompt import Prompt, PromptOutput
from jev_gguf.errors import ModelError, RequestError
from jev_gguf.formats.compiler import Compiler, PromptBuilder
from jev_gguf.schema.request import Option, Question, Request

log = logging.getLogger(__name__)

MIN_LABEL_MASS = 0.25
_QUESTION = Question("probe", "choice", "Which colour?", (Option("white"), Option("red")))


def build_warm_up_prompt(model_name: str, compiler: Compiler) -> Prompt:
    try:
        prompt = PromptBuilder(compiler, Request("Snow", (_QUESTION,)), ()).build_prompt(_QUESTION, (0, 1))
    except RequestError as error:
        raise ModelError(f"{model_name} cannot process even a short question: {error.reason}") from None
    # The first breakpoint is the end of the template prefix, the only part that real requests share with this prompt.
    return dataclasses.replace(prompt, cache_breakpoints=prompt.cache_breakpoints[:1], is_warm_up=True)


def check_label_mass(model_name: str, output: PromptOutput) -> None:
    """Warn if the total probability of the option label tokens is below `MIN_LABEL_MASS`, or is NaN."""
    label_mass = np.exp(output.logits - output.logsumexp).sum()
    if not label_mass >= MIN_LABEL_MASS:
        log.warning(
            "On an easy question the label tokens have only %.1f%% of the probability mass of %s, so its answers "
            "may be noise. Check that it is an instruct model, and try another --format.",
            100 * label_mass,
            model_name,
        )
