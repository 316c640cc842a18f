"""Renders turns with a model's chat template, into a prompt that ends where the answer text begins."""

import itertools
from typing import Any

from jinja2 import TemplateError

from jev_gguf.errors import ModelError, RequestError
from jev_gguf.formats import jinja
from jev_gguf.formats.thinking import AnswerStart, find_answer_start
from jev_gguf.formats.tokenizer import Tokenizer

type Turn = tuple[str, str]  # role, text


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._template = jinja.compile_template(source, "the model")
        self._tokenizer = tokenizer
        self._answer_start = AnswerStart({}, {})
        self._needs_content_parts = False  # whether `content` must be a list of parts; probe with a string first
        self._needs_content_parts = not self.can_render([("user", "first probe")])
        if not self.can_render([("user", "first probe")]):
            raise ModelError("the model's chat template does not render a user message; pass a --format file")
        self._answer_start = find_answer_start(self._render_messages, source)
        self._has_system_role = self.can_render([("system", "first probe"), ("user", "second probe")])

    def render(self, turns: list[Turn], prefill: str = "") -> str:
        """Render `turns`, and start the assistant turn with `prefill`."""
        vocabulary = self._tokenizer.vocabulary
        messages = [{"role": role, "content": content} for role, content in turns]
        text = self._render_messages(messages, {"add_generation_prompt": True, **self._answer_start.template_variables})
        if vocabulary.adds_bos and not text.startswith(vocabulary.bos):
            text = vocabulary.bos + text
        text += self._answer_start.get_suffix(text)
        if prefill:
            text += self.get_word_separator(text) + prefill
        return text

    def merge_system_turn(self, turns: list[Turn]) -> list[Turn]:
        """If the template has no system role, prepend the system text to the first user turn."""
        if self._has_system_role or turns[0][0] != "system":
            return turns
        return [*merge_turns([("user", turns[0][1]), turns[1]]), *turns[2:]]

    def can_render(self, turns: list[Turn]) -> bool:
        """Return whether the template accepts `turns` and outputs all of their text."""
        try:
            text = self.render(turns)
        except RequestError:
            return False
        # Some templates output the Python repr of a list of parts, which also contains the text.
        if self._needs_content_parts and "'type': 'text'" in text:
            return False
        return all(content.strip() in text for _, content in turns)

    def get_word_separator(self, text: str) -> str:
        """Return the separator between `text` and the next word: none after whitespace or a special token."""
        return "" if text[-1:].isspace() or self._tokenizer.ends_with_special_token(text) else " "

    def _render_messages(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        vocabulary = self._tokenizer.vocabulary
        if self._needs_content_parts:
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        try:
            return jinja.render_template(
                self._template,
                messages=messages,
                enable_thinking=False,
                bos_token=vocabulary.bos,
                eos_token=vocabulary.eos,
                **variables,
            )
        except TemplateError as error:
            raise RequestError(f"is rejected by the model's chat template: {error}", param="state") from None


def merge_turns(turns: list[Turn]) -> list[Turn]:
    """Merge consecutive turns that have the same role."""
    groups = itertools.groupby(turns, key=lambda turn: turn[0])
    return [(role, "\n\n".join(text for _, text in group)) for role, group in groups]
