"""The learned file that `jev-gguf learn` writes: one linear probe per question, which replaces the model's answer."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from jev_gguf.common.versioned_json import check_version
from jev_gguf.errors import ModelError, RequestError
from jev_gguf.schema.answers import Floats, log_softmax
from jev_gguf.schema.calibration import compute_question_key
from jev_gguf.schema.request import Question, as_body, parse_questions

KIND = "jev-gguf learned"
# Version 2 adds `vision_id`. `dumps` writes version 1 if there is none, because model fingerprints hash its output.
VERSION = 2
FeatureType = Literal["logits", "hidden"]
_Finite = Annotated[float, Field(allow_inf_nan=False)]
_MIN_SPELLING_SIMILARITY = 0.8


def normalize_features(feature_type: FeatureType, values: Floats) -> Floats:
    """Normalize one row or many: center label logits, or scale a hidden state to unit length."""
    if feature_type == "logits":
        return np.asarray(values - values.mean(axis=-1, keepdims=True))
    return np.asarray(values / np.linalg.norm(values, axis=-1, keepdims=True))


@dataclass(frozen=True, eq=False)
class LinearProbe:
    question: Question  # its options are in the order used for training
    method: str  # the name of the fitting method, for information only
    feature_type: FeatureType
    weights: Floats  # shape (options, features)
    bias: Floats

    def compute_probabilities(self, values: Floats) -> Floats:
        features = normalize_features(self.feature_type, values)
        # einsum avoids BLAS, whose threads would compete with ggml's.
        logits = np.einsum("ij,j->i", self.weights, features) + self.bias
        return np.exp(log_softmax(logits))


class _StoredProbe(BaseModel):
    id: str
    question: dict[str, Any]
    method: str
    reads: FeatureType  # the stored key of `LinearProbe.feature_type`
    weights: list[list[_Finite]]
    bias: list[_Finite]


class _StoredFile(BaseModel):
    model: str
    model_id: str
    vision_id: str | None = None
    readouts: list[_StoredProbe]  # the stored key of `LinearProbes.probes`


@dataclass(frozen=True, eq=False)
class LinearProbes:
    model: str  # the name, only for messages; `model_id` identifies the model
    model_id: str
    probes: tuple[LinearProbe, ...]
    vision_id: str | None = None  # a hash of the projector and --max-image-tokens, if the training data had images

    @classmethod
    def parse(cls, content: dict[str, Any], origin: str) -> LinearProbes:
        check_version(origin, content.get("version"), VERSION)
        try:
            stored = _StoredFile.model_validate(content)
            return cls(stored.model, stored.model_id, tuple(map(_parse_probe, stored.readouts)), stored.vision_id)
        except ValidationError, ValueError, RequestError:
            raise ModelError(f"{origin} has been damaged or edited; run `jev-gguf learn` again") from None

    def dumps(self, **extra: Any) -> str:
        """Serialize as JSON with one probe per line. One number per line would triple the size."""
        header = {"kind": KIND, "version": 1, "model": self.model, "model_id": self.model_id, **extra}
        if self.vision_id:
            header |= {"version": VERSION, "vision_id": self.vision_id}
        stored_probes = [
            {
                "id": probe.question.id,
                "question": as_body(probe.question),
                "method": probe.method,
                "reads": probe.feature_type,
                "bias": probe.bias.tolist(),
                "weights": probe.weights.tolist(),
            }
            for probe in self.probes
        ]
        probe_lines = ",\n".join(json.dumps(stored_probe, ensure_ascii=False) for stored_probe in stored_probes)
        return f'{json.dumps(header, ensure_ascii=False)[:-1]}, "readouts": [\n{probe_lines}\n]}}\n'

    def merge_previous(self, previous: LinearProbes) -> LinearProbes | None:
        """Return these probes plus those of `previous` for other questions, or None if those are for another model."""
        retained_probes = tuple(probe for probe in previous.probes if self.find(probe.question) is None)
        if not retained_probes:
            return self
        if previous.model_id != self.model_id or len({self.vision_id, previous.vision_id} - {None}) > 1:
            return None
        return replace(self, probes=retained_probes + self.probes, vision_id=self.vision_id or previous.vision_id)

    def compute_digests(self) -> dict[str, str]:
        """Return each probe's digest by `compute_question_key`. Refitting one question changes only its digest."""
        digests = {}
        for key, probe in self._probes_by_key.items():
            hashed_fields = [probe.question.names, probe.feature_type, probe.bias.tolist(), probe.weights.tolist()]
            digests[key] = hashlib.sha256(json.dumps(hashed_fields).encode()).hexdigest()[:16]
        return digests

    def find(self, question: Question) -> LinearProbe | None:
        return self._probes_by_key.get(compute_question_key(question))

    def describe_near_match(self, question: Question) -> str | None:
        """Return text such as "'ID' in its options" if `question` resembles a probe's question, or else None."""
        words = _extract_words(question)
        for learned, learned_words in self._question_words:
            same_id, same_type = learned.id == question.id, learned.type == question.type
            if learned.instructions == question.instructions:
                if words or (same_type and (same_id or not set(learned.names).isdisjoint(question.names))):
                    return f"{learned.id!r} in its {'options' if same_type else 'type'}"
            elif (words and _is_reworded(words, learned_words, lenient=same_id)) or (
                same_id and question.type == "choice" and set(learned.names) == set(question.names)
            ):
                return f"{learned.id!r} in its instructions"
        return None

    @cached_property
    def _probes_by_key(self) -> dict[str, LinearProbe]:
        return {compute_question_key(probe.question): probe for probe in self.probes}

    @cached_property
    def _question_words(self) -> list[tuple[Question, set[str]]]:
        return [(probe.question, _extract_words(probe.question)) for probe in self.probes]


def _extract_words(question: Question) -> set[str]:
    """Return the words of the question's instructions, casefolded and without punctuation."""
    text = question.instructions or ""
    text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
    return set(re.findall(r"\w+", text.casefold()))


def _is_reworded(words: set[str], learned_words: set[str], *, lenient: bool) -> bool:
    """Return whether at most one word was added, removed or respelled, or with `lenient`, half the words are shared."""
    if lenient and 2 * len(words & learned_words) >= max(len(words), len(learned_words)):
        return True
    changed_words = words ^ learned_words
    if abs(len(words) - len(learned_words)) > 1 or len(changed_words) > 2:
        return False
    if len(changed_words) < 2:
        return True
    first_word, second_word = sorted(changed_words)
    return SequenceMatcher(None, first_word[:50], second_word[:50]).ratio() >= _MIN_SPELLING_SIMILARITY


def _parse_probe(stored: _StoredProbe) -> LinearProbe:
    (question,) = parse_questions({stored.id: stored.question})
    weights, option_count = np.array(stored.weights), len(question.options)
    if (
        len(weights) != option_count
        or len(stored.bias) != option_count
        or (stored.reads == "logits" and weights.shape[1] != option_count)
    ):
        raise ValueError
    return LinearProbe(question, stored.method, stored.reads, weights, np.array(stored.bias))
