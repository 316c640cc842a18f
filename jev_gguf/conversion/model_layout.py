"""Builds the GGUF layouts for a checkpoint directory, and rejects a checkpoint that would not convert faithfully."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from jev_gguf.conversion.architectures import gemma4, llama, qwen3, qwen35, smolvlm
from jev_gguf.conversion.checkpoint import LLAMA_CPP_HINT, Checkpoint
from jev_gguf.conversion.layout import Fields, GgufLayout, ModelLayout
from jev_gguf.conversion.mlx import reject_mlx_checkpoint
from jev_gguf.conversion.sidecar_fields import build_sidecar_fields, check_prompt_format_support
from jev_gguf.conversion.vocabulary import build_vocabulary_fields
from jev_gguf.errors import ModelError
from jev_gguf.formats.detection.detect import METADATA_VERSION
from jev_gguf.formats.detection.encoders import reject_encoder_checkpoint
from jev_gguf.schema.calibration import Calibration

_LAYOUT_BUILDERS = {
    "Qwen3_5ForConditionalGeneration": qwen35.build_layout,
    "Qwen3_5ForCausalLM": qwen35.build_layout,
    "Qwen3_5MoeForConditionalGeneration": qwen35.build_layout,
    "Qwen3_5MoeForCausalLM": qwen35.build_layout,
    "Qwen3ForCausalLM": qwen3.build_layout,
    "Qwen3ForSequenceClassification": qwen3.build_layout,
    "Gemma4ForConditionalGeneration": gemma4.build_layout,
    "Gemma4ForCausalLM": gemma4.build_layout,
    "Idefics3ForConditionalGeneration": smolvlm.build_layout,
    "SmolVLMForConditionalGeneration": smolvlm.build_layout,
    "LlamaForCausalLM": llama.build_layout,
}


class MissingImageProcessorError(ModelError):
    """The checkpoint has no image processor config, as is common in fine-tunes, so no projector can be converted."""


def build_model_layout(directory: Path, *, projector: bool = True) -> ModelLayout:
    with _translate_config_errors(directory):
        checkpoint = Checkpoint(directory)
        model = _build_layout(checkpoint)
        if projector and model.projector:
            return replace(model, projector=_add_image_normalization(model.projector, checkpoint))
        return replace(model, projector=None)


def check_checkpoint(directory: Path, model_name: str | None, *, has_format_override: bool) -> None:
    """Run the checks that need no weights, so that an unsupported checkpoint is rejected before they are downloaded.

    `has_format_override` means that the user passed --format, so the checkpoint's prompt format is not checked.
    """
    with _translate_config_errors(directory):
        checkpoint = Checkpoint(directory)
        _validate_architecture(checkpoint)
        if not has_format_override:
            check_prompt_format_support(checkpoint, model_name)


@contextmanager
def _translate_config_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ModelError(f"the config or tokenizer in {directory} lacks {error}; download it again") from error
    except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError) as error:
        message = f"the config or tokenizer in {directory} has an invalid value ({error}); download it again"
        raise ModelError(message) from error


def _validate_architecture(checkpoint: Checkpoint) -> str:
    config = checkpoint.config
    architecture: str = (config.get("architectures") or [config.get("model_type", "unnamed")])[0]
    reject_encoder_checkpoint(checkpoint.directory, config)
    reject_mlx_checkpoint(checkpoint, has_hf_layout=architecture == "LlamaForCausalLM")
    if architecture not in _LAYOUT_BUILDERS:
        raise ModelError(
            f"jev-gguf converts Qwen3.5, Qwen3, Gemma 4, SmolVLM and Llama, and this is {architecture}; "
            f"{LLAMA_CPP_HINT}"
        )
    _reject_unsupported_variants(checkpoint)
    return architecture


def _build_layout(checkpoint: Checkpoint) -> ModelLayout:
    directory, config = checkpoint.directory, checkpoint.config
    architecture = _validate_architecture(checkpoint)
    checkpoint.open_weights()
    model = _LAYOUT_BUILDERS[architecture](checkpoint)
    if unused_tensors := [name for name in checkpoint.list_unconsumed_tensors() if not _is_optional_tensor(name)]:
        raise ModelError(
            f"{directory} has weights that {architecture} does not use, such as {unused_tensors[0]}; {LLAMA_CPP_HINT}"
        )
    vocab_size = config.get("text_config", config)["vocab_size"]
    fields: Fields = {"jev.version": METADATA_VERSION}
    fields |= build_sidecar_fields(directory) or {"jev.format": model.format}
    fields |= _build_calibration_fields(checkpoint)
    fields |= model.text.fields | build_vocabulary_fields(checkpoint, vocab_size, model.pre_tokenizer)
    return replace(model, text=replace(model.text, fields=fields))


def _add_image_normalization(projector: GgufLayout, checkpoint: Checkpoint) -> GgufLayout:
    if "clip.vision.image_mean" in projector.fields:
        return projector
    processor = checkpoint.read_processor_config("image")
    if "image_mean" not in processor:
        raise MissingImageProcessorError(
            f"{checkpoint.directory} has no image processor config; copy in the base model's processor_config.json "
            "or preprocessor_config.json, or pass --mmproj none for text only"
        )
    normalization_fields: Fields = {
        f"clip.vision.{key}": np.asarray_chkfinite(processor[key], dtype=float).tolist()
        for key in ("image_mean", "image_std")
    }
    return replace(projector, fields=projector.fields | normalization_fields)


def _reject_unsupported_variants(checkpoint: Checkpoint) -> None:
    directory = checkpoint.directory
    flat_config = checkpoint.config.get("text_config", {}) | checkpoint.config
    if flat_config.get("quantization_config"):
        raise ModelError(f"{directory} is already quantized; use the original weights, or {LLAMA_CPP_HINT}")
    for indicator, is_present in (
        ("readout.json", (directory / "readout.json").exists()),
        ("modeling_overrides in config.json", flat_config.get("modeling_overrides")),
    ):
        if is_present:
            raise ModelError(
                f"{directory} has {indicator}, which indicates a custom classifier head or non-causal attention; "
                "jev-gguf reads the label logits of a causal model, so use a standard checkpoint"
            )


def _is_optional_tensor(name: str) -> bool:
    """Return whether conversion can drop the tensor: a multi-token prediction layer, or cached RoPE frequencies."""
    return name.startswith(("mtp.", "model.mtp.")) or name.endswith(".rotary_emb.inv_freq")


def _build_calibration_fields(checkpoint: Checkpoint) -> Fields:
    text = checkpoint.read_text("calibration.json")
    if text is None:
        return {}
    # Validate now: an invalid calibration embedded in the GGUF would only fail when the model is served.
    Calibration.loads(text, str(checkpoint.directory / "calibration.json"))
    return {"jev.calibration": text}
