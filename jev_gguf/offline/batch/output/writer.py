"""Writes the output file. Rows are appended in input order, so an interrupted run resumes after the last complete one.

A record is the bytes of one JSONL line, or of one CSV row or header. The `.digests` sidecar has one entry per record.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from jev_gguf.common.files import acquire_file_lock, create_backup
from jev_gguf.errors import JevError, RequestError
from jev_gguf.offline.backends.base import RowResult
from jev_gguf.offline.batch.output.digests import NO_ROW_KEY, DigestEntry, DigestWriter, compute_digest, read_digests
from jev_gguf.offline.batch.output.keys import RowKeys
from jev_gguf.offline.batch.output.paths import get_rows_path
from jev_gguf.offline.batch.output.row_formats import RowFormat
from jev_gguf.offline.batch.output.run_record import RunMetadata, write_run_record
from jev_gguf.offline.batch.review import Review
from jev_gguf.offline.inputs.rows import Body, Row, RowIteratorFactory


@contextmanager
def lock_output(output_path: Path) -> Iterator[None]:
    if output_path.exists() and not output_path.is_file():
        raise JevError(f"{output_path} is not a regular file; --out must be a file path")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    busy_error = JevError(f"another run is writing {output_path}; wait for it, or choose another --out")
    with acquire_file_lock(output_path.with_name(f".{output_path.name}.jev-lock"), busy_error):
        yield


class OutputWriter:
    """Appends results to an output file.

    The constructor validates and counts the existing rows. Nothing is written before `open_for_append`.
    """

    def __init__(self, path: Path, row_format: RowFormat, iter_rows: RowIteratorFactory, row_keys: RowKeys) -> None:
        self.path = path
        self.completed_count = self.error_count = self.review_count = 0
        self._format = row_format
        self._iter_rows = iter_rows
        self._row_keys = row_keys
        self._record_count = self._complete_bytes = 0
        self._digest_count = self._digest_bytes = 0  # the number and total size of the entries in the digests file
        self._file: BinaryIO
        self._digests: DigestWriter
        for row, record, entry in self._iter_existing_records():
            self._record_count += 1
            self._complete_bytes += len(record)
            if entry.record_digest:
                self._digest_count += 1
                self._digest_bytes += len(entry.encode())
            if row:
                try:
                    self.error_count += row_format.is_error(record)
                except ValueError:
                    raise make_modified_output_error(path, self.completed_count + 1) from None
                self.completed_count += 1
                self.review_count += row_format.needs_review(record)

    @contextmanager
    def open_for_append(self, metadata: RunMetadata) -> Iterator[None]:
        with ExitStack() as stack:
            self._digests = stack.enter_context(closing(DigestWriter(self.path, self._digest_bytes)))
            if self._digest_count < self._record_count:
                add_missing_digests(self.path, self._format, self._digests, self._digest_count)
            self._file = stack.enter_context(get_rows_path(self.path).open("ab"))
            self._file.truncate(self._complete_bytes)
            if not self._record_count:
                write_run_record(self.path, metadata)
                if self._format.header:
                    self._write(self._format.header)
            yield

    def append(
        self, row: Row, row_key: str, answer_keys: tuple[str, ...], result: RowResult, review: Review | None
    ) -> None:
        self._write(self._format.encode(row, result, review), row_key, answer_keys)
        self.completed_count += 1
        self.error_count += isinstance(result, RequestError)
        self.review_count += bool(review and review.needed)

    def _write(self, record: bytes, row_key: str = NO_ROW_KEY, answer_keys: tuple[str, ...] = ()) -> None:
        self._digests.append(record, row_key, answer_keys)
        self._file.write(record)
        self._file.flush()

    def _matches_row_key(self, row: Row, entry: DigestEntry) -> bool:
        questions = self._row_keys.load_questions(row) if entry.is_version_1 else None
        return entry.row_key in (NO_ROW_KEY, self._row_keys.compute_key(row, questions).digest)

    def _iter_existing_records(self) -> Iterator[tuple[Row | None, bytes, DigestEntry]]:
        """Yield (row, record, digest entry) per complete record; row is None for the header. Reject a modified file."""
        if not get_rows_path(self.path).exists() or not get_rows_path(self.path).stat().st_size:
            next(read_digests(self.path), None)  # raises if an unrelated file has the `.digests` path
            return
        rows, digests, row_number = self._iter_rows(), read_digests(self.path), 0
        with get_rows_path(self.path).open("rb") as file:
            for index, (record, is_complete) in enumerate(self._format.iter_records(file)):
                row = None
                if self._format.header and not index:
                    prefix = self._format.header
                elif row := next(rows, None):
                    prefix = self._format.encode_prefix(row.id)
                else:
                    raise make_modified_output_error(self.path, row_number + 1)
                entry = next(digests, DigestEntry())
                if row and entry.record_digest == compute_digest(record):
                    is_same_row = record.startswith(prefix) and (
                        self._format.is_error(record) or self._matches_row_key(row, entry)
                    )
                    if not is_same_row:
                        raise JevError(
                            f"cannot resume {self.path}: row {row.id} differs from the row that was answered; a "
                            "referenced file, --media-root or the release may have changed. Pass --update to "
                            "recompute such rows"
                        )
                # A power failure can leave NUL bytes in place of the last write.
                if not record.startswith(prefix) and (is_complete or not prefix.startswith(record.rstrip(b"\0"))):
                    raise make_modified_output_error(self.path, row_number + 1)
                row_number += row is not None
                if is_complete:
                    yield row, record, entry


def iter_complete_records(output_path: Path, row_format: RowFormat) -> Iterator[bytes]:
    with get_rows_path(output_path).open("rb") as file:
        yield from (record for record, is_complete in row_format.iter_records(file) if is_complete)


def iter_written_answers(output_path: Path, row_format: RowFormat) -> Iterator[Body]:
    """Yield each row's answers by question id, or an empty dict for an error row."""
    records = iter_complete_records(output_path, row_format)
    header = next(records, b"") if row_format.header else b""
    for record in records:
        try:
            yield row_format.parse_answers(record, header) or {}
        except ValueError:  # a manually edited answer does not prevent resuming
            yield {}


def add_missing_digests(output_path: Path, row_format: RowFormat, digests: DigestWriter, start_index: int) -> None:
    """Append digest entries for the records from `start_index` on. They have no row key, so --update reuses none."""
    for index, record in islice(enumerate(iter_complete_records(output_path, row_format)), start_index, None):
        if not index:
            create_backup(output_path, "has no digests, so manual edits cannot be detected")
        if not row_format.matches_format(record):
            raise make_modified_output_error(output_path, max(1, index + (not row_format.header)), "update")
        digests.append(record)


def make_modified_output_error(output_path: Path, row_number: int, action: str = "resume") -> JevError:
    subject = "it" if get_rows_path(output_path) == output_path else get_rows_path(output_path).name
    return JevError(
        f"cannot {action} {output_path}: from row {row_number}, {subject} differs from what this batch wrote; "
        "move the file or choose another --out"
    )
