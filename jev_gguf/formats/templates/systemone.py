"""Renders a GGUF's `systemone` template, or a --format file's template, with llama-server's template variables."""

import dataclasses
from typing import Any

from jinja2 import TemplateError

from jev_gguf.errors import ModelError, RequestError
from jev_gguf.formats import jinja
from jev_gguf.formats.base import DEFAULT_INSTRUCTIONS, Renderer, as_text
from jev_gguf.formats.templates.label_sets import LabelScheme
from jev_gguf.gguf_header import Header
from jev_gguf.schema import markers
from jev_gguf.schema.request import Json, Question, Request


class Preprocessor:
    """Converts request values to template variables. This base class only replaces null values with defaults."""

    def prepare_state(self, state: Json) -> Json:
        return "" if state is None else state

    def prepare_question(self, question: Question) -> Question:
        if question.instructions is None:
            return dataclasses.replace(question, instructions=DEFAULT_INSTRUCTIONS[question.type])
        return question


class SystemOneTemplate:
    def __init__(self, name: str, source: str, preprocessor: Preprocessor, *, bos: str, yes_first: bool) -> None:
        self._name = name
        self._preprocessor = preprocessor
        self._bos = bos
        self._yes_first = yes_first
        self._template = jinja.compile_template(source, name)
        self._used_variables = jinja.find_variables(source)
        if "state" not in self._used_variables:
            raise ModelError(f"the template of {name} never uses the state; add {{{{ state }}}} to it")

    def bind(self, request: Request, label_scheme: LabelScheme) -> Renderer:
        images = [markers.make_media_marker(index) for index in request.leading_media]
        state = request.state
        if "images" in self._used_variables:
            state = _extract_media_parts(state, images)
        elif images:
            state = "".join(images) + as_text(state)
        state = self._preprocessor.prepare_state(state)
        variables_by_id = {}
        if "questions" in self._used_variables:
            for question in request.questions:
                is_reversed = question.type == "noul" and not self._yes_first
                options = question.options[::-1] if is_reversed else question.options
                variables_by_id[question.id] = self._build_question_variables(
                    dataclasses.replace(question, options=options), label_scheme
                )

        def render_prompt(question: Question) -> str:
            question_variables = self._build_question_variables(question, label_scheme)
            # A template may read options only from `questions`, so that list must have this prompt's option order too.
            questions = [
                question_variables if id == question.id else variables for id, variables in variables_by_id.items()
            ]
            try:
                text = jinja.render_template(
                    self._template, **question_variables, state=state, images=images, questions=questions
                )
            except TemplateError as error:
                raise RequestError(f"the template of {self._name} failed: {error}", param="questions") from None
            return text if text.startswith(self._bos) else self._bos + text

        return render_prompt

    def _build_question_variables(self, question: Question, label_scheme: LabelScheme) -> dict[str, Any]:
        labels = label_scheme.assign_labels(question)
        question = self._preprocessor.prepare_question(question)
        options = [
            {"key": option.key, "description": option.description, "label": label.text}
            for option, label in zip(question.options, labels, strict=False)
        ]
        return {"id": question.id, "type": question.type, "instructions": question.instructions, "options": options}


def get_systemone_template(header: Header) -> str:
    source = header.fields.get("tokenizer.chat_template.systemone")
    if source is None:
        raise ModelError(f"{header.path.name} has no 'systemone' template; pass a --format file with its prompt")
    return str(source)


def _extract_media_parts(state: Json, images: list[str]) -> Json:
    """Move the media parts of chat messages to the end of `images`, as llama-server does."""
    if isinstance(state, dict) and isinstance(state.get("messages"), list):
        return {**state, "messages": _extract_media_parts(state["messages"], images)}
    if not isinstance(state, list):
        return state
    messages = []
    for message in state:
        parts = message.get("content") if isinstance(message, dict) else None
        if isinstance(parts, list):
            media_parts = [part for part in parts if isinstance(part, str) and markers.MEDIA.fullmatch(part)]
            images += media_parts
            message = {**message, "content": [part for part in parts if part not in media_parts]}
        messages.append(message)
    return messages
