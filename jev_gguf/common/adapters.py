"""Detects adapters such as LoRA, which change a checkpoint's outputs through files that the converter does not read."""

import re
from collections.abc import Iterable

from jev_gguf.errors import ModelError

MERGE_HINT = (
    "merge it into its base model (PEFT's merge_and_unload, then save_pretrained to a new directory) and pass that"
)
# The file names that PEFT and MLX use.
_ADAPTER_FILE_PATTERN = re.compile(
    r"adapter_config\.json|adapter_model[^/]*\.(?:safetensors|bin)|adapters\.(?:safetensors|npz)"
)


def find_adapter_files(file_names: Iterable[str]) -> list[str]:
    return sorted(filter(_ADAPTER_FILE_PATTERN.fullmatch, file_names))


def reject_adapter(file_names: list[str], source: object) -> None:
    """Raise ModelError if `file_names`, the files of a directory or repository to convert, include an adapter."""
    adapter_names = ", ".join(find_adapter_files(file_names))
    if not adapter_names:
        return
    if not any(name.startswith(("model", "pytorch_model")) for name in file_names):
        raise ModelError(f"{source} contains only an adapter ({adapter_names}), not a complete model; {MERGE_HINT}")
    raise ModelError(
        f"{source} has an adapter ({adapter_names}) that conversion would ignore; {MERGE_HINT}, "
        "or if these weights already include it, pass a directory that has them without the adapter's files"
    )
