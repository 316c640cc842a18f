"""Prevent generated row ids, which are row numbers, from colliding with explicit ids."""

from collections.abc import Iterator
from dataclasses import replace

from jev_gguf.offline.inputs.rows import Row, RowSource

_PREFIX = "row "


class DistinctIdSource:
    """Prefixes a generated id with "row " until it differs from every explicit id."""

    def __init__(self, source: RowSource) -> None:
        self._source = source
        self.compute_digest = source.compute_digest
        self._reserved_ids: set[str] = set()
        if any(not row.has_generated_id for row in source.iter_rows()):
            generated_ids = {str(row.id) for row in source.iter_rows() if row.has_generated_id}
            if generated_ids:
                explicit_ids = (str(row.id) for row in source.iter_rows() if not row.has_generated_id)
                self._reserved_ids = {row_id for row_id in explicit_ids if row_id.replace(_PREFIX, "") in generated_ids}

    def iter_rows(self) -> Iterator[Row]:
        for row in self._source.iter_rows():
            while row.has_generated_id and str(row.id) in self._reserved_ids:
                row = replace(row, id=f"{_PREFIX}{row.id}")
            yield row
