"""A checksum over all of a model's tensors. It is cached, since computing it reads gigabytes."""

import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path

from jev_gguf.common.files import write_text_atomically
from jev_gguf.errors import ModelError
from jev_gguf.gguf_header import Header
from jev_gguf.models import cache

_SUBDIRECTORY = "checksums"
_BLOCK_BYTES = 2**22


def get_checksum(headers: Sequence[Header], files: Mapping[Path, FileIO]) -> str:
    """Return the cached checksum, or compute it. `files` are the open files that contain the tensors of `headers`."""
    file_stats = [os.fstat(file.fileno()) for file in files.values()]
    cache_key = cache.compute_digest(
        [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in file_stats]
    )
    with suppress(OSError, ModelError):
        return (cache.get_root() / _SUBDIRECTORY / cache_key).read_text()
    checksum = _compute_crc32(headers, files)
    with suppress(OSError, ModelError):  # with a read-only cache, it is recomputed at the next start
        write_text_atomically(cache.ensure_subdirectory(_SUBDIRECTORY) / cache_key, checksum)
    return checksum


def _compute_crc32(headers: Sequence[Header], files: Mapping[Path, FileIO]) -> str:
    """Return the CRC-32 of the hyperparameters and tensor data.

    CRC-32 is several times faster than SHA-256, and this checksum need not detect deliberate tampering.
    """
    crc = 0
    for header in headers:
        # Hyperparameters affect the model's output, so they are included. Names and descriptions are not.
        hyperparameters = {
            key: value for key, value in header.fields.items() if key.startswith(f"{header.architecture}.")
        }
        crc = zlib.crc32(ascii(sorted(hyperparameters.items())).encode(), crc)
        for tensor in header.tensors.values():
            file = files[tensor.path]
            file.seek(tensor.offset)
            for start in range(0, tensor.nbytes, _BLOCK_BYTES):
                crc = zlib.crc32(file.read(min(_BLOCK_BYTES, tensor.nbytes - start)), crc)
    return f"{crc:08x}"
