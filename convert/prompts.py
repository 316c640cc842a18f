"""Builds the prompts that `convert.record` runs in transformers to record reference answers.

OneJev's prompt format is reimplemented here, independently of the server, so that `jev-gguf verify` also checks the
server's implementation. The chat formats are defined by jev-gguf and have no external source, so they are imported.
"""

import json
import re
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np

from convert.random_model_tokenizer import LABELS
from jev_gguf.engine.prompt import TokenIds
from jev_gguf.formats.chat import ChatFormat
from jev_gguf.formats.chat_v1 import ChatV1Format
from jev_gguf.formats.tokenizer import Tokenizer
from jev_gguf.offline.fidelity.corpus import Body
from jev_gguf.schema import markers, systemone

# Maps a request to each question's prompt, with one placeholder token per image or video, and its label token ids.
type Prompter = Callable[[Body], dict[str, tuple[str, list[int]]]]

_SYSTEM_PROMPT = (
    "Apply the question to the state. Choose exactly one of the listed options. "
    "Respond with only its uppercase letter, with no explanation or reasoning."
)
_DEFAULT_INSTRUCTIONS = {
    "noul": "Is the statement true, or is the answer to the question yes?",
    "choice": "Which option applies to the state?",
    "score": "Which level describes the state?",
}


def _to_text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def _get_options(question: Body) -> dict[str, object]:
    criteria = question.get("criteria") or {}
    if question["type"] == "score":
        return {f"level {index}": level for index, level in enumerate(criteria)}
    if question["type"] == "choice":
        return dict(criteria)
    return {
        name: f"the statement is {key} / the answer is {name}" if criteria.get(key) is None else criteria[key]
        for name, key in (("yes", "true"), ("no", "false"))
    }


def _render_onejev_prompt(request: Body, question: Body) -> tuple[str, list[str]]:
    state = _to_text(request.get("state"))
    if request.get("media"):
        state = re.sub(r"<(image|video):\d+>", r"<|vision_start|><|\1_pad|><|vision_end|>", state)
    options = {name: _to_text(description).strip() for name, description in _get_options(question).items()}
    labels = LABELS[: len(options)]
    lines = "\n".join(
        f"{label}. {name}: {description}" if description else f"{label}. {name}"
        for label, (name, description) in zip(labels, options.items(), strict=True)
    )
    header = "Rate the state:" if question["type"] == "score" else "Question:"
    instructions = _to_text(question.get("instructions")).strip() or _DEFAULT_INSTRUCTIONS[question["type"]]
    answer_instruction = f"Answer with one {'letter' if len(labels) <= 26 else 'label'}: {', '.join(labels)}."
    user_text = f"<state>\n{state}\n</state>\n\n{header} {instructions}\n\nOptions:\n{lines}\n\n{answer_instruction}"
    turns = f"<|im_start|>system\n{_SYSTEM_PROMPT}<|im_end|>\n<|im_start|>user\n{user_text}<|im_end|>\n"
    return f"{turns}<|im_start|>assistant\n<think>\n\n</think>\n\n", labels


def create_onejev_prompter(tokenizer: Any) -> Prompter:
    def render_prompts(request: Body) -> dict[str, tuple[str, list[int]]]:
        rendered = {key: _render_onejev_prompt(request, question) for key, question in request["questions"].items()}
        return {key: (text, tokenizer.convert_tokens_to_ids(labels)) for key, (text, labels) in rendered.items()}

    return render_prompts


class _Vocabulary:
    """Adapts a transformers tokenizer to the `Vocabulary` protocol of `jev_gguf.formats.tokenizer`."""

    has_independent_words = False

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.size = len(tokenizer)
        self.special: list[str] = list(tokenizer.get_added_vocab())
        self.bos: str = tokenizer.bos_token or ""
        self.eos: str = tokenizer.eos_token or ""
        self.adds_bos: bool = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]

    def tokenize(self, text: str) -> TokenIds:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False), dtype=np.int64)


def create_chat_prompter(tokenizer: Any, format_name: str, template: str, placeholders: dict[str, str]) -> Prompter:
    """Return a `Prompter` for the chat `template`. `placeholders` maps "image" and "video" to placeholder tokens."""
    chat = ChatV1Format(ChatFormat(format_name, template, Tokenizer(_Vocabulary(tokenizer)), question_first=False))

    def render_prompts(body: Body) -> dict[str, tuple[str, list[int]]]:
        request = systemone.parse_request(body).request
        render, label_token_ids = chat.bind(request), list(chat.labels.tokens)
        media_placeholders = [placeholders[item["type"]] for item in body.get("media", [])]
        texts = [
            markers.MEDIA.sub(lambda match: media_placeholders[int(match[1])], render(question))
            for question in request.questions
        ]
        # The server's chat formats always normalize to NFC, whether or not the model's tokenizer does.
        texts = [unicodedata.normalize("NFC", text) for text in texts]
        return {
            question.id: (text, label_token_ids[: len(question.options)])
            for question, text in zip(request.questions, texts, strict=True)
        }

    return render_prompts
