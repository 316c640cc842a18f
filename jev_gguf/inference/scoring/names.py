"""The `names` readout, for models that know the answer but cannot associate it with a label such as A or B.

An option's logit is the pointwise mutual information (PMI, see pmi.py) of its name as the prompt's continuation. The
prompt does not list the options, so their order has no effect. The constants were tuned on development data with two
small models; see docs/measurements.md.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from jev_gguf.engine.continuations import Continuations
from jev_gguf.engine.prompt import Prompt, PromptPart
from jev_gguf.formats.base import as_stripped_text, render_state
from jev_gguf.formats.compiler import Compiler, PromptBuilder
from jev_gguf.formats.names import get_continuation_texts, render_question
from jev_gguf.inference.scoring.base import LogitFormula, OutputsByPrompt, ScoringPlan
from jev_gguf.inference.scoring.pmi import NullContext, PmiPlan, PmiScorer, compute_pmi, sum_log_probs
from jev_gguf.inference.scoring.relevance import RelevancePlan, build_relevance_plan, compute_relevance_log_odds
from jev_gguf.schema import markers
from jev_gguf.schema.answers import Floats
from jev_gguf.schema.request import Question, Request, make_noul_question

NOUL_TEMPERATURE = 1.5  # a noul is a yes/no question
CATCH_ALL_LOGIT = 0.7  # an option such as "other" wins unless the state makes another option clearly more likely
# A noul that is irrelevant to the state is more likely false. A relevant one may be false too, so cap its bonus.
MAX_RELEVANCE_LOG_ODDS = 1.0
MAX_RELEVANCE_TOKENS = 30  # a question's first words show its subject, and each token costs a vocabulary-sized output


def can_score(request: Request, question: Question) -> bool:
    """Return False if an option contains an image, because only text can be scored as a continuation."""
    if not request.media or question.type == "noul":
        return True
    return not any(
        markers.MEDIA.search(option.key + as_stripped_text(option.description)) for option in question.options
    )


def compute_temperature(question: Question, mean_token_count: float) -> float:
    """Return the divisor of PMI that keeps the probabilities approximately calibrated.

    Each token adds noise to the PMI, and the largest noise among K wrong options grows as sqrt(log K).
    """
    if question.type == "noul":
        return NOUL_TEMPERATURE
    return max(1.0, math.sqrt(mean_token_count * math.log(len(question.options)) / 2))


@dataclass(frozen=True)
class LikelihoodFormula:
    """The scaled log-probability of each option's continuation, with no baseline."""

    continuations: Continuations  # in display order

    def evaluate(self, outputs: OutputsByPrompt) -> Floats:
        return sum_log_probs(self.continuations, outputs) / NOUL_TEMPERATURE


@dataclass(frozen=True)
class PmiFormula:
    """The scaled sum of PMI over each option's continuations. A catch-all option has none, and gets a fixed logit."""

    pmi_plan: PmiPlan
    continuation_counts: NDArray[np.int64]  # per option
    temperature: float
    order: list[int]  # option indexes in display order

    def evaluate(self, outputs: OutputsByPrompt) -> Floats:
        counts = self.continuation_counts
        option_indexes = np.repeat(np.arange(len(counts)), counts)
        pmi = np.bincount(option_indexes, weights=compute_pmi(self.pmi_plan, outputs), minlength=len(counts))
        logits: Floats = np.where(counts > 0, pmi / self.temperature, CATCH_ALL_LOGIT)
        return logits[self.order]


@dataclass(frozen=True)
class RelevanceBonusFormula:
    """A noul's `base` logits, with the question's relevance to the state added to the logit of yes."""

    base: LogitFormula
    relevance_plan: RelevancePlan
    is_yes: NDArray[np.bool_]  # in display order

    def evaluate(self, outputs: OutputsByPrompt) -> Floats:
        log_odds = min(compute_relevance_log_odds(self.relevance_plan, outputs), MAX_RELEVANCE_LOG_ODDS)
        return self.base.evaluate(outputs) + np.where(self.is_yes, log_odds / NOUL_TEMPERATURE, 0.0)


class LikelihoodScorer:
    def __init__(
        self, compiler: Compiler, request: Request, media_parts: Sequence[Sequence[PromptPart]], pmi_scorer: PmiScorer
    ) -> None:
        self._compiler = compiler
        self._pmi_scorer = pmi_scorer
        self._builder = PromptBuilder(compiler, request, media_parts)
        self._has_media = bool(request.media)
        self._has_state = bool(render_state(request).strip())

    @property
    def input_tokens(self) -> int:
        return self._builder.input_tokens

    def build_plan(self, question: Question, order: Sequence[int]) -> ScoringPlan:
        if question.type == "noul" and self._has_media:
            return self._build_yes_no_plan(question, list(order))
        plan = self._build_pmi_plan(question, list(order))
        return self._add_relevance(plan, question, order) if question.type == "noul" and self._has_state else plan

    def _build_yes_no_plan(self, question: Question, order: list[int]) -> ScoringPlan:
        """Score Yes and No with no PMI baseline, because an empty state estimates a model's bias on images poorly."""
        builder, param = self._builder, f"questions.{question.id}"
        texts = [get_continuation_texts(question)[index] for index in order]
        prompt = builder.build_prompt(question, order)
        token_ids = builder.tokenize_continuations([option_texts[0] for option_texts in texts], param)
        builder.check_continuation_fits(prompt, max(map(len, token_ids)), param)
        continuations = Continuations(prompt, token_ids, self._pmi_scorer.limits)
        builder.add_input_tokens(continuations.num_tokens)
        render_prompt = partial(builder.render_debug_text, question, order)
        return ScoringPlan(continuations.prompts, LikelihoodFormula(continuations), render_prompt, texts)

    def _build_pmi_plan(self, question: Question, order: list[int]) -> ScoringPlan:
        builder, param = self._builder, f"questions.{question.id}.criteria"
        texts = get_continuation_texts(question)
        prompt = builder.build_prompt(question, order)
        token_ids = builder.tokenize_continuations([text for option_texts in texts for text in option_texts], param)
        builder.check_continuation_fits(prompt, max(map(len, token_ids)), param)
        counts = np.array([len(option_texts) for option_texts in texts])
        # Unnormalized logits add a constant per continuation, which cancels only if all options have equal `counts`.
        normalized = bool(counts.min() < counts.max())
        null_context = self._make_null_context(question)
        pmi_plan = self._pmi_scorer.build_plan(prompt, null_context, token_ids, normalized=normalized)
        builder.add_input_tokens(pmi_plan.continuations.num_tokens)
        temperature = compute_temperature(question, sum(map(len, token_ids)) / np.count_nonzero(counts))
        return ScoringPlan(
            pmi_plan.prompts,
            PmiFormula(pmi_plan, counts, temperature, order),
            partial(builder.render_debug_text, question, order),
            [texts[index] for index in order],
        )

    def _add_relevance(self, plan: ScoringPlan, question: Question, order: Sequence[int]) -> ScoringPlan:
        """Add the relevance bonus to a noul's `plan`, because a small model's Yes and No barely depend on relevance."""
        param = f"questions.{question.id}"
        subject = as_stripped_text(question.instructions) or as_stripped_text(question.options[0].description)
        if not subject:
            return plan
        (token_ids,) = self._builder.tokenize_continuations([subject], param)
        relevance_plan = build_relevance_plan(
            self._pmi_scorer, self._compiler, self._builder, token_ids[:MAX_RELEVANCE_TOKENS], param
        )
        formula = RelevanceBonusFormula(plan.formula, relevance_plan, np.array(order) == 0)
        return replace(plan, prompts=plan.prompts + relevance_plan.pmi_plan.prompts, formula=formula)

    def _make_null_context(self, question: Question) -> NullContext:
        """Return the PMI baseline's context: the question alone, or "..." if the request has no state and no media."""
        # Without a state or media, the question's text is the input to classify, so the baseline must omit it.
        has_evidence = self._has_state or self._has_media
        text = markers.MEDIA.sub("", render_question(question)) if has_evidence else "..."
        return NullContext(
            f"answer to\0{text}", partial(self._build_null_prompt, make_noul_question(question.id, text))
        )

    def _build_null_prompt(self, question: Question) -> Prompt:
        return PromptBuilder(self._compiler, Request("", (question,)), ()).build_prompt(question, (0, 1))
