"""The prompt format that OneJev was trained on (`qev-labels-v2`), reproduced byte for byte."""

from jev_gguf.errors import ModelError
from jev_gguf.formats.base import (
    DEFAULT_INSTRUCTIONS,
    LETTER_CODES,
    LETTERS,
    Format,
    Renderer,
    as_stripped_text,
    render_state,
)
from jev_gguf.formats.labels import find_labels
from jev_gguf.formats.tokenizer import Tokenizer
from jev_gguf.schema.request import Option, Question, Request

SYSTEM_PROMPT = (
    "Apply the question to the state. Choose exactly one of the listed options. "
    "Respond with only its uppercase letter, with no explanation or reasoning."
)
_MULTI_TOKEN_CODES = "BQ BZ CJ CQ CZ DQ DZ EJ EY FJ FQ FV FZ GJ GK GQ GZ HJ IY JF JG JH JL JN JQ"
LABELS = tuple(code for code in LETTER_CODES if code not in _MULTI_TOKEN_CODES.split())[:256]
_NOUL_OPTIONS = {
    "true": ("yes", "the statement is true / the answer is yes"),
    "false": ("no", "the statement is false / the answer is no"),
}
_PROMPT_SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


class OneJevFormat(Format):
    name = "onejev"

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not {"<|im_start|>", "<|im_end|>"} <= set(tokenizer.vocabulary.special):
            raise ModelError("the onejev format needs a Qwen vocabulary, which this model lacks; use --format chat")
        self.labels = find_labels(tokenizer, LABELS, require_all=True)

    def bind(self, request: Request) -> Renderer:
        state_block = render_state_block(render_state(request))
        prefix = f"<|im_start|>system\n{SYSTEM_PROMPT}<|im_end|>\n<|im_start|>user\n{state_block}\n\n"
        return lambda question: prefix + render_question_block(question, LABELS) + _PROMPT_SUFFIX

    def get_media_placeholder(self, *, video: bool) -> str:
        return f"<|vision_start|><|{'video' if video else 'image'}_pad|><|vision_end|>"


def render_state_block(state: str) -> str:
    return f"<state>\n{state}\n</state>"


def render_question_block(question: Question, labels: tuple[str, ...]) -> str:
    labels = labels[: len(question.options)]
    header = "Rate the state:" if question.type == "score" else "Question:"
    instructions = as_stripped_text(question.instructions) or DEFAULT_INSTRUCTIONS[question.type]
    lines = "\n".join(
        f"{label}. {_render_option(question, option)}" for label, option in zip(labels, question.options, strict=True)
    )
    noun = "letter" if len(labels) <= len(LETTERS) else "label"
    return f"{header} {instructions}\n\nOptions:\n{lines}\n\nAnswer with one {noun}: {', '.join(labels)}."


def _render_option(question: Question, option: Option) -> str:
    name, description = option.key, as_stripped_text(option.description)
    if question.type == "score":
        name = f"level {option.key}"
    elif question.type == "noul":
        name, default_description = _NOUL_OPTIONS[option.key]
        description = default_description if option.description is None else description
    return f"{name}: {description}" if description else name
