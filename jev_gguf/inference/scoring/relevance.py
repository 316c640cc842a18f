"""The relevance of a query to a text: the query's pointwise mutual information (PMI) per token as its continuation."""

from functools import partial
from typing import NamedTuple

from jev_gguf.engine.continuations import Continuation
from jev_gguf.engine.prompt import Prompt
from jev_gguf.formats.compiler import Compiler, PromptBuilder
from jev_gguf.inference.scoring.base import OutputsByPrompt
from jev_gguf.inference.scoring.pmi import NullContext, PmiPlan, PmiScorer, compute_pmi
from jev_gguf.schema.request import Request, make_noul_question

# PMI is about 1 nat per token after a text on the query's subject, and 0 to 0.4 after an unrelated text.
# These constants map it linearly to log-odds.
EVEN_ODDS_PMI = 0.5
LOG_ODDS_PER_NAT = 4.0


class RelevancePlan(NamedTuple):
    pmi_plan: PmiPlan
    query_length: int  # in tokens


def build_relevance_plan(
    pmi_scorer: PmiScorer,
    compiler: Compiler,
    builder: PromptBuilder,
    query: Continuation,
    param: str,
    null_state: str = "",
) -> RelevancePlan:
    """Plan the PMI of `query` after the state of `builder`, against a baseline whose state is `null_state`.

    The query's tokens are added to `builder.input_tokens`. `param` is the request field to name in an error.
    """
    prompt = builder.build_state_prompt(param)
    builder.check_continuation_fits(prompt, len(query), param)
    null_context = NullContext(f"after\0{null_state}", partial(_build_null_prompt, compiler, null_state, param))
    pmi_plan = pmi_scorer.build_plan(prompt, null_context, [query], normalized=True)
    builder.add_input_tokens(pmi_plan.continuations.num_tokens)
    return RelevancePlan(pmi_plan, len(query))


def compute_relevance_log_odds(plan: RelevancePlan, outputs: OutputsByPrompt) -> float:
    return LOG_ODDS_PER_NAT * (float(compute_pmi(plan.pmi_plan, outputs)[0]) / plan.query_length - EVEN_ODDS_PMI)


def _build_null_prompt(compiler: Compiler, null_state: str, param: str) -> Prompt:
    return PromptBuilder(compiler, Request(null_state, (make_noul_question("", None),)), ()).build_state_prompt(param)
