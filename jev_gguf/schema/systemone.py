"""The request and response bodies of /v1/systemone, which HTTP clients and Python callers share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, SkipValidation
from pydantic.json_schema import SkipJsonSchema

from jev_gguf.errors import MediaError, RequestError
from jev_gguf.schema import limits
from jev_gguf.schema.answers import Answer, Decision
from jev_gguf.schema.attachments import Attachments
from jev_gguf.schema.cache_scope import derive_cache_scope
from jev_gguf.schema.request import Json, Question, QuestionBody, Request, parse_questions
from jev_gguf.schema.unknown_fields import FieldSpec
from jev_gguf.schema.validation import collect_strings, make_text_length_error, validate_json, validate_model

MAX_SALT_CHARS = 1024
# Fields that clients of other servers send, and that cannot affect an answer.
_IGNORED_FIELDS = ("model", "keep_alive", "priority", "user", "metadata", "safety_identifier", "prompt_cache_options")


class MediaFields(BaseModel):
    """The media fields. Every API protocol accepts them, so that none can drop an image silently."""

    media: list[Any] | None = Field(None, description="Inserted in the state at `<image:N>` and `<video:N>`.")
    assets: dict[str, Any] | None = Field(None, description="Inserted wherever a string contains the asset's key.")
    images: list[Any] | None = Field(None, description="Data URLs or base64; they precede the state.")
    files: list[Any] | None = Field(None, description="The same as `images`.")
    videos: list[Any] | None = Field(None, description="Video files or frame lists; they precede the state.")
    audio: Any = Field(None, description="Rejected: audio is not supported.")
    image: SkipJsonSchema[Any] = None
    video: SkipJsonSchema[Any] = None


class CommonFields(MediaFields):
    """The fields that every protocol's body has."""

    cache_salt: str | None = Field(
        None, max_length=MAX_SALT_CHARS, description="Only requests with the same salt and key share cached work."
    )
    prompt_cache_key: str | None = Field(None, max_length=MAX_SALT_CHARS, description="Has the effect of `cache_salt`.")

    @classmethod
    def make_field_spec(
        cls, *content_fields: str, text_field: str | None = None, ignored: Iterable[str] = ()
    ) -> FieldSpec:
        """Build the body's `FieldSpec`, which documents the arguments. Fields in `ignored` never cause a warning."""
        known_fields = {*cls.model_fields, *_IGNORED_FIELDS, *ignored}
        content_fields += ("images", "videos", "media", "assets", "files", "cache_salt")
        return FieldSpec(known_fields, content_fields, text_field)

    def build_request(self, state: Json, questions: tuple[Question, ...], attachments: Attachments) -> Request:
        """Build the internal request. `state` must have passed `validate_json`."""
        if self.audio:
            raise MediaError("audio cannot be read; send a transcript as text", "audio", "unsupported_media")
        for name in ("image", "video"):
            if getattr(self, name):
                raise MediaError(f'would not be read; put it in a list named "{name}s"', name)
        first_index = len(attachments.media)
        for name, items in (("files", self.files), ("images", self.images)):
            for index, item in enumerate(items or ()):
                attachments.add_file(item, f"{name}.{index}")
        for index, item in enumerate(self.videos or ()):
            attachments.add(item, f"videos.{index}", "video")
        leading_media = tuple(range(first_index, len(attachments.media)))
        state = attachments.extract_media_parts(state, "state")
        character_count = _count_characters(state, questions)
        if self.assets:
            state, questions = attachments.replace_asset_keys(self.assets, state, questions)
        if self.media:
            state = attachments.replace_placeholders(self.media, state, questions)
        return Request(
            state,
            questions,
            attachments.collect_media(),
            leading_media,
            warnings=attachments.unknown_fields.get_warnings(),
            cache_scope=derive_cache_scope(b"", cache_salt=self.cache_salt, prompt_cache_key=self.prompt_cache_key),
            character_count=character_count,
        )


def _count_characters(state: Json, questions: tuple[Question, ...]) -> int:
    """Count the request's characters, and reject more than MAX_TEXT_CHARS before any text is searched or copied."""
    length = len(state) if isinstance(state, str) else sum(map(len, collect_strings(state)))
    if length > limits.MAX_TEXT_CHARS:
        raise make_text_length_error("state")
    for question in questions:
        length += sum(map(len, question.collect_texts()))
        if length > limits.MAX_TEXT_CHARS:
            raise make_text_length_error("questions")
    return length


class SystemOneBody(CommonFields):
    model: str | None = Field(None, description="Any name is accepted; the response names the model that answered.")
    state: Any = Field(None, description="Text or any JSON value. Required unless media are attached.")
    questions: Annotated[dict[str, QuestionBody | str] | list[str] | None, SkipValidation] = Field(
        None, description="Text is the id of a question in `/v1/questions`. If this is absent, all of those are asked."
    )


FIELD_SPEC = SystemOneBody.make_field_spec("state", "questions", text_field="state")


class ParsedRequest(NamedTuple):
    """A parsed request, and the function that renders its decision as the protocol's response."""

    request: Request
    build_response: Callable[[Decision], dict[str, Any]]


def parse_request(raw: object, uploads: Mapping[str, bytes] | None = None) -> ParsedRequest:
    attachments = Attachments(uploads)
    attachments.unknown_fields.check_fields(raw, FIELD_SPEC)
    body = validate_model(SystemOneBody, raw)
    if "questions" not in body.model_fields_set:
        raise RequestError("this field is required", param="questions", code="missing")
    questions = parse_questions(body.questions, attachments.unknown_fields)
    validate_json(body.state, "state")
    request = body.build_request(body.state, questions, attachments)
    if "state" not in body.model_fields_set and not request.media:
        raise RequestError('this field is required; send "" for an empty state', param="state", code="missing")
    # The response's `legend` echoes `questions`, in which asset keys have not been replaced with media markers.
    return ParsedRequest(request, partial(_build_response, questions))


def parse_state(state: object, questions: tuple[Question, ...], warnings: tuple[str, ...]) -> ParsedRequest:
    """Build the request for `state`, with `questions` that were parsed once for many states, and their `warnings`."""
    validate_json(state, "state")
    request = CommonFields.model_construct().build_request(state, questions, Attachments())
    return ParsedRequest(replace(request, warnings=warnings + request.warnings), partial(_build_response, questions))


def _build_response(questions: tuple[Question, ...], decision: Decision) -> dict[str, Any]:
    return {
        "model": decision.model,
        "answers": {
            question.id: build_answer_body(question, answer)
            for question, answer in zip(questions, decision.answers, strict=True)
        },
        "usage": {"input_tokens": decision.input_tokens, "output_tokens": 0},
        **decision.extension_fields,
    }


def build_answer_body(question: Question, answer: Answer) -> dict[str, Any]:
    if question.type == "noul":
        return {"type": "noul", "noul": answer.yes_probability}
    if question.type == "choice":
        result: dict[str, Any] = {"choice": question.names[answer.best_index]}
    else:
        # TypeSafe's Jev SDK rejects a null in `legend`.
        legend = {option.key: "" if option.description is None else option.description for option in question.options}
        result = {"score": answer.score, "legend": legend}
    probabilities = dict(zip(question.names, answer.probabilities, strict=True))
    return {"type": question.type, **result, "probabilities": probabilities, "confidence": answer.confidence}
