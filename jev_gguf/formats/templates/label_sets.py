"""Assigns a label to each option, and maps each label to its token ids."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jev_gguf.formats.base import DEFAULT_INSTRUCTIONS, Labels
from jev_gguf.schema.answers import Floats
from jev_gguf.schema.request import Question


class Label(NamedTuple):
    text: str
    rows: list[int]  # the indices of its token variants, such as "A" and " A", in `LabelScheme.output_labels`


class LabelScheme(Protocol):
    @property
    def output_labels(self) -> Labels:
        """All tokens whose logits are read."""

    def get_max_options(self, type: str) -> int:
        """Return the maximum number of options that can be labeled in a question of type `type`."""

    def assign_labels(self, ordered_question: Question) -> Sequence[Label]: ...

    def combine_logits(self, variant_logits: Floats) -> float:
        """Combine the logits of a label's variants, such as "A" and " A", into one."""


class LabelTable:
    """Collects the token ids whose logits are read. Adding a label again returns the existing `Label`."""

    def __init__(self) -> None:
        self._labels: dict[str, Label] = {}
        self._texts: list[str] = []
        self._token_ids: list[int] = []

    @property
    def output_labels(self) -> Labels:
        return Labels(tuple(self._texts), tuple(self._token_ids))

    def add(self, text: str, token_ids: Sequence[int]) -> Label:
        if text not in self._labels:
            first_row = len(self._token_ids)
            self._labels[text] = Label(text, list(range(first_row, first_row + len(token_ids))))
            self._texts += [text] * len(token_ids)
            self._token_ids += token_ids
        return self._labels[text]


class Tier(NamedTuple):
    """The labels for questions with up to `max_options` options."""

    max_options: int
    labels: Sequence[Label]


class LabelSets:
    """Assigns labels by option index. The label set depends only on the question's type and option count."""

    def __init__(self, output_labels: Labels, tiers: Mapping[str, Sequence[Tier]]) -> None:
        self.output_labels = output_labels
        self._tiers = tiers

    @classmethod
    def from_single_set(cls, texts: Iterable[str], token_ids: Iterable[int]) -> LabelSets:
        """Create one label set for all questions, with one token per label."""
        output_labels = Labels(tuple(texts), tuple(token_ids))
        labels = [Label(text, [row]) for row, text in enumerate(output_labels.texts)]
        return cls(output_labels, dict.fromkeys(DEFAULT_INSTRUCTIONS, (Tier(len(labels), labels),)))

    def get_max_options(self, type: str) -> int:
        for tier in self._tiers[type][:-1]:
            if len(tier.labels) < tier.max_options:
                return len(tier.labels)
        last_tier = self._tiers[type][-1]
        return min(last_tier.max_options, len(last_tier.labels))

    def assign_labels(self, ordered_question: Question) -> Sequence[Label]:
        return self.get_labels(ordered_question.type, len(ordered_question.options))

    def get_labels(self, type: str, option_count: int) -> Sequence[Label]:
        tiers = self._tiers[type]
        return next((tier for tier in tiers if option_count <= tier.max_options), tiers[-1]).labels[:option_count]

    def combine_logits(self, variant_logits: Floats) -> float:
        return float(np.logaddexp.reduce(variant_logits))
