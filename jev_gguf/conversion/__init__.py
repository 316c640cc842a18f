"""Converts a Hugging Face checkpoint to a model GGUF and a projector GGUF, without torch."""

import filecmp
import re
from dataclasses import replace
from pathlib import Path

from gguf import GGML_QUANT_VERSION, GGMLQuantizationType

from jev_gguf.common.files import commit_file
from jev_gguf.common.progress import track_progress
from jev_gguf.conversion.checkpoint import get_checkpoint_name
from jev_gguf.conversion.layout import Fields, GgufLayout
from jev_gguf.conversion.model_layout import MissingImageProcessorError, build_model_layout, check_checkpoint
from jev_gguf.conversion.quants import Quant, parse_quant_name
from jev_gguf.conversion.staging import create_staging_directory
from jev_gguf.conversion.writer import compute_layout_bytes, write_gguf
from jev_gguf.errors import ModelError
from jev_gguf.llama.quantizer import quantize_model

__all__ = ["MissingImageProcessorError", "check_checkpoint", "convert_checkpoint", "parse_quant_name"]

# An upper bound on the size of a GGUF header, which includes the vocabulary.
_MAX_HEADER_BYTES = 16 * 2**20


def convert_checkpoint(
    source: Path, output_directory: Path, quant: str = "q8_0", *, name: str | None = None, projector: bool = True
) -> tuple[Path, Path | None]:
    """Write NAME.QUANT.gguf to `output_directory`, and NAME.mmproj-TYPE.gguf for a vision model.

    Return both paths; the second is None without a projector. No existing file is modified. The model file is renamed
    to its final path last, so if it exists, both files are complete.
    """
    target_quant = Quant(parse_quant_name(quant))
    layout = build_model_layout(source, projector=projector)
    name = name or get_checkpoint_name(source)
    # Loaders distinguish a projector from a model by "mmproj" in the file name.
    stem = re.sub(r"(?i)mmproj|[^\w.-]+", "-", name).strip(".-") or "model"
    model_path = output_directory / f"{stem}.{target_quant.name}.gguf"
    projector_path = output_directory / f"{stem}.mmproj-{target_quant.projector.name}.gguf"
    _reject_existing_path(model_path)

    required_bytes = _estimate_disk_bytes(layout.text, target_quant)
    if layout.projector:
        required_bytes += _estimate_disk_bytes(layout.projector, target_quant.projector)
    with create_staging_directory(output_directory, required_bytes) as staging_directory:
        staged_model_path = staging_directory / "model.part"
        staged_projector_path = staging_directory / "projector.part"
        if layout.projector:
            _write_quantized(staged_projector_path, layout.projector, target_quant.projector, name, projector_path.name)
            # Quantizations of one checkpoint share a projector, and a killed run may already have written it.
            if projector_path.exists() and not filecmp.cmp(staged_projector_path, projector_path, shallow=False):
                _reject_existing_path(projector_path)
        _write_quantized(staged_model_path, layout.text, target_quant, name, model_path.name)
        _reject_existing_path(model_path)
        if layout.projector and not projector_path.exists():
            commit_file(staged_projector_path, projector_path)
        commit_file(staged_model_path, model_path)
    return model_path, projector_path if layout.projector else None


def _reject_existing_path(path: Path) -> None:
    if path.exists():
        raise ModelError(f"{path} already exists; delete it or choose another --out")


def _estimate_disk_bytes(layout: GgufLayout, quant: Quant) -> int:
    file_bytes = compute_layout_bytes(layout, quant.tensor_type) + _MAX_HEADER_BYTES
    if quant.tensor_type is not None:
        return file_bytes
    # The quantizer's input and output exist at the same time, and no mixed quantization is larger than Q8_0.
    return file_bytes + compute_layout_bytes(layout, GGMLQuantizationType.Q8_0) + _MAX_HEADER_BYTES


def _write_quantized(path: Path, layout: GgufLayout, quant: Quant, model_name: str, display_name: str) -> None:
    general_fields: Fields = {
        "general.type": "mmproj" if layout.architecture == "clip" else "model",
        "general.name": model_name,
        "general.file_type": quant.file_type,
        "general.quantization_version": GGML_QUANT_VERSION,
    }
    layout = replace(layout, fields=general_fields | layout.fields)
    if quant.tensor_type is not None:
        with track_progress(f"Writing {display_name}") as report_progress:
            write_gguf(path, layout, quant.tensor_type, report_progress)
        return
    unquantized_path = path.with_name("unquantized.part")
    with track_progress(f"Preparing {display_name}") as report_progress:
        write_gguf(unquantized_path, layout, None, report_progress)
    with track_progress(f"Quantizing {display_name}") as report_progress:
        quantize_model(unquantized_path, path, quant.file_type, report_progress)
