"""The internal request type, to which every API protocol is translated."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field

from jev_gguf.errors import RequestError
from jev_gguf.schema import limits
from jev_gguf.schema.unknown_fields import FieldSpec, UnknownFields
from jev_gguf.schema.validation import collect_strings, truncate_key, validate_json, validate_model

if TYPE_CHECKING:
    from PIL import Image

QuestionType = Literal["noul", "choice", "score"]  # yes/no, one of several named options, or an ordinal level
type Json = Any
SYSTEM_ROLES = ("system", "developer")  # the roles of instruction messages in OpenAI's protocols


@dataclass(frozen=True)
class Option:
    key: str  # a choice's option name, a score's level index, or a noul's "true" or "false"
    description: Json = None


@dataclass(frozen=True)
class Question:
    id: str
    type: QuestionType
    instructions: Json
    options: tuple[Option, ...]  # for a noul: "true", then "false"

    @property
    def names(self) -> tuple[str, ...]:
        return ("yes", "no") if self.type == "noul" else tuple(option.key for option in self.options)

    def collect_texts(self) -> list[str]:
        """Return every client-provided string in the question."""
        descriptions = [option.description for option in self.options if option.description is not None]
        return [self.id, *(option.key for option in self.options), *collect_strings([self.instructions, descriptions])]


@dataclass(frozen=True)
class Location:
    """A URL or a path from a client. It is read only if the operator's settings allow it."""

    kind: Literal["url", "path"]
    value: str


@dataclass(frozen=True)
class MediaSource:
    param: str  # its field path in the request, for error messages
    content: bytes | Location | Path | Image.Image  # the last two come only from Python callers


@dataclass(frozen=True)
class ImageInput:
    source: MediaSource


@dataclass(frozen=True)
class FrameList:
    param: str
    sources: tuple[MediaSource, ...]
    fps: float


@dataclass(frozen=True)
class FrameSampling:
    """Which frames of a video file to sample. Times are in seconds from its first frame."""

    frame_count: int | None = None  # with `fps`, an upper limit
    fps: float | None = None
    start: float = 0.0
    end: float | None = None


@dataclass(frozen=True)
class VideoFile:
    source: MediaSource
    sampling: FrameSampling = FrameSampling()


Media = ImageInput | FrameList | VideoFile


@dataclass(frozen=True)
class Ranking:
    """The original fields of a rerank request, for the `names` readout, which scores the query's likelihood."""

    query: str
    instruction: str
    documents: dict[str, str]  # by question id; the request has one noul question per document


@dataclass(frozen=True)
class Request:
    """Strings in `state` and in the questions refer to `media` through markers from `markers.make_media_marker`."""

    state: Json  # the input that the questions are about
    questions: tuple[Question, ...]
    media: tuple[Media, ...] = ()
    leading_media: tuple[int, ...] = ()  # indexes of the media that precede the state
    ranking: Ranking | None = None
    warnings: tuple[str, ...] = ()  # about ignored fields
    cache_scope: bytes = b""  # see cache_scope.py
    character_count: int = 0  # in the state and the questions


def make_noul_question(id: str, instructions: Json, true: Json = None, false: Json = None) -> Question:
    return Question(id, "noul", instructions, (Option("true", true), Option("false", false)))


def make_choice_question(id: str, instructions: Json, options: list[Option], param: str) -> Question:
    _validate_count(len(options), limits.MAX_OPTIONS, "options", param)
    return Question(id, "choice", instructions, tuple(options))


def make_score_question(id: str, instructions: Json, levels: list[Json], param: str) -> Question:
    _validate_count(len(levels), limits.MAX_LEVELS, "levels", param)
    return Question(id, "score", instructions, tuple(Option(str(index), level) for index, level in enumerate(levels)))


def _validate_count(count: int, limit: int, noun: str, param: str) -> None:
    if not 1 <= count <= limit:
        raise RequestError(f"has {count} {noun}; expected between 1 and {limit}", param=param)


class QuestionBody(BaseModel):
    type: QuestionType
    instructions: Any = Field(None, description="Text, an object or an array.")
    criteria: Any = Field(
        None,
        description="choice: names to descriptions, or an array of names. score: an array of levels, lowest first. "
        "noul: optional descriptions under `true` and `false`.",
    )


_QUESTION_FIELDS = FieldSpec(QuestionBody.model_fields, ("instructions", "criteria"), text_field="instructions")
_NOUL_KEY_ALIASES = {"true": "true", "yes": "true", "false": "false", "no": "false"}


def parse_questions(questions: object, unknown_fields: UnknownFields | None = None) -> tuple[Question, ...]:
    """Parse the `questions` object of a /v1/systemone request. `unknown_fields` collects the ignored fields."""
    unknown_fields = unknown_fields or UnknownFields()
    if not isinstance(questions, dict):
        raise RequestError("must be an object that maps an id to each question", param="questions")
    _validate_count(len(questions), limits.MAX_QUESTIONS, "questions", "questions")
    validate_json(dict.fromkeys(questions), "questions")
    parsed, option_count = [], 0
    for id, body in questions.items():
        param = f"questions.{truncate_key(id)}"
        unknown_fields.check_fields(body, _QUESTION_FIELDS, param)
        parsed.append(_parse_question(id, body, param))
        option_count += len(parsed[-1].options)
        validate_total_option_count(option_count, "split the questions")
    return tuple(parsed)


def as_body(question: Question) -> dict[str, Any]:
    """Return the JSON that `parse_questions` parses into `question`."""
    descriptions = {option.key: option.description for option in question.options}
    criteria = list(descriptions.values()) if question.type == "score" else descriptions
    return {"type": question.type, "instructions": question.instructions, "criteria": criteria}


def validate_total_option_count(count: int, hint: str) -> None:
    """Reject `count` options if they must exceed `MAX_TOTAL_TOKENS`. Each takes at least a label and a name token."""
    if 2 * count > limits.MAX_TOTAL_TOKENS:
        message = f"has at least {count} options, which is over the limit of {limits.MAX_TOTAL_TOKENS} tokens; {hint}"
        raise RequestError(message, param="questions", code="max_tokens_exceeded")


def _parse_question(id: str, raw: object, param: str) -> Question:
    if isinstance(raw, dict) and raw.get("type") == "box":
        message = (
            'Jev\'s "box" question, which locates an object in an image, is not supported; use a choice of regions'
        )
        raise RequestError(message, param=f"{param}.type", code="unsupported_question")
    body = validate_model(QuestionBody, raw, param)
    instructions, criteria, criteria_param = body.instructions, body.criteria, f"{param}.criteria"
    validate_json(instructions, f"{param}.instructions")
    validate_json(criteria, criteria_param)
    _validate_entry(instructions, f"{param}.instructions")
    if body.type == "noul":
        descriptions = {} if criteria is None else _parse_noul_criteria(criteria, criteria_param)
        return make_noul_question(id, instructions, descriptions.get("true"), descriptions.get("false"))
    if body.type == "score":
        if not isinstance(criteria, list | tuple):
            raise RequestError("must be an array of levels, lowest first", param=criteria_param)
        levels = [_validate_entry(level, f"{criteria_param}.{index}") for index, level in enumerate(criteria)]
        return make_score_question(id, instructions, levels, criteria_param)
    if isinstance(criteria, list | tuple) and all(isinstance(name, str) for name in criteria):
        if len(set(criteria)) < len(criteria):
            raise RequestError("contains a duplicate option name; make the names distinct", param=criteria_param)
        criteria = dict.fromkeys(criteria)
    if not isinstance(criteria, dict):
        raise RequestError(
            "must be an object of option names and descriptions, or an array of names", param=criteria_param
        )
    options = [
        Option(name, _validate_entry(description, f"{criteria_param}.{name}")) for name, description in criteria.items()
    ]
    return make_choice_question(id, instructions, options, criteria_param)


def _parse_noul_criteria(criteria: Json, param: str) -> dict[str, Json]:
    """Return the descriptions under "true" and "false". Reject any other key, whose description would be ignored."""
    error_message = 'must be an object with "true", "false" or both, once each'
    if not isinstance(criteria, dict):
        raise RequestError(error_message, param=param)
    descriptions: dict[str, Json] = {}
    for key, description in criteria.items():
        if description is None:
            continue
        if key not in _NOUL_KEY_ALIASES or _NOUL_KEY_ALIASES[key] in descriptions:
            raise RequestError(f"{error_message}; {truncate_key(key)!r} would not be read", param=param)
        descriptions[_NOUL_KEY_ALIASES[key]] = _validate_entry(description, f"{param}.{key}")
    return descriptions


def _validate_entry(value: Json, param: str) -> Json:
    """Return `value`, which is a question's instructions or an option's description. Reject a number or a boolean."""
    if isinstance(value, int | float):
        raise RequestError("must be text, an object, an array or null; put a number or boolean in quotes", param=param)
    return value
