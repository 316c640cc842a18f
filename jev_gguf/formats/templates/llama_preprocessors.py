"""Preprocessors that convert request values to template variables for some of llama.cpp's decision types."""

import json
import re
from collections.abc import Callable
from dataclasses import replace

from jev_gguf.formats.templates.state_limit import check_state_length
from jev_gguf.formats.templates.systemone import Preprocessor
from jev_gguf.formats.tokenizer import Tokenizer
from jev_gguf.schema import markers
from jev_gguf.schema.request import Json, Option, Question

H2O_MAX_STATE_TOKENS = 32000
_CONTROL_TOKEN_TEXT = re.compile(r"<\|([A-Za-z0-9_]+)\|>")


class NullableStatePreprocessor(Preprocessor):
    def prepare_state(self, state: Json) -> Json:
        return state


class SortedKeysPreprocessor(Preprocessor):
    def prepare_state(self, state: Json) -> Json:
        return _sort_keys(super().prepare_state(state))

    def prepare_question(self, question: Question) -> Question:
        return _transform_question(super().prepare_question(question), _sort_keys)


class KevPreprocessor(Preprocessor):
    """Converts every value to indented, YAML-like text, and rewrites `<|name|>` so that it is not a control token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._escape_special_tokens = tokenizer.escape_special_tokens

    def prepare_state(self, state: Json) -> Json:
        return self._to_text(state)

    def prepare_question(self, question: Question) -> Question:
        question = _transform_question(super().prepare_question(question), self._to_text)
        options = tuple(replace(option, key=self._to_text(option.key)) for option in question.options)
        return replace(question, options=options)

    def _to_text(self, value: Json) -> str:
        outline = _render_outline(value, 0).replace(markers.LITERAL, "")
        return self._escape_special_tokens(_CONTROL_TOKEN_TEXT.sub(r"<¦\1¦>", outline))


class H2oPreprocessor(Preprocessor):
    """Converts every value to text, with a different JSON style per field, and escapes special tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        longest_first = sorted(tokenizer.vocabulary.special, key=len, reverse=True)
        self._special_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def prepare_state(self, state: Json) -> Json:
        text = self._to_text(super().prepare_state(state), separators=(",", ":"), ensure_ascii=False)
        check_state_length(text, H2O_MAX_STATE_TOKENS, self._tokenizer)
        return text

    def prepare_question(self, question: Question) -> Question:
        instructions = "" if question.instructions is None else self._to_text(question.instructions, indent=1).lstrip()
        options = []
        for option in question.options:
            has_description = option.description is not None or question.type == "score"
            description = self._to_text(option.description, ensure_ascii=False) if has_description else None
            options.append(Option(self._to_text(option.key), description))
        # The model was trained on whitespace-stripped turns, so strip the last option's text, which ends the turn.
        # For a choice option without a description, that text is its key.
        last_option = options[-1]
        ends_with_key = last_option.description is None and question.type == "choice"
        last_text = last_option.key if ends_with_key else last_option.description
        if last_text and last_text != last_text.rstrip():
            options[-1] = Option(last_option.key, last_text.rstrip() or " ")
        return replace(question, instructions=instructions, options=tuple(options))

    def _to_text(self, value: Json, **json_options: Json) -> str:
        text = value if isinstance(value, str) else markers.unescape_markers(json.dumps(value, **json_options))
        text = self._special_pattern.sub(_escape_angle_brackets, text.replace(markers.LITERAL, ""))
        return self._tokenizer.escape_special_tokens(text)


def _escape_angle_brackets(match: re.Match[str]) -> str:
    return match[0].replace("<", "\\u003c").replace(">", "\\u003e")


def _transform_question(question: Question, transform: Callable[[Json], Json]) -> Question:
    options = [
        option if option.description is None else Option(option.key, transform(option.description))
        for option in question.options
    ]
    return replace(question, instructions=transform(question.instructions), options=tuple(options))


def _sort_keys(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _sort_keys(value[key]) for key in sorted(value, key=markers.strip_markers)}
    return [_sort_keys(item) for item in value] if isinstance(value, list | tuple) else value


def _render_outline(value: Json, depth: int) -> str:
    indent = "  " * depth
    if isinstance(value, list | tuple):
        items = (_render_outline(item, depth + 1).lstrip(" \t\n\r") for item in value)
        return "\n".join(f"{indent}- {item}" for item in items)
    if not isinstance(value, dict):
        return "" if value is None else str(value)
    lines = []
    for key, item in value.items():
        separator = ":\n" if isinstance(item, dict | list | tuple) else ": "
        lines.append(indent + key + separator + _render_outline(item, depth + 1))
    return "\n".join(lines)
