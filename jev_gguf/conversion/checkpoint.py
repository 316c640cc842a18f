"""Reads a Hugging Face checkpoint directory: its JSON files, and its tensors as memory-mapped views."""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from safetensors import SafetensorError, safe_open

from jev_gguf.common.adapters import MERGE_HINT, reject_adapter
from jev_gguf.common.encoding import detect_encoding
from jev_gguf.errors import ModelError
from jev_gguf.gguf_header import reject_lfs_pointer

type Array = npt.NDArray[Any]
type Config = dict[str, Any]

LLAMA_CPP_HINT = "convert it with llama.cpp's convert_hf_to_gguf.py, whose output jev-gguf serves"

# numpy has no bfloat16, so its bits are stored as uint16 until `as_float` converts them.
BF16 = np.dtype("<u2")
_DTYPES: dict[str, np.dtype[Any]] = {"BF16": BF16, "F16": np.dtype("<f2"), "F32": np.dtype("<f4")}

# Prefixes that training code can add to a tensor name, and the canonical replacement of each.
_PREFIX_REPLACEMENTS = (
    (re.compile(r"^(?:_orig_mod\.|module\.)+"), ""),  # torch.compile and DistributedDataParallel
    (re.compile(r"^model\.(?:language_model\.)+(?=visual\.|mtp\.)"), "model."),  # transformers 5.5
    (re.compile(r"^model\.(?:language_model\.)+"), "model.language_model."),
)


def as_float(values: Array) -> Array:
    if values.dtype == BF16:
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32, copy=False)


def get_checkpoint_name(source: Path) -> str:
    directory = source.resolve()
    # The hub cache stores a checkpoint in models--ORG--NAME/snapshots/COMMIT.
    return directory.parents[1].name.split("--")[-1] if directory.parent.name == "snapshots" else directory.name


class Checkpoint:
    """Provides tensors by name and tracks which were consumed, so that none is silently dropped."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        reject_adapter([path.name for path in directory.glob("*")], directory)
        if not (directory / "config.json").is_file():
            raise ModelError(f"{directory} has no config.json; specify the directory of a Hugging Face checkpoint")
        self.config = self.read_json("config.json")
        self._tensors: dict[str, Array] = {}
        self._consumed: set[str] = set()

    def read_text(self, name: str) -> str | None:
        path = self.directory / name
        try:
            # Read bytes, to preserve a template's line endings and to support UTF-16 files.
            data = path.read_bytes()
            reject_lfs_pointer(path, data)
            return data.decode(detect_encoding([data]))
        except FileNotFoundError:
            return None
        except UnicodeDecodeError as error:
            raise ModelError(f"{path} is not UTF-8 text; save it as UTF-8 or download it again") from error

    def read_json(self, name: str) -> Config:
        """Return the JSON object in the file `name`, or {} if the file does not exist."""
        text = self.read_text(name)
        try:
            content = {} if text is None else json.loads(text)
        except ValueError as error:
            raise ModelError(f"{self.directory / name} is not valid JSON ({error}); download it again") from error
        if not isinstance(content, dict):
            raise ModelError(f"{self.directory / name} does not contain a JSON object; download it again")
        return content

    def read_processor_config(self, modality: str) -> Config:
        """Return the "image" or "video" processor's config, merged from the legacy and the current config file."""
        legacy_filename = "video_preprocessor_config.json" if modality == "video" else "preprocessor_config.json"
        return {
            **self.read_json(legacy_filename),
            **self.read_json("processor_config.json").get(f"{modality}_processor", {}),
        }

    def open_weights(self) -> None:
        shards = sorted(set(self.read_json("model.safetensors.index.json").get("weight_map", {}).values()))
        if (self.directory / "model.safetensors").is_file():
            shards = ["model.safetensors"]
        if not shards:
            raise ModelError(
                f"{self.directory} has no model.safetensors or model.safetensors.index.json; "
                f"for another weight format, {LLAMA_CPP_HINT}"
            )
        saved_tensors: dict[str, Array] = {}
        for shard in shards:
            if Path(shard).name != shard or not (self.directory / shard).is_file():
                raise ModelError(f"{self.directory} lacks the shard {shard}; download the checkpoint again")
            saved_tensors |= _map_safetensors(self.directory / shard)
        for name, values in saved_tensors.items():
            if ".lora_" in name:
                raise ModelError(f"{self.directory} has an adapter among its weights, such as {name}; {MERGE_HINT}")
            canonical_name = _normalize_tensor_name(name)
            if canonical_name in self._tensors:
                raise ModelError(
                    f"{self.directory} has {canonical_name} under two names; save it again to an empty directory"
                )
            self._tensors[canonical_name] = values

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def consume_tensor(self, name: str, *shape: int) -> Array:
        if name not in self._tensors:
            if not self._consumed:  # the first tensor is missing, which indicates different naming, not a bad download
                example_name = min(self._tensors, default="none")
                raise ModelError(
                    f"{self.directory} has no tensor {name}, and has names such as {example_name}; "
                    "save it with transformers' save_pretrained"
                )
            raise ModelError(f"{self.directory} lacks the tensor {name}; download the checkpoint again")
        values = self._tensors[name]
        if values.shape != shape:
            raise ModelError(
                f"{name} in {self.directory} has shape {values.shape} but config.json implies {shape}; "
                "use the config that came with these weights"
            )
        self._consumed.add(name)
        return values

    def skip_tensors(self, *prefixes: str) -> None:
        """Mark the tensors whose names start with `prefixes` as consumed. They must not affect the model's logits."""
        self._consumed.update(name for name in self._tensors if name.startswith(prefixes))

    def list_unconsumed_tensors(self) -> list[str]:
        return sorted(self._tensors.keys() - self._consumed)


def _normalize_tensor_name(name: str) -> str:
    for pattern, replacement in _PREFIX_REPLACEMENTS:
        name = pattern.sub(replacement, name)
    return name


def _map_safetensors(path: Path) -> dict[str, Array]:
    """Validate the header with safetensors, but memory-map the tensor data, which safetensors would copy."""
    with path.open("rb") as raw_file:
        reject_lfs_pointer(path, raw_file.read(64))
    try:
        with safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
    except SafetensorError as error:
        raise ModelError(f"{path} is truncated or is not a safetensors file; download it again") from error
    data, tensors = np.asarray(np.memmap(path, mode="r")), {}
    for name, tensor_slice in reversed(slices.items()):  # the last tensor ends at the end of the file
        dtype = _DTYPES.get(tensor_slice.get_dtype())
        if dtype is None:
            raise ModelError(f"{name} in {path} is {tensor_slice.get_dtype()}, not BF16, F16 or F32; {LLAMA_CPP_HINT}")
        data, tensor_data = np.split(data, [len(data) - math.prod(tensor_slice.get_shape()) * dtype.itemsize])
        tensors[name] = tensor_data.view(dtype).reshape(tensor_slice.get_shape())
    return tensors
