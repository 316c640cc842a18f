"""`FormatDefinition`, a prompt format from a file or GGUF metadata, and `TemplateFormat`, which implements it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from jev_gguf.engine.prompt import Embeddings
from jev_gguf.formats.base import DEFAULT_INSTRUCTIONS, Format, Renderer
from jev_gguf.formats.templates.label_sets import LabelScheme
from jev_gguf.schema import limits
from jev_gguf.schema.answers import Floats
from jev_gguf.schema.calibration import Calibration
from jev_gguf.schema.request import Question, Request


class DecisionTemplate(Protocol):
    def bind(self, request: Request, label_scheme: LabelScheme) -> Renderer: ...


@dataclass(frozen=True, kw_only=True)
class FormatDefinition:
    name: str
    template: DecisionTemplate
    label_scheme: LabelScheme
    yes_first: bool
    calibration: Calibration
    media_temperature: float | None = None  # replaces `calibration` for a request with media
    score_bias: Mapping[int, Sequence[float]] = field(default_factory=dict)  # per-level logit offsets, by level count
    types: Sequence[str] = tuple(DEFAULT_INSTRUCTIONS)  # the supported question types
    max_options: int = limits.MAX_OPTIONS
    max_tokens: int | None = None
    head_rows: Embeddings | None = None  # a classifier head that replaces the LM head
    softcap: bool = True
    revision: str | None = None


class TemplateFormat(Format):
    def __init__(self, definition: FormatDefinition) -> None:
        self.definition = definition
        self.name = definition.name
        self.labels = definition.label_scheme.output_labels
        self.yes_first = definition.yes_first
        self.max_tokens = definition.max_tokens
        self.head_rows = definition.head_rows
        self.softcap = definition.softcap
        self.revision = definition.revision

    @property
    def max_options(self) -> int:
        return self.get_max_options("choice")

    def get_max_options(self, type: str) -> int:
        if type not in self.definition.types:
            return 0
        return min(self.definition.label_scheme.get_max_options(type), self.definition.max_options)

    def get_calibration(self, *, media: bool) -> Calibration:
        if media and self.definition.media_temperature:
            return Calibration(dict.fromkeys(DEFAULT_INSTRUCTIONS, self.definition.media_temperature))
        return self.definition.calibration

    def bind(self, request: Request) -> Renderer:
        return self.definition.template.bind(request, self.definition.label_scheme)

    def compute_option_logits(self, ordered_question: Question, outputs: Sequence[Embeddings]) -> Floats:
        label_scheme = self.definition.label_scheme
        token_logits = outputs[0].astype(np.float64)
        labels = label_scheme.assign_labels(ordered_question)
        logits = np.array([label_scheme.combine_logits(token_logits[label.rows]) for label in labels])
        bias = self.definition.score_bias.get(len(logits))
        if ordered_question.type == "score" and bias:
            logits += [bias[int(level.key)] for level in ordered_question.options]
        return logits
