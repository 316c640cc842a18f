"""Rejects MLX checkpoints, which rename tensors, transpose convolution kernels and add 1 to Qwen's norm weights."""

from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from jev_gguf.conversion.checkpoint import Checkpoint
from jev_gguf.errors import ModelError

_MLX_TENSOR_PREFIXES = ("language_model.model.", "vision_tower.")


def reject_mlx_checkpoint(checkpoint: Checkpoint, *, has_hf_layout: bool) -> None:
    """Raise ModelError for an MLX checkpoint, unless it is unquantized and `has_hf_layout` is set.

    `has_hf_layout` means that MLX and transformers save this architecture with the same tensor names and values.
    """
    quantization = checkpoint.config.get("quantization")
    is_quantized = isinstance(quantization, dict) and "bits" in quantization
    shard_paths = checkpoint.directory.glob("model*.safetensors")
    if is_quantized or (not has_hf_layout and any(map(_is_mlx_shard, shard_paths))):
        raise ModelError(
            f"{checkpoint.directory} is an MLX checkpoint, whose layout jev-gguf does not read; "
            "specify the Hugging Face checkpoint that it was converted from, or a GGUF of that"
        )


def _is_mlx_shard(path: Path) -> bool:
    # A corrupt file is reported later, when its tensors are read.
    with suppress(SafetensorError, OSError), safe_open(path, "np") as file:
        has_mlx_names = any(name.startswith(_MLX_TENSOR_PREFIXES) for name in file.offset_keys())
        return has_mlx_names or (file.metadata() or {}).get("format") == "mlx"
    return False
