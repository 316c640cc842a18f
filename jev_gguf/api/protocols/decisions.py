"""OpenAI's Decisions API."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from jev_gguf.api.protocols.content_parts import flatten_content
from jev_gguf.api.protocols.messages import build_state, parse_input_messages
from jev_gguf.api.routes.decision import DecisionRoute
from jev_gguf.errors import RequestError
from jev_gguf.schema import limits, request
from jev_gguf.schema.answers import Answer, Decision
from jev_gguf.schema.attachments import Attachments
from jev_gguf.schema.request import Option, Question
from jev_gguf.schema.systemone import CommonFields, ParsedRequest
from jev_gguf.schema.unknown_fields import FieldSpec, UnknownFields
from jev_gguf.schema.validation import validate_json, validate_model


class Choice(BaseModel):
    value: Any = Field(description="A string or a boolean.")
    description: str | None = None

    @field_validator("value")
    @classmethod
    def _validate_value_type(cls, value: object) -> object:
        if not isinstance(value, str | bool):
            raise ValueError("must be a string or a boolean")
        return value


class Level(BaseModel):
    label: str
    description: str | None = None


class DecisionQuestion(BaseModel):
    type: Literal["predicate", "choice", "score"]
    name: str | None = None
    instructions: Any = Field(description="Text, or an array of `input_text`, `input_image` and `input_json` parts.")
    choices: list[Choice] = []
    levels: list[Level] = []


class DecisionsBody(CommonFields):
    model: str | None = None
    input: Any = Field(description="Text, or an array of messages, tool calls and tool outputs.")
    questions: list[DecisionQuestion] = Field(min_length=1, max_length=limits.MAX_QUESTIONS)


_FIELDS = DecisionsBody.make_field_spec("input", "questions")
_QUESTION_FIELDS = FieldSpec(
    DecisionQuestion.model_fields, ("instructions", "choices", "levels"), text_field="instructions"
)
_OPTION_FIELDS = {
    "choices": FieldSpec(Choice.model_fields, ("value", "description"), text_field="description"),
    "levels": FieldSpec(Level.model_fields, ("label", "description"), text_field="description"),
}


def parse_request(raw_body: Any, uploads: Mapping[str, bytes]) -> ParsedRequest:
    attachments = Attachments(uploads)
    if isinstance(raw_body, dict):
        _reject_other_dialects(raw_body.get("questions"))
        validate_json(raw_body.get("input"), "input")
        validate_json(raw_body.get("questions"), "questions")
        _check_fields(raw_body, attachments.unknown_fields)
    body = validate_model(DecisionsBody, raw_body)
    state = build_state(parse_input_messages(body.input, attachments))
    questions = tuple(_convert_question(str(i), question, attachments) for i, question in enumerate(body.questions))
    return ParsedRequest(body.build_request(state, questions, attachments), partial(_build_response, body.questions))


def _enumerate_json_objects(items: object) -> list[tuple[int, dict[str, Any]]]:
    """Return the objects in an array, with their indexes. Other values are skipped; validation rejects them later."""
    return [(i, item) for i, item in enumerate(items) if isinstance(item, dict)] if isinstance(items, list) else []


def _check_fields(raw_body: dict[str, Any], unknown_fields: UnknownFields) -> None:
    unknown_fields.check_fields(raw_body, _FIELDS)
    for i, question in _enumerate_json_objects(raw_body.get("questions")):
        unknown_fields.check_fields(question, _QUESTION_FIELDS, f"questions.{i}")
        for name, fields in _OPTION_FIELDS.items():
            for j, option in _enumerate_json_objects(question.get(name)):
                unknown_fields.check_fields(option, fields, f"questions.{i}.{name}.{j}")


def _reject_other_dialects(questions: object) -> None:
    """Reject `questions` that are keyed by id or have a `question` field, as in other servers' decision APIs."""
    if isinstance(questions, dict) or any("question" in question for _, question in _enumerate_json_objects(questions)):
        raise RequestError(
            "must be in OpenAI's Decisions format; to key questions by id, use /v1/systemone", param="questions"
        )


def _convert_question(question_id: str, question: DecisionQuestion, attachments: Attachments) -> Question:
    param = f"questions.{question_id}"
    for name, required_type in (("choices", "choice"), ("levels", "score")):
        if getattr(question, name) and question.type != required_type:
            raise RequestError(f'is valid only when type is "{required_type}"', param=f"{param}.{name}")
    instructions = flatten_content(question.instructions, f"{param}.instructions", attachments)
    if question.type == "predicate":
        return request.make_noul_question(question_id, instructions)
    if question.type == "score":
        levels = [
            f"{level.label}: {level.description}" if level.description else level.label for level in question.levels
        ]
        return request.make_score_question(question_id, instructions, levels, f"{param}.levels")
    values = [choice.value for choice in question.choices]
    if len(set(values)) < len(values):
        raise RequestError("contains a duplicate value; values must be distinct", param=f"{param}.choices")
    # If both the boolean true and the string "true" are options, the string's option name includes its JSON quotes.
    booleans = {json.dumps(value) for value in values if isinstance(value, bool)}
    names = [json.dumps(value) if isinstance(value, bool) or value in booleans else value for value in values]
    options = [Option(name, choice.description) for name, choice in zip(names, question.choices, strict=True)]
    return request.make_choice_question(question_id, instructions, options, f"{param}.choices")


def _build_response(questions: list[DecisionQuestion], decision: Decision) -> dict[str, Any]:
    answers = [
        {"type": question.type, "name": question.name, **_format_answer(question, answer)}
        for question, answer in zip(questions, decision.answers, strict=True)
    ]
    return {"model": decision.model, "answers": answers, "usage": build_usage(decision), **decision.extension_fields}


def build_usage(decision: Decision) -> dict[str, Any]:
    return {
        "input_tokens": decision.input_tokens,
        "output_tokens": 0,
        "total_tokens": decision.input_tokens,
        "input_tokens_details": {"cached_tokens": decision.tokens_reused, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }


def _format_answer(question: DecisionQuestion, answer: Answer) -> dict[str, Any]:
    if question.type == "predicate":
        return {"probability": answer.yes_probability}
    if question.type == "choice":
        result = {"choice": question.choices[answer.best_index].value}
        entries: list[dict[str, Any]] = [{"value": choice.value} for choice in question.choices]
    else:
        result = {"score": answer.score}
        entries = [{"label": level.label, "value": i} for i, level in enumerate(question.levels)]
    probabilities = [
        {**entry, "probability": probability} for entry, probability in zip(entries, answer.probabilities, strict=True)
    ]
    return {**result, "confidence": answer.confidence, "probabilities": probabilities}


EXAMPLE = {
    "input": "The parcel came with its seal torn.",
    "questions": [
        {"type": "predicate", "name": "damaged", "instructions": "Was the parcel damaged?"},
        {"type": "choice", "instructions": "What should we do?", "choices": [{"value": "replace"}, {"value": "wait"}]},
        {"type": "score", "instructions": "How bad is it?", "levels": [{"label": "minor"}, {"label": "major"}]},
    ],
}
ROUTE = DecisionRoute("/v1/decisions", "OpenAI's Decisions", DecisionsBody, EXAMPLE, parse_request)
