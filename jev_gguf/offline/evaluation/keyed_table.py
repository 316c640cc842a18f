"""A table whose records refer to the rows of another input by id: a labels file or a batch output."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from jev_gguf.errors import JevError
from jev_gguf.offline.inputs.tables.header import list_header_candidates
from jev_gguf.offline.inputs.tables.records import Grid, TableRecord, find_record_error


class KeyedTable:
    def __init__(self, file: Grid, id_names: Collection[str], value_names: Collection[str], hint: str) -> None:
        """Find the header: the first line with one of `id_names` and one of `value_names`, both already normalized."""

        def count_matched_groups(record: TableRecord) -> int:
            return sum(any(name in name_group for name in record.names) for name_group in (id_names, value_names))

        self._file = file
        self.header = max(list_header_candidates(file, {*id_names, *value_names}), key=count_matched_groups)
        if count_matched_groups(self.header) < 2:
            raise JevError(f"{file.path}, line {self.header.line} contains {self.header}; {hint}")
        self.names = self.header.names
        self.id_index = self.find_column(next(name for name in id_names if name in self.names))

    def find_column(self, name: str) -> int:
        if self.names.count(name) > 1:
            raise JevError(f"{self._file.path} has two columns named {name!r}; rename one")
        return self.names.index(name)

    def iter_records(self) -> Iterator[TableRecord]:
        for record in self._file.iter_records_below(self.header):
            if error_message := find_record_error(self._file, self.header, record):
                raise JevError(f"{self._file.path}: {error_message}")
            if record.names != self.names:  # concatenated exports repeat their header
                yield record


def match_ids(table_ids: Iterable[str], row_ids: Collection[str]) -> dict[str, str]:
    """Map each of `table_ids` to the equal id in `row_ids`, or else to a unique match under `_normalize_id`."""
    table_ids = set(table_ids)
    unmatched_ids = [row_id for row_id in row_ids if row_id not in table_ids]
    counts = Counter(map(_normalize_id, unmatched_ids))
    ids_by_normalized = {
        _normalize_id(row_id): row_id for row_id in unmatched_ids if counts[_normalize_id(row_id)] == 1
    }
    matches = {
        table_id: table_id if table_id in row_ids else ids_by_normalized.get(_normalize_id(table_id))
        for table_id in table_ids
    }
    return {table_id: row_id for table_id, row_id in matches.items() if row_id is not None}


def _normalize_id(row_id: str) -> str:
    """Undo changes that Windows, macOS and spreadsheets make to an id, and remove the `'` that escapes a formula."""
    text = " ".join(unicodedata.normalize("NFC", row_id.casefold()).replace("'", "").split())
    return re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", text.replace("\\", "/").removeprefix("./"))
