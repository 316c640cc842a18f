"""Temperatures and option priors, in OneJev's calibration.json format plus `x_version`, `x_priors`, `x_fitted_on`."""

import hashlib
import json
import logging
import math
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import TypeAdapter, ValidationError

from jev_gguf.common.versioned_json import check_version, read_json
from jev_gguf.errors import ModelError
from jev_gguf.schema.answers import Floats, log_softmax
from jev_gguf.schema.request import Question

log = logging.getLogger(__name__)

VERSION = 2  # version 2 adds `vision_id`
CREATE_FILE_HINT = "write one with `jev-gguf calibrate` or `jev-gguf learn`"
_TEMPERATURE_NAME_PATTERN = re.compile(r"(noul|choice|score)(:[1-9][0-9]*)?")


def compute_question_key(question: Question) -> str:
    """Hash a question's content, ignoring its id and the order of its options."""
    options = sorted(json.dumps([option.key, option.description]) for option in question.options)
    return hashlib.sha256(json.dumps([question.type, question.instructions, options]).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class FittedOn:
    """The model and settings that a calibration was fitted on."""

    model: str  # the name, only for messages; `model_id` identifies the model
    model_id: str  # a hash of the weights and the prompt format
    debias: int | str
    vision_id: str | None = None  # a hash of the projector and --max-image-tokens, if the training data had images


@dataclass(frozen=True)
class Calibration:
    temperatures: dict[str, float] = field(default_factory=dict)  # by question type, or by "TYPE:OPTION_COUNT"
    # `compute_question_key(question)` -> option name -> offset that is added to the scaled logit
    priors: dict[str, dict[str, float]] = field(default_factory=dict)
    fitted_on: FittedOn | None = None

    @classmethod
    def load(cls, path: str | Path) -> Calibration:
        return cls.parse(read_json(path, CREATE_FILE_HINT), str(path))

    @classmethod
    def loads(cls, text: str | bytes, origin: str) -> Calibration:
        try:
            return cls.parse(json.loads(text), origin)
        except ValueError as error:
            raise ModelError(f"{origin} is not valid JSON: {error}") from error

    @classmethod
    def parse(cls, content: Any, origin: str) -> Calibration:
        if not isinstance(content, dict) or "temperatures" not in content:
            raise ModelError(f'{origin} has no "temperatures" object; write one with `jev-gguf calibrate`')
        check_version(origin, content.get("x_version", VERSION), VERSION)
        priors = content.get("x_priors", {})
        if not isinstance(priors, dict) or not all(map(_is_number_mapping, priors.values())):
            raise ModelError(f'{origin}: "x_priors" must map each question to an object of numbers')
        try:
            fitted_on = TypeAdapter(FittedOn | None).validate_python(content.get("x_fitted_on"))
        except ValidationError:
            raise ModelError(f'{origin}: "x_fitted_on" must contain "model", "model_id" and "debias"') from None
        return cls(validate_temperatures(content["temperatures"], origin), priors, fitted_on)

    def dumps(self, **extra: Any) -> str:
        fitted_on = {key: value for key, value in asdict(self.fitted_on).items() if value} if self.fitted_on else {}
        content = {"temperatures": self.temperatures, **extra, "x_version": VERSION, "x_priors": self.priors}
        content |= {"x_fitted_on": fitted_on} if fitted_on else {}
        return json.dumps(content, indent=2, ensure_ascii=False) + "\n"

    def get_temperature(self, question: Question) -> float:
        type_temperature = self.temperatures.get(question.type, 1.0)
        return self.temperatures.get(f"{question.type}:{len(question.options)}", type_temperature)

    def compute_probabilities(self, question: Question, logits: ArrayLike) -> Floats:
        """Return `softmax(logits / temperature + prior)`. `logits` are in the order of `question.options`."""
        scaled = np.asarray(logits, dtype=np.float64) / self.get_temperature(question)
        if self.priors and (prior := self.priors.get(compute_question_key(question))):
            scaled += [prior.get(name, 0.0) for name in question.names]
        return np.exp(log_softmax(scaled))


def validate_temperatures(temperatures: Any, origin: str) -> dict[str, float]:
    if not _is_number_mapping(temperatures) or any(value < 1e-6 for value in temperatures.values()):
        raise ModelError(f'{origin}: "temperatures" must map names such as "choice" or "choice:4" to positive numbers')
    # Not an error, because OneJev's reference implementation ignores unknown names too.
    if unused_names := [name for name in temperatures if not _TEMPERATURE_NAME_PATTERN.fullmatch(str(name))]:
        log.warning(
            "%s: the temperatures %s are not used; names are noul, choice, score or TYPE:K.", origin, unused_names
        )
    return dict(temperatures)


def _is_number_mapping(mapping: object) -> bool:
    return isinstance(mapping, dict) and all(
        type(value) in (int, float) and math.isfinite(value) for value in mapping.values()
    )
