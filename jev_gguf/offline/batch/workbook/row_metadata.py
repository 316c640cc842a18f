"""The hidden metadata column, which links a worksheet row to its result and identifies the cells that a batch wrote.

The metadata moves with its row, so it remains valid after a sort, or when an older copy is saved over a newer workbook.
The format is `VERSION ID_HASH CONTENT_HASH`, followed by a checksum of the header and value of each batch-written cell.
"""

import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from openpyxl.utils.datetime import WINDOWS_EPOCH

from jev_gguf.common.versioned_json import check_version
from jev_gguf.offline.batch.output.digests import compute_digest
from jev_gguf.offline.inputs.tables.cell_text import format_cell

HEADER = "jev.marks"  # of the metadata column
VERSION = 1
MAX_COLUMNS = 3600  # per worksheet; the checksums of more columns would not fit in one metadata cell
BOOLEAN_FORMULAS = {"=TRUE()": "TRUE", "=FALSE()": "FALSE"}  # LibreOffice saves booleans as these formulas
_VERSION_PATTERN = re.compile(r"v(\d+) (.*)")
_FIELDS_PATTERN = re.compile(r"[0-9a-f]{16} [0-9a-f]{16}( [0-9a-f]{8})*")


class RowMetadata(NamedTuple):
    id_hash: str  # equals `content_hash` for a row without an id, since row numbers change
    content_hash: str  # of the row's input text and media
    checksums: frozenset[str] = frozenset()  # `compute_checksum` of each cell that `jev-gguf batch` wrote

    @classmethod
    def parse(cls, value: object) -> RowMetadata | None:
        match = _VERSION_PATTERN.fullmatch(value) if isinstance(value, str) else None
        if not match:
            return None
        check_version(f"the workbook's column {HEADER}", int(match[1]), VERSION)
        if not _FIELDS_PATTERN.fullmatch(match[2]):
            return None
        id_hash, content_hash, *checksums = match[2].split()
        return cls(id_hash, content_hash, frozenset(checksums))

    @property
    def has_generated_id(self) -> bool:
        return self.id_hash == self.content_hash

    def serialize(self, checksums: Iterable[str]) -> str:
        return " ".join([f"v{VERSION}", self.id_hash, self.content_hash, *sorted(checksums)])


def hash_row_id(row_id: object) -> str:
    return compute_digest(normalize_cell_text(row_id).encode())[:16]


def normalize_cell_text(value: object) -> str:
    """Convert a cell value to text, removing differences that re-saving the workbook can introduce."""
    if isinstance(value, str):
        # Undo the `_x005F_` escape of an underscore, as openpyxl does when it reads Excel's shared strings.
        value = value.replace("x005F_", "")
    return "" if value is None else format_cell(value, "General", WINDOWS_EPOCH)


def compute_checksum(header: str, value: object) -> str:
    """Return the CRC-32 of a cell's header and normalized value.

    The text 007 and the number 7 have the same checksum, so an id that a spreadsheet program converted to a number is
    not treated as a manual edit, and is rewritten as text.
    """
    text = str(value) if type(value) in (int, float) else normalize_cell_text(value)
    text = BOOLEAN_FORMULAS.get(text, text)
    with suppress(ValueError):
        text = f"{float(text):.15g}"
    return f"{zlib.crc32(f'{header}={text}'.encode()):08x}"
