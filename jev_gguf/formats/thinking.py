"""Makes a chat prompt end where the answer text begins, not inside a reasoning block or before an optional one.

Reasoning markers vary too much between models to enumerate, so they are inferred by rendering a complete answer:

    generation prompt:  <assistant><plan>
    complete answer:    <assistant><plan>REASONING</plan><reply>ANSWER
    suffix to append:                             </plan><reply>
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jev_gguf.errors import ModelError, RequestError

# Template variables, other than `enable_thinking`, that disable reasoning in some models.
_DISABLE_REASONING_VARIABLES = {
    "thinking": False,
    "reasoning": False,
    "thinking_mode": "disabled",
    "thinking_budget": 0,
}
# The message fields from which different templates read the reasoning text.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_QUESTION_PROBE, _REASONING_PROBE, _ANSWER_PROBE = "first probe", "second probe", "third probe"

_THINK_CLOSING_TAGS = {"<think>\n": "\n</think>\n\n", "<think>": "\n\n</think>\n\n"}
_HARMONY_START, _HARMONY_FINAL = "<|start|>assistant", "<|channel|>final<|message|>"

_SEGMENT = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|[^\s<\[][^\n<\[]*")  # a marker, or the text between markers
_SEPARATORS = ("<|sep|>", "<|message|>")  # markers that only terminate a role or channel name
_REASONING_WORD = re.compile(r"think|thought|reason|analy", re.IGNORECASE)
_CLOSING_WORD = re.compile(r"/|(?<![a-z])(?:end|close|stop|off|no)", re.IGNORECASE)

# Renders messages whose `content` is a string, with template variables. Raises RequestError if the template fails.
type MessageRenderer = Callable[[list[dict[str, str]], dict[str, Any]], str]


@dataclass(frozen=True)
class AnswerStart:
    """The template variables and the appended text that make a prompt end where the answer begins."""

    template_variables: dict[str, Any]  # the values that disable reasoning
    suffixes: dict[str, str]  # the text to append, keyed by the prompt's ending, which can vary between prompts

    def get_suffix(self, prompt: str) -> str:
        return next((suffix for ending, suffix in self.suffixes.items() if prompt.endswith(ending)), "")


def find_answer_start(render: MessageRenderer, source: str) -> AnswerStart:
    """Derive the `AnswerStart` of the chat template `source`, by rendering probe conversations with `render`."""
    template_variables: dict[str, Any] = {}

    def render_after_question(*later_messages: dict[str, str], **extra_variables: Any) -> str | None:
        """Return the rendered text that follows the user's question, or None if the template fails."""
        variables = {"add_generation_prompt": not later_messages, **template_variables, **extra_variables}
        try:
            text = render([{"role": "user", "content": _QUESTION_PROBE}, *later_messages], variables)
        except RequestError:
            return None
        return text.rpartition(_QUESTION_PROBE)[2]

    ending = render_after_question() or ""  # the end of the user turn, and the generation prompt
    for name, value in _DISABLE_REASONING_VARIABLES.items():
        # Set a variable only if it changes the ending, as a template may use the same name for another purpose.
        new_ending = render_after_question(**{name: value}) if name in source else None
        if new_ending is not None and new_ending != ending:
            template_variables[name], ending = value, new_ending

    answer = {"role": "assistant", "content": _ANSWER_PROBE}
    # Append a user turn: some templates add an empty reasoning block to the last answer even in a non-reasoning model.
    without_reasoning = render_after_question(answer, {"role": "user", "content": "."}) or ""
    with_reasoning = render_after_question(answer | dict.fromkeys(_REASONING_FIELDS, _REASONING_PROBE)) or ""
    answer_prefix = _get_text_before_answer(without_reasoning)
    suffix = _find_reasoning_suffix(ending, with_reasoning) or _get_text_after_prefix(ending, answer_prefix)
    if ending.endswith(_HARMONY_START) and (not suffix or "<|channel|>" in source):
        suffix = _HARMONY_FINAL  # early Harmony templates omit the channel from a complete answer
    suffixes = dict(_THINK_CLOSING_TAGS)
    last_segment_start = max((match.start() for match in _SEGMENT.finditer(ending)), default=0)
    suffixes.setdefault(ending[last_segment_start:], suffix or _derive_closing_marker(ending, source))
    return AnswerStart(template_variables, suffixes)


def _get_text_before_answer(rendered_answer: str) -> str:
    return rendered_answer.partition(_ANSWER_PROBE)[0] if _ANSWER_PROBE in rendered_answer else ""


def _get_text_after_prefix(prefix: str, text: str) -> str:
    """Return the rest of `text` after `prefix`, or "" if `prefix` does not match or only whitespace follows it."""
    rest = text[len(prefix) :]
    return rest if text.startswith(prefix) and rest.strip() else ""


def _find_reasoning_suffix(ending: str, rendered_answer: str) -> str:
    """Return the text to append to `ending` to reach the answer, or "" if `ending` opens no reasoning block."""
    text_before_reasoning, _, closing_text = _get_text_before_answer(rendered_answer).partition(_REASONING_PROBE)
    text_before_reasoning = text_before_reasoning.rstrip()
    closing_marker = _SEGMENT.search(closing_text)
    if not closing_marker or not ending.startswith(text_before_reasoning):
        return ""
    closing_offset = ending.find(closing_marker[0], len(text_before_reasoning))
    if closing_offset < 0:
        return closing_text
    return _get_text_after_prefix(ending[closing_offset:], closing_text[closing_marker.start() :])


def _derive_closing_marker(ending: str, source: str) -> str:
    """Return the closing marker for a reasoning block that `ending` opens, derived from its opening marker, or ""."""
    segments = [segment for segment in _SEGMENT.findall(ending) if segment not in _SEPARATORS]
    markers = [segment for segment in segments if segment.startswith(("<", "["))]
    candidates = markers[-1:] + segments[-1:]  # reasoning text may follow the last marker
    opening_markers = [
        segment for segment in candidates if _REASONING_WORD.search(segment) and not _CLOSING_WORD.search(segment)
    ]
    if not opening_markers:
        return ""
    opening_marker = opening_markers[0]
    if re.fullmatch(r"<\w[^<>]*>|\[\w+\]", opening_marker):
        return f"{opening_marker[0]}/{opening_marker[1:]}"
    if "[BEGIN FINAL RESPONSE]" in source:  # Apriel
        return "\n[BEGIN FINAL RESPONSE]\n"
    raise ModelError(
        f"the model's chat template opens a reasoning block with {opening_marker!r} and has no known closing marker, "
        "so label logits would be read inside the block; pass a --format file that closes it"
    )
