"""Scoring for the llama.cpp decision types (lev, kev, lfm2-d1) whose option scores are not single label logits."""

import itertools
import math
import string
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jev_gguf.engine.prompt import Embeddings
from jev_gguf.errors import ModelError
from jev_gguf.formats.base import LETTER_CODES, LETTERS, Labels
from jev_gguf.formats.templates.format import FormatDefinition, TemplateFormat
from jev_gguf.formats.templates.label_sets import Label, LabelTable
from jev_gguf.formats.tokenizer import Tokenizer
from jev_gguf.schema import limits
from jev_gguf.schema.answers import Floats, log_softmax
from jev_gguf.schema.calibration import Calibration
from jev_gguf.schema.request import Question

LEV_RATING_COUNT = 9
KEV_OPTION_END = "<|box_end|>"


class LevFormat(TemplateFormat):
    """Averages a choice over the forward and reversed option orders. P(yes) of a noul is its expected 0-8 rating / 8.

    The model's temperatures apply before averaging, so the returned logits include them; a calibration applies later.
    """

    def __init__(self, definition: FormatDefinition) -> None:
        self._temperatures = definition.calibration
        revision = f"{definition.revision}; {definition.calibration.temperatures}"
        super().__init__(replace(definition, calibration=Calibration(), revision=revision))

    def get_option_orders(self, question: Question, order: Sequence[int]) -> list[Sequence[int]]:
        return [order, order[::-1]] if question.type == "choice" and len(order) > 1 else [order]

    def compute_option_logits(self, ordered_question: Question, outputs: Sequence[Embeddings]) -> Floats:
        temperature = self._temperatures.get_temperature(ordered_question)
        if ordered_question.type == "noul":
            rating_probabilities = np.exp(log_softmax(outputs[0][:LEV_RATING_COUNT].astype(np.float64) / temperature))
            yes_weights = np.linspace(0, 1, LEV_RATING_COUNT)
            probability_by_key = {
                "true": rating_probabilities @ yes_weights,
                "false": rating_probabilities @ (1 - yes_weights),
            }
            probabilities = [probability_by_key[option.key] for option in ordered_question.options]
            logits: Floats = np.log(np.maximum(probabilities, np.finfo(float).tiny))
            return logits
        forward = log_softmax(super().compute_option_logits(ordered_question, outputs[:1]) / temperature)
        if len(outputs) == 1:
            return forward
        backward = log_softmax(super().compute_option_logits(ordered_question, outputs[1:]) / temperature)[::-1]
        log_mean: Floats = np.logaddexp(forward, backward) - math.log(2)
        return log_mean


class KevFormat(TemplateFormat):
    """Scores each option by a scaled dot product: the last token's query, with the key at the option's end token.

    Each output is an embedding that holds a query vector followed by a key vector.
    """

    def __init__(self, definition: FormatDefinition) -> None:
        super().__init__(definition)
        (self.option_end_token_id,) = self.labels.tokens

    def compute_option_logits(self, ordered_question: Question, outputs: Sequence[Embeddings]) -> Floats:
        if len(outputs) != 1 + len(ordered_question.options):
            raise ModelError(f"the model's template does not end each option with one {KEV_OPTION_END}")
        queries, keys = np.hsplit(np.array(outputs, np.float64), 2)
        logits: Floats = np.einsum("ij,j->i", keys[1:], queries[0]) / math.sqrt(keys.shape[1])
        return logits


class KevLabelScheme:
    """Kev's options have no labels. The only output token is `KEV_OPTION_END`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if KEV_OPTION_END not in tokenizer.vocabulary.special:
            raise ModelError(f"a kev model needs the token {KEV_OPTION_END}, and this one lacks it; convert it again")
        self.output_labels = Labels((KEV_OPTION_END,), tuple(tokenizer.tokenize(KEV_OPTION_END).tolist()))

    def get_max_options(self, type: str) -> int:
        return limits.MAX_OPTIONS

    def assign_labels(self, ordered_question: Question) -> Sequence[Label]:
        return [Label("", [])] * len(ordered_question.options)

    def combine_logits(self, variant_logits: Floats) -> float:
        return float(variant_logits.max())


class D1LabelScheme:
    """lfm2-d1's labels: yes/no for a noul, digits for a score, and letters or numbers (codes) for a choice."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        table = LabelTable()

        def get_single_token_ids(*variants: str) -> list[int]:
            tokenized = (tokenizer.vocabulary.tokenize(text).tolist() for text in variants)
            return list(dict.fromkeys(token_ids[0] for token_ids in tokenized if len(token_ids) == 1))

        fixed_variants: dict[str, tuple[str, ...]] = {"true": ("yes", "Yes", "YES"), "false": ("no", "No", "NO")}
        fixed_variants |= {digit: (digit,) for digit in string.digits}
        self._fixed_labels = {
            key: table.add(key, get_single_token_ids(*variants)) for key, variants in fixed_variants.items()
        }
        if missing_keys := [key for key, label in self._fixed_labels.items() if not label.rows]:
            label_text = fixed_variants[missing_keys[0]][0]
            raise ModelError(f"the label {label_text!r} is not one distinct token in this model")
        # Fallbacks, in order of preference, for a code that is not a single token or is already assigned.
        codes = [*LETTERS, *(f"{number:02}" for number in range(100)), *string.ascii_lowercase]
        codes += [*(f"#{number}" for number in range(200)), *LETTER_CODES[len(LETTERS) :]]
        self._fallback_codes = [code for code in codes if get_single_token_ids(code)]
        usable_codes = [
            *self._fallback_codes,
            *(code for code in map(str, range(100, limits.MAX_OPTIONS)) if get_single_token_ids(code)),
        ]
        self._labels_by_code = {code: table.add(code, get_single_token_ids(code, f" {code}")) for code in usable_codes}
        self.output_labels = table.output_labels

    def get_max_options(self, type: str) -> int:
        return len(self._fallback_codes) if type == "choice" else len(string.digits)

    def assign_labels(self, ordered_question: Question) -> Sequence[Label]:
        keys = [option.key for option in ordered_question.options]
        if ordered_question.type != "choice":
            return [self._fixed_labels[key] for key in keys]
        if all(len(key) == 1 and key in string.ascii_letters for key in keys):
            preferred_codes = keys
        elif len(keys) <= len(LETTERS):
            preferred_codes = list(LETTERS[: len(keys)])
        else:
            preferred_codes = [f"{number:02}" for number in range(len(keys))]
        assigned: dict[str, Label] = {}
        for preferred_code in preferred_codes:
            candidates = itertools.chain([preferred_code], self._fallback_codes)
            code = next(code for code in candidates if code in self._labels_by_code and code not in assigned)
            assigned[code] = self._labels_by_code[code]
        return list(assigned.values())

    def combine_logits(self, variant_logits: Floats) -> float:
        return float(variant_logits.max())
