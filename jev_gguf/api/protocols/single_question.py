"""/v1/choice, /v1/score and /v1/noul (yes/no): the single-question routes of Verdict, another decision server."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from jev_gguf.api.routes.decision import DecisionRoute
from jev_gguf.errors import RequestError
from jev_gguf.schema import request
from jev_gguf.schema.answers import Answer, Decision
from jev_gguf.schema.attachments import Attachments
from jev_gguf.schema.request import Option, Question
from jev_gguf.schema.systemone import CommonFields, ParsedRequest
from jev_gguf.schema.validation import validate_json, validate_model


class ChoiceBody(CommonFields):
    state: Any = ""
    question: str
    options: list[str]


class ScoreBody(CommonFields):
    state: Any = ""
    question: str
    levels: list[str]


class NoulBody(CommonFields):
    state: Any = ""
    claim: str


_FIELDS = {
    ChoiceBody: ChoiceBody.make_field_spec("state", "question", "options", text_field="state"),
    ScoreBody: ScoreBody.make_field_spec("state", "question", "levels", text_field="state"),
    NoulBody: NoulBody.make_field_spec("state", "claim", text_field="state"),
}


def build_question(question_type: str, instructions: str, option_texts: list[str], param: str) -> Question:
    validate_json(option_texts, param)
    if len(option_texts) < 2 or not all(text.strip() for text in option_texts):
        raise RequestError("must have at least two entries, none of them blank", param=param)
    if question_type == "score":
        return request.make_score_question(question_type, instructions, list(option_texts), param)
    return request.make_choice_question(question_type, instructions, [Option(text) for text in option_texts], param)


def build_verdict_fields(answer: Answer) -> dict[str, Any]:
    if answer.question.type == "noul":
        return {"probability": answer.yes_probability}
    result = {"choice": answer.best_index} if answer.question.type == "choice" else {"score": answer.score}
    return {**result, "probabilities": answer.probabilities}


def _parse_request(
    body_model: type[ChoiceBody | ScoreBody | NoulBody], raw_body: Any, uploads: Mapping[str, bytes]
) -> ParsedRequest:
    attachments = Attachments(uploads)
    attachments.unknown_fields.check_fields(raw_body, _FIELDS[body_model])
    body: Any = validate_model(body_model, raw_body)
    validate_json(body.state, "state")
    if body_model is NoulBody:
        validate_json(body.claim, "claim")
        question = request.make_noul_question("noul", body.claim)
    else:
        validate_json(body.question, "question")
        question_type, field = ("choice", "options") if body_model is ChoiceBody else ("score", "levels")
        question = build_question(question_type, body.question, getattr(body, field), field)
    return ParsedRequest(body.build_request(body.state, (question,), attachments), _build_response)


def _build_response(decision: Decision) -> dict[str, Any]:
    return {
        **build_verdict_fields(decision.answers[0]),
        "model": decision.model,
        "usage": {"input_tokens": decision.input_tokens},
        "latency_ms": round(sum(decision.timings_ms.values())),
        **decision.extension_fields,
    }


_EXAMPLE_STATE = {"state": "An empty jam jar."}
ROUTES = [
    DecisionRoute(path, summary, body_model, _EXAMPLE_STATE | example, partial(_parse_request, body_model))
    for path, summary, body_model, example in (
        ("/v1/choice", "One choice", ChoiceBody, {"question": "Which bin?", "options": ["paper", "glass"]}),
        ("/v1/score", "One score", ScoreBody, {"question": "How fragile?", "levels": ["sturdy", "fragile"]}),
        ("/v1/noul", "One yes or no", NoulBody, {"claim": "It can be recycled."}),
    )
]
