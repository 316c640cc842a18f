"""Selects a model's calibration and linear probes: from --calibration, a file next to the model, or GGUF metadata."""

import logging
from pathlib import Path
from typing import NamedTuple

from jev_gguf.common.versioned_json import read_json
from jev_gguf.errors import ModelError
from jev_gguf.gguf_header import Header
from jev_gguf.models import ModelFiles
from jev_gguf.schema import learned
from jev_gguf.schema.calibration import CREATE_FILE_HINT, Calibration, FittedOn
from jev_gguf.schema.learned import LinearProbes
from jev_gguf.settings import LETTERS_V1, NAMES, Settings

log = logging.getLogger(__name__)


class FittedFile(NamedTuple):
    """A calibration file from `jev-gguf calibrate`, or a learned file of linear probes from `jev-gguf learn`."""

    content: Calibration | LinearProbes
    origin: str  # the file's path, or the name of the GGUF file that embeds it
    is_explicit: bool  # passed as --calibration


def load_fitted_files(files: ModelFiles, header: Header, settings: Settings) -> list[FittedFile]:
    """Read the fitted files, in order of precedence. Call it before loading weights, so an invalid file fails fast."""
    fitted_files = [_read_fitted_file(settings.calibration, is_explicit=True)] if settings.calibration else []
    if fitted_files and isinstance(fitted_files[0].content, Calibration):
        return fitted_files
    # If --calibration is a learned file, the questions that have no probe in it still use the model's calibration.
    if files.calibration:
        fitted_files.append(_read_fitted_file(files.calibration, is_explicit=False))
    if text := header.fields.get("jev.calibration"):
        calibration = Calibration.loads(text, f"the calibration in {files.model.name}")
        fitted_files.append(FittedFile(calibration, files.model.name, is_explicit=False))
    return fitted_files


def find_fitted_readout(fitted_files: list[FittedFile], model_ids: dict[str, str]) -> str | None:
    """Return the readout of the first file that was fitted on this model. `model_ids` maps readouts to model ids."""
    readout_by_model_id = {model_id: readout for readout, model_id in model_ids.items()}
    for file in fitted_files:
        fitted_on = _get_fitted_on(file)
        if fitted_on is None:  # OneJev's calibration files and jev-gguf's earliest have no `x_fitted_on` key
            return LETTERS_V1
        if fitted_on.model_id in readout_by_model_id:
            return readout_by_model_id[fitted_on.model_id]
    return None


def select_fitted_files(
    fitted_files: list[FittedFile],
    model_name: str,
    readout: str,
    model_ids: dict[str, str],
    vision_id: str | None,
    settings: Settings,
) -> tuple[Calibration | None, LinearProbes | None]:
    """Return the first calibration and the first linear probes that match this model and `readout`.

    A file that does not match raises ModelError if it is --calibration, and is otherwise skipped with a warning.
    """
    calibration = linear_probes = None
    for file in fitted_files:
        content, origin, is_explicit = file
        is_calibration = isinstance(content, Calibration)
        if calibration if is_calibration else linear_probes:  # a file of this kind has already been selected
            continue
        if mismatch := _describe_mismatch(file, model_name, readout, model_ids, vision_id, settings):
            subject, command = ("the calibration in", "calibrate") if is_calibration else ("the learned file", "learn")
            message = (
                f"{subject} {origin} was fitted {mismatch}; load the model and flags that it was fitted with, "
                f"or rerun `jev-gguf {command}`"
            )
            if is_explicit:
                raise ModelError(message)
            log.warning("Not used: %s.", message)
        elif isinstance(content, Calibration):
            log.info("Using the calibration in %s.", origin)
            calibration = content
        else:
            question_ids = ", ".join(probe.question.id for probe in content.probes)
            log.info("Using the learned file %s, for: %s.", origin, question_ids or "no question")
            linear_probes = content
    return calibration, linear_probes


def _read_fitted_file(path: str | Path, *, is_explicit: bool) -> FittedFile:
    content = read_json(path, CREATE_FILE_HINT)
    is_learned = isinstance(content, dict) and content.get("kind") == learned.KIND
    return FittedFile((LinearProbes if is_learned else Calibration).parse(content, str(path)), str(path), is_explicit)


def _get_fitted_on(file: FittedFile) -> FittedOn | LinearProbes | None:
    """Return the object with the `model`, `model_id` and `vision_id` that `file` records, or None if it has none."""
    return file.content.fitted_on if isinstance(file.content, Calibration) else file.content


def _describe_mismatch(
    file: FittedFile,
    model_name: str,
    readout: str,
    model_ids: dict[str, str],
    vision_id: str | None,
    settings: Settings,
) -> str | None:
    """Return the text that completes "the file was fitted ...", or None if `file` matches the loaded model."""
    fitted_on = _get_fitted_on(file)
    if fitted_on is None:
        if readout == NAMES and not file.is_explicit:
            return "with --readout letters, not --readout names"
        return None
    if fitted_on.model_id != model_ids[readout]:
        for fitted_readout, model_id in model_ids.items():
            if fitted_on.model_id == model_id:
                return f"with --readout {fitted_readout}, not --readout {readout}"
        return (
            f"on {fitted_on.model} (model_id={fitted_on.model_id}), whose weights, quantization or prompt format "
            f"differ from those of {model_name} (model_id={model_ids[readout]})"
        )
    if vision_id and fitted_on.vision_id not in (None, vision_id):
        return "on images, with another projector or --max-image-tokens"
    # The `names` readout does not list the options, so `debias` has no effect on it.
    if isinstance(fitted_on, FittedOn) and fitted_on.debias != settings.debias and readout != NAMES:
        return f"with --debias {fitted_on.debias}, not --debias {settings.debias}"
    return None
