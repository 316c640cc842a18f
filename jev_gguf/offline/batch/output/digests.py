"""The `.digests` sidecar file, which lets --update determine which stored answers are still valid.

After its header, the file has one line per output record (a JSONL line, or a CSV row or header). The line holds the
cache key of the input row, the record's digest, and one cache key per answer; `keys.py` computes the keys. Each line is
written before its record, so a killed run leaves no record without a line. Version 1 lines have no answer keys, and
remain unchanged when a run is resumed.
"""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from jev_gguf.errors import JevError
from jev_gguf.offline.batch.output.paths import get_digests_path

_HEADER = b"jev-gguf batch digests, version 2\n"
_V1_HEADER = b"jev-gguf batch digests, version 1\n"
_ENTRY_PATTERN = re.compile(rb"[0-9a-f]{32} [0-9a-f]{32}( [0-9a-f]{16})*\n")
NO_ROW_KEY = "0" * 32  # the row key of a CSV header, an unreadable row, or a record whose input is unknown


def compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class DigestEntry(NamedTuple):
    row_key: str = NO_ROW_KEY
    record_digest: str = ""
    answer_keys: tuple[str, ...] = ()

    @property
    def is_version_1(self) -> bool:
        return self.row_key != NO_ROW_KEY and not self.answer_keys

    def encode(self) -> bytes:
        return " ".join([self.row_key, self.record_digest, *self.answer_keys]).encode() + b"\n"


def read_digests(output_path: Path) -> Iterator[DigestEntry]:
    """Yield one entry per record, stopping at the first incomplete or invalid line."""
    path = get_digests_path(output_path)
    with suppress(FileNotFoundError), path.open("rb") as file:
        header = file.readline(100).rstrip(b"\0")  # the header may be truncated too
        if not (_HEADER.startswith(header) or _V1_HEADER.startswith(header)):
            raise JevError(
                f"{path} is not a batch digests file of version 1 or 2; "
                "upgrade jev-gguf, move the file or choose another --out"
            )
        for line in file:
            if not _ENTRY_PATTERN.fullmatch(line):
                return
            row_key, record_digest, *answer_keys = line.decode().split()
            yield DigestEntry(row_key, record_digest, tuple(answer_keys))


class DigestWriter:
    def __init__(self, output_path: Path, retained_bytes: int) -> None:
        """Truncate the file to its header plus `retained_bytes` of entries, which the caller has already read."""
        self._file: BinaryIO = get_digests_path(output_path).open("r+b" if retained_bytes else "wb")
        self._file.write(_HEADER)
        self._file.seek(len(_HEADER) + retained_bytes)
        self._file.truncate()

    def append(self, record: bytes, row_key: str = NO_ROW_KEY, answer_keys: tuple[str, ...] = ()) -> None:
        self._file.write(DigestEntry(row_key, compute_digest(record), answer_keys).encode())
        self._file.flush()

    def close(self) -> None:
        self._file.close()
