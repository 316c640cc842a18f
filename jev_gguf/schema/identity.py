"""The values that identify a loaded model, and their keys in the /v1/limits response."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from jev_gguf.settings import Debias

_LIMITS_KEY_BY_FIELD = {
    "name": "model",
    "fingerprint": "fingerprint",
    "model_id": "model_id",
    "vision_id": "vision_id",
    "checksum": "checksum",
    "readout_fingerprints": "readout_fingerprints",
    "base_fingerprint": "base_fingerprint",
    "learned_digests": "learned_digests",
    "debias": "debias",
}


@dataclass(frozen=True)
class ModelIdentity:
    """The weights and settings that determine a model's answers."""

    name: str
    fingerprint: str  # a hash of a weight sample, the prompt format, the calibration and the default settings
    checksum: str  # covers every byte of every tensor
    model_id: str  # a hash of a weight sample and the prompt format; calibration and learned files store it
    vision_id: str | None  # a hash of the projector and --max-image-tokens
    debias: Debias  # the model's default, which `fingerprint` covers
    readout_fingerprints: dict[str, str]  # the fingerprint with each readout (scoring method) that a request may select
    base_fingerprint: str  # `fingerprint` without the linear probes of `jev-gguf learn`
    learned_digests: dict[str, str]  # each linear probe's digest, by `compute_question_key` of its question

    @classmethod
    def from_limits(cls, limits: Mapping[str, Any]) -> Self:
        """Read the identity from a /v1/limits response. Raises KeyError if a key is missing."""
        return cls(**{field: limits[key] for field, key in _LIMITS_KEY_BY_FIELD.items()})

    def to_limits(self) -> dict[str, Any]:
        """Return the identity's part of the /v1/limits response."""
        return {key: getattr(self, field) for field, key in _LIMITS_KEY_BY_FIELD.items()}

    def find_readout(self, fingerprint: str) -> str | None:
        """Return the non-default readout that has `fingerprint`, or None if there is none."""
        if fingerprint == self.fingerprint:
            return None
        return next((readout for readout, value in self.readout_fingerprints.items() if value == fingerprint), None)
