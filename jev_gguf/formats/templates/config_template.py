"""Renders a decision_config.json's prompt template as the Flide server does, with Jinja's default whitespace rules."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, Self

from jinja2 import StrictUndefined, Template, TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel, PositiveInt, model_validator

from jev_gguf.errors import ModelError
from jev_gguf.formats import jinja
from jev_gguf.formats.base import LETTERS, QuestionRejectedError, Renderer, as_text, render_leading_media
from jev_gguf.formats.templates.label_sets import LabelScheme
from jev_gguf.formats.templates.state_limit import check_state_length
from jev_gguf.formats.tokenizer import Tokenizer
from jev_gguf.schema import markers
from jev_gguf.schema.request import Json, Option, Question, Request
from jev_gguf.schema.validation import truncate_key

_SAMPLE_QUESTION = Question("", "choice", "s", (Option("x", "x"), Option("y", "y")))


class Message(BaseModel):
    role: str
    content: str


class StateSpec(BaseModel):
    """The template for `state_text`. A result over `max_tokens` is rejected; Flide's truncation keys are ignored."""

    text: str
    max_tokens: PositiveInt


class TemplateSpec(BaseModel):
    messages: list[Message] | None = None
    prompt: str | None = None
    reply: str = ""  # prefilled at the start of the assistant turn
    thinking: bool = False
    state: StateSpec | None = None
    noul: tuple[Literal["true", "false"], Literal["true", "false"]] = ("false", "true")  # a noul's option order
    noul_text: dict[Literal["true", "false"], Any] = {}  # the default descriptions of those options

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if (self.messages is None) == (self.prompt is None):
            raise ValueError("set either messages or prompt")
        if self.noul[0] == self.noul[1]:
            raise ValueError("noul must list true and false")
        return self


class _TemplateRejectionError(TemplateError):
    """Raised when a template calls `refuse()`."""


def _raise_rejection(message: str) -> NoReturn:
    raise _TemplateRejectionError(message)


def _to_json(value: Json, indent: int | None = None, compact: bool = False) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, separators=(",", ":") if compact else None)


def _to_html_safe_json(value: Json, **options: Any) -> str:
    return markers.unescape_markers(json.dumps(value, **options))


_environment = ImmutableSandboxedEnvironment(
    keep_trailing_newline=True, undefined=StrictUndefined, finalize=jinja.finalize_output
)
_environment.policies["json.dumps_function"] = _to_html_safe_json
_environment.filters.update(
    json=_to_json,
    describe=lambda value: value if isinstance(value, str) else _to_json(value),
    text=lambda value: value if isinstance(value, str) else _to_json(value, compact=True),
)
_environment.tests["matching"] = lambda value, pattern: isinstance(value, str) and bool(re.search(pattern, value))
_environment.globals.update(refuse=_raise_rejection, boundary=lambda: markers.BOUNDARY)


class ConfigTemplate:
    def __init__(self, name: str, spec: TemplateSpec, chat_template: str | None, tokenizer: Tokenizer) -> None:
        self._name = name
        self._spec = spec
        self._tokenizer = tokenizer
        self._state_template = self._compile_template(spec.state.text) if spec.state else None
        self._message_templates = [
            (message.role, self._compile_template(message.content)) for message in spec.messages or ()
        ]
        if spec.prompt is not None:
            self._prompt_template = self._compile_template(spec.prompt)
        elif chat_template:
            self._prompt_template = jinja.compile_template(chat_template, "the model")
        else:
            raise ModelError(f"{name} sets messages, but the model has no chat template; set prompt instead")
        sources = [spec.prompt or "", *(message.content for message in spec.messages or ())]
        used_variables = {
            name for source in sources for name in meta.find_undeclared_variables(_environment.parse(source))
        }
        if "state" not in used_variables and not (spec.state and "state_text" in used_variables):
            raise ModelError(f"the template of {name} never uses the state; add {{{{ state }}}} to it")

    def render_sample_suffix(self) -> str:
        """Return the end of a sample prompt, as the context in which to tokenize labels."""
        variables = {"state": "s", "state_text": "s", "questions": [], "labels_for": lambda _, count: LETTERS[:count]}
        return self._render_prompt(variables, _SAMPLE_QUESTION, LETTERS[:2])[-64:]

    def bind(self, request: Request, label_scheme: LabelScheme) -> Renderer:
        def get_label_texts(type: Any, count: int) -> list[str]:
            return [label.text for label in label_scheme.assign_labels(Question("", type, None, (Option(""),) * count))]

        state = render_leading_media(request) + as_text(request.state) if request.leading_media else request.state
        shared_variables = {"state": state, "state_text": self._render_state(state), "labels_for": get_label_texts}
        questions_by_id = {question.id: _to_request_question(question) for question in request.questions}

        def render_prompt(question: Question) -> str:
            # A template may read options only from `questions`, so that list must have this prompt's option order too.
            questions = [
                _to_request_question(question) if id == question.id else original
                for id, original in questions_by_id.items()
            ]
            labels = [label.text for label in label_scheme.assign_labels(question)]
            return self._render_prompt(shared_variables | {"questions": questions}, question, labels)

        return render_prompt

    def _render_state(self, state: Json) -> str | None:
        if self._state_template is None or self._spec.state is None:
            return None
        text = self._render_template(self._state_template, "state", {"state": state})
        check_state_length(text, self._spec.state.max_tokens, self._tokenizer)
        return text

    def _render_prompt(self, shared_variables: dict[str, Any], question: Question, labels: Sequence[str]) -> str:
        defaults: dict[Any, Json] = self._spec.noul_text if question.type == "noul" else {}
        options = []
        for index, (option, label) in enumerate(zip(question.options, labels, strict=False)):
            description = defaults.get(option.key) if option.description is None else option.description
            options.append({"label": label, "key": option.key, "description": description, "index": index})
        variables = shared_variables | {"question": _to_request_question(question), "options": options}
        param = f"questions.{truncate_key(markers.strip_markers(question.id))}"
        if self._spec.prompt is not None:
            return self._render_template(self._prompt_template, param, variables)
        vocabulary = self._tokenizer.vocabulary
        chat_variables = {
            "messages": [
                {"role": role, "content": self._render_template(template, param, variables)}
                for role, template in self._message_templates
            ],
            "add_generation_prompt": True,
            "enable_thinking": self._spec.thinking,
            "bos_token": vocabulary.bos,
            "eos_token": vocabulary.eos,
        }
        return self._render_template(self._prompt_template, param, chat_variables) + self._spec.reply

    def _render_template(self, template: Template, param: str, variables: dict[str, Any]) -> str:
        try:
            return jinja.render_template(template, **variables)
        except _TemplateRejectionError as rejection:
            reason = truncate_key(markers.strip_markers(str(rejection)))
            raise QuestionRejectedError(f"is rejected by this model's format: {reason}", param=param) from None
        except TemplateError as error:
            reason = truncate_key(markers.strip_markers(str(error)))
            raise QuestionRejectedError(f"the template of {self._name} failed: {reason}", param=param) from None

    def _compile_template(self, source: str) -> Template:
        try:
            return _environment.from_string(source)
        except (TemplateError, RecursionError) as error:
            raise ModelError(f"a template of {self._name} is not valid Jinja: {error}") from error


def _to_request_question(question: Question) -> dict[str, Any]:
    """Convert `question` to the JSON shape that a client sends. `given` lists the fields that are not null."""
    criteria: Json = {option.key: option.description for option in question.options}
    if question.type == "score":
        criteria = list(criteria.values())
    elif question.type == "noul":
        criteria = {key: description for key, description in criteria.items() if description is not None}
    fields = {"criteria": criteria or None, "instructions": question.instructions, "type": question.type}
    provided_fields = [name for name, value in fields.items() if value is not None]
    return fields | {"key": question.id, "criteria": criteria, "given": provided_fields}
