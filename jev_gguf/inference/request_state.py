"""The progress of one request across rounds of engine calls. Only `debias_margin` causes more than one round."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jev_gguf.engine.prompt import Prompt, PromptPart, RequestOutput
from jev_gguf.errors import RequestError
from jev_gguf.inference.debias import Rotations, count_min_rotations
from jev_gguf.inference.learned import LearnedQuestion
from jev_gguf.inference.request_scorer import RequestScorer, select_likelihood_questions
from jev_gguf.inference.runtime import Runtime
from jev_gguf.inference.scoring.base import ScoringPlan, compute_logits
from jev_gguf.inference.scoring.registry import ReadoutConfig
from jev_gguf.media.processor import MediaPlan
from jev_gguf.schema import limits
from jev_gguf.schema.answers import Answer, Decision
from jev_gguf.schema.request import Request, validate_total_option_count
from jev_gguf.schema.validation import truncate_key
from jev_gguf.settings import NAMES, Debias

type QuestionState = Rotations | LearnedQuestion


class _PendingRotation(NamedTuple):
    question_state: QuestionState
    key: str  # the question id, followed by `@shift` unless the shift is 0
    order: list[int]
    plan: ScoringPlan


class RequestState:
    """Submit `prompts` to the engine and pass the result to `record_result`, until `prompts` is empty."""

    def __init__(
        self,
        runtime: Runtime,
        readout_config: ReadoutConfig,
        request: Request,
        media_parts: Sequence[Sequence[PromptPart]],
        debias: Debias,
        margin: float | None,
        debug: bool,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        """`check_cancelled` is called between texts during tokenization, and raises if the request is cancelled."""
        format, probes = readout_config.compiler.format, readout_config.linear_probes
        probe_by_id = {
            question.id: probe for question in request.questions if probes and (probe := probes.find(question))
        }
        unlearned_questions = [question for question in request.questions if question.id not in probe_by_id]
        eligible_ids = select_likelihood_questions(readout_config, request)
        likelihood_ids = eligible_ids - {id for id, probe in probe_by_id.items() if probe.feature_type == "hidden"}
        # Only a prompt that lists the options can be rotated.
        rotatable_questions = [question for question in unlearned_questions if question.id not in likelihood_ids]
        if format.is_reranker:  # a reranker's prompt lists no options to rotate
            debias = 1
        if debias != 1:
            option_count = sum(
                count_min_rotations(question, debias, margin) * len(question.options)
                for question in rotatable_questions
            )
            validate_total_option_count(option_count, "request fewer rotations with debias, or split the questions")
        self._scorer = RequestScorer(runtime, readout_config, request, media_parts, likelihood_ids, check_cancelled)
        self._calibration = readout_config.calibration or format.get_calibration(media=bool(request.media))
        self._question_states: list[QuestionState] = [
            LearnedQuestion(question, probe_by_id[question.id], yes_first=format.yes_first)
            if question.id in probe_by_id
            else Rotations(question, 1 if question.id in likelihood_ids else debias, margin, yes_first=format.yes_first)
            for question in request.questions
        ]
        self._learned_ids = list(probe_by_id)
        self._warnings = list(request.warnings)
        self._warnings += [
            f"The question {truncate_key(question.id)!r} got the model's own answer, "
            f"as it differs from the learned {difference}."
            for question in unlearned_questions
            if probes and (difference := probes.describe_near_match(question))
        ]
        if readout_config.readout == NAMES and len(eligible_ids) < len(request.questions):
            self._warnings.append("An option or the query contains an image, so it was scored with readout=letters.")
        fitted_on = self._calibration.fitted_on
        if fitted_on and fitted_on.debias != debias and rotatable_questions:
            self._warnings.append(f"The calibration was fitted with debias={fitted_on.debias}, not debias={debias}.")
        self._hidden_states: dict[str, Any] = {}  # by `_PendingRotation.key`
        self._debug: dict[str, Any] | None = {"prompts": {}, "label_logits": {}} if debug else None
        self._input_tokens = self._tokens_computed = self._debug_chars = 0
        self.prompts: list[Prompt]
        self._start_round()

    def record_result(self, result: RequestOutput) -> None:
        self._tokens_computed += result.tokens_computed
        outputs = dict(zip(self.prompts, result.outputs, strict=True))
        for question_state, key, order, plan in self._pending:
            logits, first_output = compute_logits(plan, outputs), outputs[plan.prompts[0]]
            question_state.record_logits(order, logits, first_output)
            self._hidden_states[key] = first_output.hidden_state
            if self._debug is not None:
                self._debug["prompts"][key] = plan.render_prompt()
                self._debug["label_logits"][key] = logits.tolist()
                if plan.continuation_texts:
                    self._debug.setdefault("replies", {})[key] = list(plan.continuation_texts)
        self._input_tokens = self._scorer.input_tokens
        try:
            self._start_round()
        except RequestError as error:
            # Only `debias_margin` builds a second round, which can exceed a limit. Answer from the completed rotations.
            self.prompts = []
            self._warnings.append(f"Debiasing stopped before every question reached debias_margin ({error}).")

    def build_decision(self, model_name: str, timings_ms: dict[str, float], media_plan: MediaPlan | None) -> Decision:
        answers = tuple(
            Answer(
                state.question,
                state.compute_probabilities(self._calibration),
                state.compute_logits(),
                self._hidden_states[state.question.id],
            )
            for state in self._question_states
        )
        self._warnings += media_plan.warnings if media_plan else []
        decision = Decision(
            model_name,
            answers,
            self._input_tokens,
            self._tokens_computed,
            timings_ms,
            self._debug,
            media_plan.media_details if media_plan else (),
            self._warnings,
            self._learned_ids,
        )
        if decision.debug is not None:
            decision.debug.update(
                logits={state.question.id: state.compute_logits().tolist() for state in self._question_states},
                tokens_computed=self._tokens_computed,
                tokens_reused=decision.tokens_reused,
                timings_ms={name: round(ms, 2) for name, ms in timings_ms.items()},
                scaled_images=media_plan.scaled_images if media_plan else [],
            )
        return decision

    def _start_round(self) -> None:
        self._pending: list[_PendingRotation] = []
        for state in self._question_states:
            for shift, order in state.iter_next_round(self._calibration):
                key = f"{state.question.id}@{shift}" if shift else state.question.id
                plan = self._scorer.build_plan(state.question, order)
                self._pending.append(_PendingRotation(state, key, order, plan))
                if self._debug is not None:
                    self._count_debug_chars(plan)
        self.prompts = [prompt for rotation in self._pending for prompt in rotation.plan.prompts]

    def _count_debug_chars(self, plan: ScoringPlan) -> None:
        self._debug_chars += len(plan.render_prompt())
        self._debug_chars += sum(len(text) for texts in plan.continuation_texts for text in texts)
        if self._debug_chars > limits.MAX_DEBUG_CHARS:
            message = (
                f"would return over {limits.MAX_DEBUG_CHARS} characters, because each prompt repeats the state; "
                "send fewer questions, or disable debug"
            )
            raise RequestError(message, param="debug")
