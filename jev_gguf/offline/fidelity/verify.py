"""Compare a model's answers with a reference: a recorded JSON file (`ReferenceRecord`) or a second GGUF model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jev_gguf.common.progress import track_progress
from jev_gguf.decider.decider import Decider
from jev_gguf.errors import ModelError, RequestError
from jev_gguf.models import resolve_model
from jev_gguf.offline.fidelity.corpus import Body, build_corpus
from jev_gguf.offline.fidelity.drift import AnswerPair, iter_answer_pairs
from jev_gguf.offline.fidelity.record import RecordedCase, ReferenceRecord, detect_modality
from jev_gguf.schema.answers import log_softmax
from jev_gguf.settings import LETTERS_V1, Settings

# These flags apply only to the model under test. All other flags also apply to a GGUF reference.
_TESTED_MODEL_FLAGS = ("quant", "mmproj", "revision", "name")


def verify_model(model: str, reference_path: Path, flags: Mapping[str, Any]) -> tuple[str, list[AnswerPair]]:
    """Return a description of the comparison, and an `AnswerPair` per question. One model is loaded at a time."""
    # Reference probabilities come from the option letters' logits under the letters-v1 prompts, which never change.
    flags = {**flags, "readout": LETTERS_V1, "calibration": None}
    is_gguf_reference = reference_path.is_dir() or reference_path.suffix.lower() == ".gguf"
    record = None if is_gguf_reference else ReferenceRecord.load(reference_path)
    files = resolve_model(model, Settings(**flags))
    text_only = flags.get("mmproj") == "none"
    record = record or _record_gguf_reference(reference_path, files.model, flags, text_only)
    expected = [case for case in record.cases if not text_only or detect_modality(case.request) == "text"]
    if not expected:
        raise ModelError(f"{reference_path} has no text cases; omit --mmproj none")
    if files.mmproj is None and any(detect_modality(case.request) != "text" for case in expected):
        raise ModelError(
            f"{files.model.name} has no projector; specify one with --mmproj, or verify text only with --mmproj none"
        )
    with Decider(model, **flags) as decider:
        actual = run_cases(decider, {case.name: case.request for case in expected})
    description = f"{files.model.name} against {record.model} ({record.computed_by})"
    return description, list(iter_answer_pairs(expected, actual))


def _record_gguf_reference(path: Path, tested_path: Path, flags: Mapping[str, Any], text_only: bool) -> ReferenceRecord:
    reference_flags = {key: value for key, value in flags.items() if key not in _TESTED_MODEL_FLAGS}
    reference_flags["mmproj"] = "none" if text_only else None
    files = resolve_model(path, Settings(**reference_flags))
    if files.model.samefile(tested_path):
        raise ModelError(
            f"model and reference are both {tested_path}; pass --against a higher-precision file or a record"
        )
    requests = {
        name: request for name, request in build_corpus().items() if files.mmproj or detect_modality(request) == "text"
    }
    with Decider(path, **reference_flags) as decider:
        return ReferenceRecord(model=files.model.name, computed_by="llama.cpp", cases=run_cases(decider, requests))


def run_cases(decider: Decider, requests: Mapping[str, Body]) -> list[RecordedCase]:
    cases = []
    with track_progress(f"Running {len(requests)} cases on {decider.name}") as report_progress:
        for name, request in requests.items():
            try:
                response = decider.submit(request, debias=1, debug=True, readout=LETTERS_V1).result()
            except (RequestError, ModelError) as error:
                raise ModelError(f"{decider.name} cannot answer the case {name}: {error}") from error
            # Use the raw logits, so that a calibration does not scale the drift.
            probabilities = {
                question_id: np.exp(log_softmax(np.array(logits, dtype=np.float64))).tolist()
                for question_id, logits in response["x_jev"]["logits"].items()
            }
            cases.append(RecordedCase(name=name, request=request, probabilities=probabilities))
            report_progress(len(cases) / len(requests))
    return cases
