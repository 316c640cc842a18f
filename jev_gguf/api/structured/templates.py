"""Renders answers as output text, split into `Token`s for `logprobs`.

A `Token` is a complete value or a fragment of JSON syntax, not a token of the model's vocabulary.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from jev_gguf.schema.answers import Answer, Decision

type Answers = Mapping[str, Answer]  # by question id
_ZERO_PROBABILITY_LOGPROB = -9999.0  # OpenAI's logprob for a probability of 0, because JSON has no infinity


class Token(NamedTuple):
    text: str
    logprob: float = 0.0
    alternatives: Sequence[Token] = ()  # the other candidates for this position, by descending probability


class OutputTemplate(Protocol):
    def render(self, answers: Answers) -> Iterator[Token]: ...


@dataclass(frozen=True)
class ConstantTemplate:
    text: str

    def render(self, answers: Answers) -> Iterator[Token]:
        yield Token(self.text)


@dataclass(frozen=True)
class ScalarTemplate:
    """Renders the text of a question's most probable option."""

    question_id: str
    texts: Sequence[str]

    def render(self, answers: Answers) -> Iterator[Token]:
        options = sorted(
            zip(self.texts, answers[self.question_id].exact_probabilities, strict=True), key=lambda option: -option[1]
        )
        best, *alternatives = (Token(text, _to_logprob(probability)) for text, probability in options)
        yield best._replace(alternatives=alternatives)


@dataclass(frozen=True)
class ArrayTemplate:
    """Renders an array of enum values, each of which has a yes/no question.

    It contains the most probable values: as many as were answered yes, clamped to `min_items` and `max_items`.
    """

    texts: Mapping[str, str]  # by question id: the value as JSON
    min_items: int
    max_items: int
    nullable: bool  # whether to render null if no question is answered yes

    def render(self, answers: Answers) -> Iterator[Token]:
        yes_count = sum(answers[question_id].best_index == 0 for question_id in self.texts)
        is_null = self.nullable and not yes_count
        selected_count = 0 if is_null else min(max(yes_count, self.min_items), self.max_items)
        ranked_ids = sorted(self.texts, key=lambda question_id: -answers[question_id].exact_probabilities[0])
        selected_ids, omitted_ids = set(ranked_ids[:selected_count]), ranked_ids[selected_count:]
        omitted_logprob = sum(
            (_to_logprob(answers[question_id].exact_probabilities[1]) for question_id in omitted_ids), 0.0
        )
        if is_null:
            yield Token("null", omitted_logprob)
            return
        yield Token("[")
        for index, question_id in enumerate(question_id for question_id in self.texts if question_id in selected_ids):
            if index:
                yield Token(",")
            yield Token(self.texts[question_id], _to_logprob(answers[question_id].exact_probabilities[0]))
        yield Token("]", omitted_logprob)


@dataclass(frozen=True)
class ObjectTemplate:
    fields: Mapping[str, OutputTemplate]
    presence_question_id: str | None  # the yes/no question that selects the object or null; None if it is not nullable

    def render(self, answers: Answers) -> Iterator[Token]:
        start_template = (
            ConstantTemplate("{")
            if self.presence_question_id is None
            else ScalarTemplate(self.presence_question_id, ("{", "null"))
        )
        (start_token,) = start_template.render(answers)
        yield start_token
        if start_token.text == "null":
            return
        for index, (name, field) in enumerate(self.fields.items()):
            yield Token(f"{',' if index else ''}{to_json(name)}:")
            yield from field.render(answers)
        yield Token("}")


class RenderedOutput:
    def __init__(self, template: OutputTemplate, decision: Decision) -> None:
        self._tokens = list(template.render({answer.question.id: answer for answer in decision.answers}))
        self.text = "".join(token.text for token in self._tokens)

    def build_logprobs(self, top_logprobs: int) -> list[dict[str, Any]]:
        """Return the tokens in OpenAI's logprobs format, each with its `top_logprobs` most probable candidates."""
        entries = []
        for token in self._tokens:
            top_entries = [_format_logprob(candidate) for candidate in (token, *token.alternatives)[:top_logprobs]]
            entries.append(_format_logprob(token) | {"top_logprobs": top_entries})
        return entries


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _format_logprob(token: Token) -> dict[str, Any]:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}


def _to_logprob(probability: float) -> float:
    return math.log(probability) if probability > 0 else _ZERO_PROBABILITY_LOGPROB
