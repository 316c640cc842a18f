"""Parses a GGUF file's header without reading its weights.

`gguf.GGUFReader` takes 15 s on a large vocabulary. ggml's reader is no faster than this one, and would load llama.cpp
into processes that only resolve a model, such as a worker pool's parent.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from jev_gguf.errors import ModelError

# ggml type id -> (weights per block, bytes per block)
GGML_BLOCK_SIZES = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34), 10: (256, 84),
    11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 15: (256, 292), 16: (256, 66), 17: (256, 74),
    18: (256, 98), 19: (256, 50), 20: (32, 18), 21: (256, 110), 22: (256, 82), 23: (256, 136), 24: (1, 1),
    25: (1, 2), 26: (1, 4), 27: (1, 8), 28: (1, 8), 29: (256, 56), 30: (1, 2), 34: (256, 54), 35: (256, 66),
    39: (32, 17), 40: (64, 36), 41: (128, 18), 42: (64, 18), 43: (1, 1),
}  # fmt: skip
SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)

_STRUCT_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MAX_ARRAY_LENGTH = 512
_REFETCH_HINT = "download or convert it again"


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    shape: tuple[int, ...]  # ggml order: the row length comes first
    type: int
    offset: int  # from the start of `path`
    nbytes: int


@dataclass(frozen=True)
class Header:
    """A GGUF file's metadata and tensor index. Cached and shared between callers, so do not mutate it."""

    path: Path
    fields: dict[str, Any]  # omits arrays longer than `_MAX_ARRAY_LENGTH`, such as the vocabulary
    tensors: dict[str, TensorInfo]

    @property
    def architecture(self) -> str:
        return str(self.fields.get("general.architecture", ""))

    def get(self, key: str, default: Any = None) -> Any:
        """Return the field `ARCHITECTURE.key`, such as `llama.block_count`."""
        return self.fields.get(f"{self.architecture}.{key}", default)


def compute_tensor_bytes(shape: tuple[int, ...], ggml_type: int) -> int:
    block_size, block_bytes = GGML_BLOCK_SIZES[ggml_type]
    return math.prod(shape) // block_size * block_bytes


def list_shard_names(name: str) -> list[str]:
    """Return the file names of all shards of the split model that `name` belongs to, or `[name]` if it is not split."""
    match = SPLIT_SUFFIX.search(name)
    if not match or not int(match[2]):
        return [name]
    return [SPLIT_SUFFIX.sub(f"-{number:05d}-of-{match[2]}", name) for number in range(1, int(match[2]) + 1)]


def read_header(path: Path) -> Header:
    """Read the header of `path`, including the tensors of all shards if the model is split."""
    header = _read_shard(path)
    shard_count = header.fields.get("split.count", 1)
    if not isinstance(shard_count, int) or shard_count <= 1:
        return header
    names = list_shard_names(path.name)
    if len(names) != shard_count:
        raise ModelError(
            f"{path} has split.count={shard_count}; name the shards NAME-00001-of-{shard_count:05d}.gguf and so on"
        )
    shards = [_read_shard(path.with_name(name)) for name in names]
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    return Header(shards[0].path, shards[0].fields, tensors)


def _read_shard(path: Path) -> Header:
    try:
        if path.is_dir():
            raise ModelError(f"{path} is a directory; specify a GGUF file in it")
        file_stat = path.stat()
        return _read_file(path, file_stat.st_size, (file_stat.st_ino, file_stat.st_mtime_ns, file_stat.st_ctime_ns))
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist; check the path, or {_REFETCH_HINT}") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


def reject_lfs_pointer(path: Path, first_bytes: bytes) -> None:
    """Reject the stub that replaces a large file in a clone without Git LFS. `first_bytes` is the start of `path`."""
    if first_bytes.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is only a Git LFS pointer; install Git LFS, and run `git lfs pull` in its directory")


@lru_cache(maxsize=16)
def _read_file(path: Path, size: int, _cache_key: tuple[int, ...]) -> Header:
    """Parse one file's header. Cached, as resolving and loading a model both call it, and a vocabulary takes 0.1 s."""
    with path.open("rb") as file:
        first_bytes = file.read(64)
        reject_lfs_pointer(path, first_bytes)
        if not first_bytes.startswith(b"GGUF"):
            raise ModelError(f"{path} is not a GGUF file; specify a .gguf file, a checkpoint directory or a hub name")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                header = _parse_header(path, _Cursor(data))
            except struct.error, OverflowError:
                raise ModelError(f"{path} is truncated inside its header; {_REFETCH_HINT}") from None
            except KeyError, TypeError, ZeroDivisionError, RecursionError:
                raise ModelError(f"{path} has a corrupt header; {_REFETCH_HINT}") from None
    expected_size = max((tensor.offset + tensor.nbytes for tensor in header.tensors.values()), default=0)
    if expected_size > size:
        raise ModelError(f"{path} is truncated: it has {size:,} of {expected_size:,} bytes; {_REFETCH_HINT}")
    return header


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.offset = 4  # after the "GGUF" magic

    def read_values(self, code: str, count: int = 1) -> tuple[Any, ...]:
        struct_format = f"<{count}{code}"
        values = struct.unpack_from(struct_format, self.data, self.offset)
        self.offset += struct.calcsize(struct_format)
        return values

    def read_string(self) -> str:
        text: bytes = self.read_values("s", self.read_values("Q")[0])[0]
        return text.decode(errors="replace")

    def read_value(self, value_type: int) -> Any:
        """Read the next value. Skip an array longer than `_MAX_ARRAY_LENGTH`, and return None."""
        if value_type == _STRING:
            return self.read_string()
        if value_type != _ARRAY:
            return self.read_values(_STRUCT_CODES[value_type])[0]
        (item_type,), (count,) = self.read_values("I"), self.read_values("Q")
        if count <= _MAX_ARRAY_LENGTH:
            return [self.read_value(item_type) for _ in range(count)]
        if item_type != _STRING:
            self.offset += count * struct.calcsize(f"<{_STRUCT_CODES[item_type]}")
            return None
        unpack_length, data, offset = struct.Struct("<Q").unpack_from, self.data, self.offset
        for _ in range(count):
            offset += 8 + unpack_length(data, offset)[0]
        self.offset = offset
        return None


def _parse_header(path: Path, cursor: _Cursor) -> Header:
    (version,) = cursor.read_values("I")
    if version not in (2, 3):
        raise ModelError(f"{path} is GGUF version {version}; only little-endian 2 and 3 are supported; {_REFETCH_HINT}")
    num_tensors, num_fields = cursor.read_values("Q", 2)
    fields = {}
    for _ in range(num_fields):
        key = cursor.read_string()
        value = cursor.read_value(cursor.read_values("I")[0])
        if value is not None:
            fields[key] = value
    tensor_entries = []
    for _ in range(num_tensors):
        name = cursor.read_string()
        shape = cursor.read_values("Q", cursor.read_values("I")[0])
        (ggml_type,), (offset,) = cursor.read_values("I"), cursor.read_values("Q")
        if ggml_type not in GGML_BLOCK_SIZES:
            raise ModelError(
                f"{path} has tensors of type {ggml_type}, which this llama.cpp build does not support; "
                "use another quantization"
            )
        tensor_entries.append((name, shape, ggml_type, offset))
    alignment = fields.get("general.alignment", 32)
    data_offset = math.ceil(cursor.offset / alignment) * alignment
    tensors = {
        name: TensorInfo(path, shape, ggml_type, data_offset + offset, compute_tensor_bytes(shape, ggml_type))
        for name, shape, ggml_type, offset in tensor_entries
    }
    return Header(path, fields, tensors)
