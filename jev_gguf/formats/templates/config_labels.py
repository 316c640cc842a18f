"""Resolves the labels of a decision_config.json to token ids."""

import functools
from collections.abc import Callable, Iterator
from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from jev_gguf.errors import ModelError
from jev_gguf.formats.base import LETTER_CODES, LETTERS
from jev_gguf.formats.templates.label_sets import Label, LabelSets, LabelTable, Tier
from jev_gguf.formats.tokenizer import Tokenizer
from jev_gguf.schema.request import QuestionType

# A classifier head in a sidecar file has a row per label, although a question has at most 255 options.
_MAX_LABELS = 256
_ROW_ORDER: tuple[QuestionType, ...] = ("choice", "noul", "score")  # the order of each type's label rows in that head
_NAMED_SETS = {"A-Z+": LETTER_CODES, "A-Z": LETTERS, "pairs": LETTER_CODES[len(LETTERS) :]}

LabelSet = Literal["A-Z+", "A-Z", "pairs"] | Annotated[list[str], Field(min_length=2)]


class TierSpec(BaseModel):
    """The labels for questions with at most `upto` options."""

    upto: PositiveInt = _MAX_LABELS
    labels: LabelSet


Tiers = LabelSet | Annotated[list[TierSpec], Field(min_length=1)]


class LabelSpec(BaseModel):
    labels: Tiers | dict[QuestionType | Literal["default"], Tiers] = "A-Z+"
    label_ids: list[NonNegativeInt] | None = None
    label_tokens: Literal["standalone"] | None = None  # "standalone" tokenizes labels without the preceding prompt
    label_forms: list[str] = []  # patterns for a label's variants, such as " {label}"


def build_label_sets(spec: LabelSpec, tokenizer: Tokenizer, get_prompt_suffix: Callable[[], str]) -> LabelSets:
    """Resolve `spec` to label sets. Labels are tokenized after `get_prompt_suffix()`, the end of a sample prompt."""
    if spec.label_ids is not None:
        return _build_from_label_ids(spec.labels, spec.label_ids, tokenizer)
    get_token_ids = functools.cache(_LabelTokenizer(spec, tokenizer, get_prompt_suffix).get_token_ids)
    table = LabelTable()

    def iter_usable_labels(labels: LabelSet) -> Iterator[Label]:
        used_token_ids: set[int] = set()
        label_count = 0
        for text in _NAMED_SETS[labels] if isinstance(labels, str) else labels:
            token_ids = get_token_ids(text)
            if token_ids and token_ids[0] not in used_token_ids:
                used_token_ids.update(token_ids)
                label_count += 1
                yield table.add(text, token_ids)
            elif not isinstance(labels, str) or text in LETTERS:  # only a named set's two-letter labels are optional
                raise ModelError(f"the label {text!r} is not one distinct token in this model; check its --format")
            if label_count == _MAX_LABELS:
                return

    tiers: dict[str, list[Tier]] = {}
    for type in _ROW_ORDER:
        tiers[type] = [Tier(tier.upto, list(iter_usable_labels(tier.labels))) for tier in _get_tier_specs(spec, type)]
    return LabelSets(table.output_labels, tiers)


def _get_tier_specs(spec: LabelSpec, type: QuestionType) -> list[TierSpec]:
    labels = spec.labels
    if isinstance(labels, dict):
        labels = labels.get(type, labels.get("default", "A-Z+"))
    tiers = [tier for tier in labels if isinstance(tier, TierSpec)]
    return tiers or [TierSpec.model_validate({"labels": labels})]


def _build_from_label_ids(labels: object, token_ids: list[int], tokenizer: Tokenizer) -> LabelSets:
    texts = [text for text in labels if isinstance(text, str)] if isinstance(labels, list) else []
    if len(texts) != len(token_ids) or len(set(token_ids)) < max(2, len(token_ids)):
        raise ModelError("label_ids must list a different token for each entry of labels, which must be strings")
    if max(token_ids) >= tokenizer.vocabulary.size:
        raise ModelError(f"label_ids has the token {max(token_ids)}, which this model lacks; check its --format")
    return LabelSets.from_single_set(texts, token_ids)


class _LabelTokenizer:
    def __init__(self, spec: LabelSpec, tokenizer: Tokenizer, get_prompt_suffix: Callable[[], str]) -> None:
        self._variant_patterns = spec.label_forms
        self._tokenize = tokenizer.tokenize
        is_standalone = spec.label_tokens == "standalone" and not self._variant_patterns
        self._prompt_suffix = "" if is_standalone else get_prompt_suffix()

    def get_token_ids(self, label: str) -> list[int]:
        """Return the token ids whose logits combine into the logit of `label`, or [] if it is not a single token."""
        in_context_token_ids = self._tokenize_as_single_token(label, context=self._prompt_suffix)
        if not self._variant_patterns:
            return in_context_token_ids
        variant_token_ids = []
        for pattern in self._variant_patterns:
            variant_token_ids += self._tokenize_as_single_token(pattern.replace("{label}", label), context="")
        if len(label) == 1 or variant_token_ids[:1] == in_context_token_ids:
            return list(dict.fromkeys(variant_token_ids))
        return []

    def _tokenize_as_single_token(self, text: str, *, context: str) -> list[int]:
        """Return the single token id that appending `text` to `context` adds, or [] if it does not add exactly one."""
        token_ids: list[int] = self._tokenize(context + text).tolist()
        return token_ids[-1:] if token_ids[:-1] == self._tokenize(context).tolist() else []
