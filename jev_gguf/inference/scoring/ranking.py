"""Reranking with the `names` readout: a document is scored by how much it raises the likelihood of the query."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jev_gguf.engine.continuations import Continuation
from jev_gguf.engine.prompt import PromptPart
from jev_gguf.errors import RequestError
from jev_gguf.formats.compiler import Compiler, PromptBuilder, check_total_tokens
from jev_gguf.inference.scoring.base import OutputsByPrompt, ScoringPlan
from jev_gguf.inference.scoring.pmi import PmiScorer
from jev_gguf.inference.scoring.relevance import RelevancePlan, build_relevance_plan, compute_relevance_log_odds
from jev_gguf.schema import markers
from jev_gguf.schema.answers import Floats
from jev_gguf.schema.request import Question, Ranking, Request, make_noul_question


def can_score(request: Request, ranking: Ranking) -> bool:
    """Return whether the query has no media, because only text has a likelihood. The documents may contain media."""
    return not request.leading_media and not markers.MEDIA.search(ranking.instruction + ranking.query)


@dataclass(frozen=True)
class RelevanceFormula:
    """The logits of a document's yes/no question: the relevance log-odds for yes, and 0 for no."""

    relevance_plan: RelevancePlan
    order: list[int]

    def evaluate(self, outputs: OutputsByPrompt) -> Floats:
        return np.array([compute_relevance_log_odds(self.relevance_plan, outputs), 0.0])[self.order]


class RankingScorer:
    """Scores each document as the `state` of a separate prompt, so its score is independent of the other documents."""

    def __init__(
        self, compiler: Compiler, request: Request, media_parts: Sequence[Sequence[PromptPart]], pmi_scorer: PmiScorer
    ) -> None:
        ranking = request.ranking
        assert ranking is not None
        self._media = request.media
        self._compiler = compiler
        self._ranking = ranking
        self._media_parts = media_parts
        self._pmi_scorer = pmi_scorer
        self._state_prefix = f"{ranking.instruction}\n" if ranking.instruction.strip() else ""
        self._query = ranking.query.strip()
        self._query_tokens = self._tokenize_query()
        self.input_tokens = 0

    def build_plan(self, question: Question, order: Sequence[int]) -> ScoringPlan:
        param = f"questions.{question.id}"
        try:
            builder = self._create_builder(self._ranking.documents[question.id])
            relevance_plan = build_relevance_plan(
                self._pmi_scorer, self._compiler, builder, self._query_tokens, param, self._state_prefix
            )
        except RequestError as error:  # the builder reports the document as `state`
            raise RequestError(error.reason, param=param, code=error.code) from None
        self.input_tokens += builder.input_tokens
        check_total_tokens(self.input_tokens)
        formula = RelevanceFormula(relevance_plan, list(order))
        return ScoringPlan(
            relevance_plan.pmi_plan.prompts, formula, builder.render_debug_state_text, [[self._query], []]
        )

    def _create_builder(self, document: str) -> PromptBuilder:
        request = Request(self._state_prefix + document, (make_noul_question("", None),), self._media)
        return PromptBuilder(self._compiler, request, self._media_parts)

    def _tokenize_query(self) -> Continuation:
        """Tokenize the query. Raises RequestError if it exceeds the context even with an empty document."""
        # The rerank route reports errors in `state` as errors in `query`.
        builder = self._create_builder("")
        (token_ids,) = builder.tokenize_continuations([self._query], "state")
        builder.check_continuation_fits(builder.build_state_prompt("state"), len(token_ids), "state")
        return token_ids
