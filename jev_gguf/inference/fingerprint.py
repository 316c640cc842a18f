"""Fingerprints the loaded weights, and detects writes to their files, which change the model as it is mmapped."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import ExitStack

from jev_gguf.formats.base import Labels
from jev_gguf.gguf_header import Header
from jev_gguf.models.checksums import get_checksum
from jev_gguf.schema.calibration import Calibration


class WeightFiles:
    """A model's GGUF files, kept open so that an in-place write is detected and a rename over a path is ignored."""

    def __init__(self, headers: Sequence[Header]) -> None:
        self._headers = headers
        paths = dict.fromkeys(tensor.path for header in headers for tensor in header.tensors.values())
        with ExitStack() as stack:
            self._files = {path: stack.enter_context(path.open("rb", buffering=0)) for path in paths}
            self._file_stats = self._read_file_stats()
            self.samples = self._read_samples()
            self.checksum = get_checksum(headers, self._files)  # detects edits outside the samples
            self._stack = stack.pop_all()
        self._overwritten = False

    def close(self) -> None:
        self._files = {}
        self._stack.close()

    def is_overwritten(self) -> bool:
        """Return whether a file's contents changed, not only its mtime. Fast enough to call on every request."""
        if self._overwritten or not self._files:
            return self._overwritten
        file_stats = self._read_file_stats()
        if file_stats != self._file_stats:
            resized = [size for size, _ in file_stats] != [size for size, _ in self._file_stats]
            self._overwritten = resized or get_checksum(self._headers, self._files) != self.checksum
            self._file_stats = file_stats
        return self._overwritten

    def _read_file_stats(self) -> list[tuple[int, int]]:
        stat_results = [os.fstat(file.fileno()) for file in self._files.values()]
        return [(stat_result.st_size, stat_result.st_mtime_ns) for stat_result in stat_results]

    def _read_samples(self) -> list[bytes]:
        """Return, per header, the first KiB of every tensor, which cheaply identifies a fine-tune or quantization."""
        samples = []
        for header in self._headers:
            tensor_samples = []
            for tensor in header.tensors.values():
                self._files[tensor.path].seek(tensor.offset)
                tensor_samples.append(self._files[tensor.path].read(min(tensor.nbytes, 1024)))
            samples.append(b"".join(tensor_samples))
        return samples


def compute_digest(parts: Sequence[object], samples: Sequence[bytes]) -> str:
    """Hash `parts` and the weight `samples`. Users' files store the digests, so the hashed text must never change.

    Each part is `Labels`, a `Calibration`, or built from plain strings, numbers, None, lists, tuples and dicts.
    """
    text = "[" + ", ".join(map(_serialize_for_hash, parts)) + "]"
    return hashlib.sha256(text.encode() + b"".join(samples)).hexdigest()[:16]


def _serialize_for_hash(part: object) -> str:
    if isinstance(part, Labels):
        return f"Labels(texts={part.texts!a}, tokens={part.tokens!a})"
    if isinstance(part, Calibration):
        return f"Calibration(temperatures={part.temperatures!a}, priors={part.priors!a})"
    return ascii(part)
