"""The prompt format for any instruct model: its chat template renders a prompt that is answered with an option letter.

A conversation in the state is serialized as JSON, like any other value. Its system prompt therefore never instructs
the model, and appending a message or a tool call preserves the prompt prefix.
"""

from collections.abc import Callable
from dataclasses import dataclass

from jev_gguf.formats import onejev
from jev_gguf.formats.base import DEFAULT_INSTRUCTIONS, LETTER_CODES, Format, Renderer, as_stripped_text, render_state
from jev_gguf.formats.chat_template import ChatTemplate, Turn
from jev_gguf.formats.labels import find_labels
from jev_gguf.formats.tokenizer import Tokenizer
from jev_gguf.schema.request import Question, Request


@dataclass(frozen=True)
class PromptTemplate:
    system: str | None
    render_state: Callable[[str], str]
    render_question: Callable[[Question, tuple[str, ...]], str]
    separator: str
    prefill: str  # prefilled at the start of the assistant turn


def _render_plain_question(question: Question, labels: tuple[str, ...]) -> str:
    lines = []
    for label, option in zip(labels, question.options, strict=False):
        name, description = option.key, as_stripped_text(option.description)
        if question.type == "noul":
            name = "yes" if option.key == "true" else "no"
        elif question.type == "score":
            name, description = description or f"level {option.key}", ""
        lines.append(f"{label}. {name}: {description}\n" if description else f"{label}. {name}\n")
    instructions = as_stripped_text(question.instructions) or DEFAULT_INSTRUCTIONS[question.type]
    return f"Question: {instructions}\nChoices:\n{''.join(lines)}Answer with the letter."


PROMPT_TEMPLATES = {
    "chat": PromptTemplate(onejev.SYSTEM_PROMPT, onejev.render_state_block, onejev.render_question_block, "\n\n", ""),
    # A model of a few hundred million parameters is at chance accuracy with "chat", and usable with "plain".
    "plain": PromptTemplate(None, str, _render_plain_question, "\n", "Answer:"),
}


class ChatFormat(Format):
    revision = "quoted conversations"  # an opaque tag that is hashed into fingerprints

    def __init__(self, name: str, template_source: str, tokenizer: Tokenizer, *, question_first: bool) -> None:
        self.name = name
        self.question_first = question_first
        self.prompt_template = PROMPT_TEMPLATES[name]
        self.system_turns: list[Turn] = [("system", self.prompt_template.system)] if self.prompt_template.system else []
        self.chat_template = ChatTemplate(template_source, tokenizer)
        prompt_suffix = self.chat_template.render([("user", ".")], self.prompt_template.prefill)[-64:]
        separator = self.chat_template.get_word_separator(prompt_suffix)
        self.labels = find_labels(tokenizer, LETTER_CODES, context=prompt_suffix, prefix=separator, require_all=False)

    def bind(self, request: Request) -> Renderer:
        prompt_template = self.prompt_template
        state = prompt_template.render_state(render_state(request))

        def render_prompt(question: Question) -> str:
            question_text = prompt_template.render_question(question, self.labels.texts)
            parts = (question_text, state) if self.question_first else (state, question_text)
            turns = [*self.system_turns, ("user", prompt_template.separator.join(part for part in parts if part))]
            return self.chat_template.render(self.chat_template.merge_system_turn(turns), prompt_template.prefill)

        return render_prompt
