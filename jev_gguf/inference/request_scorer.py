"""Dispatches each question of a request to a scorer."""

from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import partial

from jev_gguf.engine.prompt import MediaChunk, PromptPart
from jev_gguf.formats.reranker import to_reranker_request
from jev_gguf.inference.runtime import Runtime
from jev_gguf.inference.scoring import names, ranking
from jev_gguf.inference.scoring.base import Scorer, ScoringPlan
from jev_gguf.inference.scoring.letters import LabelScorer
from jev_gguf.inference.scoring.pmi import PmiScorer
from jev_gguf.inference.scoring.registry import ReadoutConfig
from jev_gguf.schema.request import Question, Request
from jev_gguf.settings import LETTERS, NAMES


class RequestScorer:
    """Scores each question with the configured readout: `letters` (label logits) or `names` (option likelihoods).

    With `names`, two cases still need the `letters` prompt. One is an option or a rerank query that contains an image,
    which has no likelihood. The other is the hidden state for a linear probe, which separates the options far better
    after a prompt that lists them.
    """

    def __init__(
        self,
        runtime: Runtime,
        readout_config: ReadoutConfig,
        request: Request,
        media_parts: Sequence[Sequence[PromptPart]],
        likelihood_question_ids: Set[str],
        check_cancelled: Callable[[], None],
    ) -> None:
        """`likelihood_question_ids` are scored with `names`. `check_cancelled` raises if the request is cancelled."""
        scope = request.cache_scope
        compiler = readout_config.compiler.bind_request(scope, check_cancelled)
        if scope:
            media_parts = [[_bind_cache_scope(part, scope) for part in parts] for parts in media_parts]
        self._likelihood_question_ids = likelihood_question_ids
        self._returns_hidden_states = runtime.returns_hidden_states
        self._likelihood_scorer: Scorer | None = None
        self._label_scorer: LabelScorer | None = None
        if readout_config.readout != NAMES:
            label_request = to_reranker_request(request) if compiler.format.is_reranker else request
            self._label_scorer = LabelScorer(compiler, label_request, media_parts)
            return

        if likelihood_question_ids:
            scorer_class = ranking.RankingScorer if request.ranking else names.LikelihoodScorer
            pmi_scorer = PmiScorer(runtime.baseline_cache, runtime.engine.limits)
            self._likelihood_scorer = scorer_class(compiler, request, media_parts, pmi_scorer)
        label_questions = tuple(
            question
            for question in request.questions
            if self._returns_hidden_states or question.id not in likelihood_question_ids
        )
        if label_questions:
            compiler = runtime.readout_registry.configs[LETTERS].compiler.bind_request(scope, check_cancelled)
            # Validate again, because the `letters` format may have fewer label tokens than a question has options.
            compiler.validate_request(replace(request, questions=label_questions))
            self._label_scorer = LabelScorer(compiler, request, media_parts)

    @property
    def input_tokens(self) -> int:
        """The token count of all prompts built so far, with the state counted once."""
        total = sum(scorer.input_tokens for scorer in (self._likelihood_scorer, self._label_scorer) if scorer)
        return total - self._label_scorer.state_tokens if self._likelihood_scorer and self._label_scorer else total

    def build_plan(self, question: Question, order: Sequence[int]) -> ScoringPlan:
        if self._likelihood_scorer is None or question.id not in self._likelihood_question_ids:
            return self._build_label_plan(question, order)
        plan = self._likelihood_scorer.build_plan(question, order)
        if not self._returns_hidden_states:
            return plan
        (hidden_state_prompt,) = self._build_label_plan(question, order).prompts
        return replace(plan, prompts=[hidden_state_prompt, *plan.prompts])

    def _build_label_plan(self, question: Question, order: Sequence[int]) -> ScoringPlan:
        assert self._label_scorer is not None
        return self._label_scorer.build_plan(question, order)


def _bind_cache_scope(part: PromptPart, scope: bytes) -> PromptPart:
    return replace(part, encode=partial(part.encode, scope)) if isinstance(part, MediaChunk) else part


def select_likelihood_questions(readout_config: ReadoutConfig, request: Request) -> set[str]:
    """Return the ids of the questions that `readout_config` can score with the `names` readout."""
    if readout_config.readout != NAMES:
        return set()
    if request.ranking:
        return set(request.ranking.documents) if ranking.can_score(request, request.ranking) else set()
    return {question.id for question in request.questions if names.can_score(request, question)}
