"""The `Format` base class of all prompt formats, and the labels, default instructions and rendering that they share."""

import json
import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jev_gguf.engine.prompt import Embeddings
from jev_gguf.errors import RequestError
from jev_gguf.schema import markers
from jev_gguf.schema.answers import Floats
from jev_gguf.schema.calibration import Calibration
from jev_gguf.schema.request import Json, Question, Request

LETTERS = tuple(string.ascii_uppercase)
LETTER_CODES = (*LETTERS, *(first + second for first in LETTERS for second in LETTERS))
DEFAULT_INSTRUCTIONS = {
    "noul": "Is the statement true, or is the answer to the question yes?",
    "choice": "Which option applies to the state?",
    "score": "Which level describes the state?",
}

# Renders the complete prompt for one question of a request, whose options are already in prompt order.
type Renderer = Callable[[Question], str]


class QuestionRejectedError(RequestError):
    """The model's template rejects a question, or fails to render it."""


@dataclass(frozen=True)
class Labels:
    """The token ids whose logits are read, and the label text of each."""

    texts: tuple[str, ...]
    tokens: tuple[int, ...]


class Format(ABC):
    """A prompt format: renders each question as a prompt, and converts the model's output to option logits."""

    name: str
    labels: Labels
    yes_first = True  # whether a noul (yes/no question) lists its yes option first
    question_first = False  # whether the question precedes the state in the prompt
    is_reranker = False  # a reranker supports only rerank requests
    revision: str | None = None  # hashed into fingerprints, for changes that `render_sample_prompts` does not reveal
    max_tokens: int | None = None  # the maximum prompt length
    head_rows: Embeddings | None = None  # one row per entry of `labels`, replacing the LM head's rows
    softcap = True  # whether the model's logit soft cap applies to the label logits
    # If set, embeddings are read instead of logits: at the last token, and at each occurrence of this token id.
    option_end_token_id: int | None = None

    @property
    def max_options(self) -> int:
        return len(self.labels.tokens)

    def get_max_options(self, type: str) -> int:
        """Return the maximum option count for question type `type`, or 0 if the model does not support the type."""
        return self.max_options

    @abstractmethod
    def bind(self, request: Request) -> Renderer:
        """Return a function that renders the prompt for each question of `request`."""

    def get_option_orders(self, question: Question, order: Sequence[int]) -> list[Sequence[int]]:
        """Return the option order of each prompt needed to score `question` once in `order`."""
        return [order]

    def compute_option_logits(self, ordered_question: Question, outputs: Sequence[Embeddings]) -> Floats:
        """Return one logit per option, in prompt order. `outputs` holds the logits of `labels` for each prompt."""
        return outputs[0][: len(ordered_question.options)].astype(np.float64)

    def get_calibration(self, *, media: bool) -> Calibration:
        """Return the format's default temperatures, which a calibration file overrides."""
        return Calibration()

    def get_media_placeholder(self, *, video: bool) -> str:
        """Return the text that represents an image or a video in a debug prompt."""
        return "<__media__>"


def as_text(value: Json) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def as_stripped_text(value: Json) -> str:
    return as_text(value).strip()


def render_leading_media(request: Request) -> str:
    return "".join(map(markers.make_media_marker, request.leading_media))


def render_state(request: Request) -> str:
    return render_leading_media(request) + as_text(request.state)
