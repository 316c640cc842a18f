"""Flags answers for human review, using a file from `eval --save-thresholds` or a single threshold."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from jev_gguf.common.versioned_json import read_versioned_json, validate_content
from jev_gguf.errors import JevError, RequestError
from jev_gguf.offline.backends.base import RowResult
from jev_gguf.schema.answers import DECIMALS
from jev_gguf.schema.identity import ModelIdentity
from jev_gguf.schema.request import Question, as_body, parse_questions
from jev_gguf.settings import Debias

log = logging.getLogger(__name__)

KIND, VERSION = "jev-gguf thresholds", 1
_HINT = "rerun `jev-gguf eval --save-thresholds`"
_MAX_THRESHOLD_WARNINGS = 20


def hash_question(question: Question) -> str:
    """Hash the question, including the order of its options, which affects the probabilities."""
    return hashlib.sha256(json.dumps(as_body(question)).encode()).hexdigest()[:16]


class MeasuredOn(BaseModel):
    model: str  # only for messages; `fingerprint` identifies the model
    fingerprint: str
    debias: Debias | None  # None for the model's default, which is hashed into `fingerprint`


class QuestionThreshold(BaseModel):
    model_config = ConfigDict(strict=True)

    threshold: Annotated[float, Field(ge=0, le=1)] | None  # the minimum top probability; None if `eval` found none
    accepted: int  # the number of labeled answers that reached the threshold in `eval`
    wording: str | None  # `hash_question` of the question, or None if it differed between rows

    def matches_question(self, question: Question) -> bool:
        return self.wording in (None, hash_question(question))


class ThresholdsFile(BaseModel):
    kind: str = KIND
    version: int = VERSION
    source: str
    measured_on: MeasuredOn
    error_rate: float
    questions: dict[str, QuestionThreshold]

    @classmethod
    def load(cls, path: Path) -> ThresholdsFile:
        return validate_content(cls, read_versioned_json(path, KIND, VERSION, _HINT), path, _HINT)

    def dumps(self) -> str:
        return json.dumps(self.model_dump(), indent=2, ensure_ascii=False) + "\n"


class Review(NamedTuple):
    needed: bool  # whether the row needs human review
    max_probabilities: dict[str, float]  # the top option's probability, by question id
    below_threshold: list[str]  # ids of the questions that are below their threshold or have no threshold


class Reviewer:
    def __init__(self, thresholds: ThresholdsFile | float) -> None:
        self._thresholds = thresholds
        self._warned_question_ids: set[str] = set()

    def compute_digest(self) -> str:
        thresholds = self._thresholds
        hashed_value = thresholds.model_dump()["questions"] if isinstance(thresholds, ThresholdsFile) else thresholds
        return hashlib.sha256(json.dumps(hashed_value, sort_keys=True).encode()).hexdigest()

    def check_questions(self, questions: object) -> None:
        """Raise JevError if one of `questions` (from --questions) has changed since its threshold was measured."""
        if isinstance(self._thresholds, ThresholdsFile):
            for question in parse_questions(questions):
                stored = self._thresholds.questions.get(question.id)
                if stored and not stored.matches_question(question):
                    raise JevError(
                        f"the thresholds were measured on a different text or option order of {question.id!r}; "
                        f"restore the question, or {_HINT}"
                    )
                self._find_threshold(question)  # warn about a missing threshold before the model loads

    @property
    def fingerprint(self) -> str | None:
        """The fingerprint of the model that the thresholds were measured on."""
        return self._thresholds.measured_on.fingerprint if isinstance(self._thresholds, ThresholdsFile) else None

    def check_model(self, model: ModelIdentity, fingerprint: str, debias: Debias | None) -> None:
        """Reject thresholds from a different model or --debias. `fingerprint` is `model`'s for the readout in use."""
        if not isinstance(self._thresholds, ThresholdsFile):
            return
        measured_on = self._thresholds.measured_on
        if measured_on.fingerprint != fingerprint:
            raise JevError(
                f"the thresholds were measured on {measured_on.model}, whose weights, calibration or settings differ "
                f"from this run's {model.name}; use the same model and flags, or {_HINT}"
            )
        measured_debias, current_debias = measured_on.debias or model.debias, debias or model.debias
        if measured_debias != current_debias:
            raise JevError(
                f"the thresholds were measured with --debias {measured_debias}, not {current_debias}; "
                f"pass --debias {measured_debias}, or {_HINT}"
            )

    def review(self, result: RowResult) -> Review:
        if isinstance(result, RequestError):
            return Review(True, {}, [])
        max_probabilities, below_threshold = {}, []
        for question_id, answer in result.by_id.items():
            max_probabilities[question_id] = round(float(answer.probabilities.max()), DECIMALS)
            threshold = self._find_threshold(answer.question)
            if threshold is None or max_probabilities[question_id] < threshold:
                below_threshold.append(question_id)
        return Review(bool(below_threshold), max_probabilities, below_threshold)

    def _find_threshold(self, question: Question) -> float | None:
        if not isinstance(self._thresholds, ThresholdsFile):
            return self._thresholds
        stored = self._thresholds.questions.get(question.id)
        threshold = stored.threshold if stored and stored.matches_question(question) else None
        can_warn = len(self._warned_question_ids) < _MAX_THRESHOLD_WARNINGS
        if threshold is None and can_warn and question.id not in self._warned_question_ids:
            self._warned_question_ids.add(question.id)
            log.warning("No threshold matches question %r, so its rows are marked for review", question.id)
        return threshold
