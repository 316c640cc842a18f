"""--update: an index of the previous answers, and the staging file that replaces the output once it is complete."""

import glob
import shutil
from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from jev_gguf.common.files import commit_file
from jev_gguf.offline.batch.output.digests import DigestEntry, compute_digest, read_digests
from jev_gguf.offline.batch.output.paths import get_digests_path, get_rows_path, get_run_record_path, get_staging_path
from jev_gguf.offline.batch.output.row_formats import RowFormat
from jev_gguf.offline.batch.output.writer import iter_complete_records, make_modified_output_error
from jev_gguf.offline.inputs.rows import Body


class _RecordLocation(NamedTuple):
    path: Path
    header: bytes  # the file's CSV header, or b""
    offset: int
    length: int
    answer_keys: frozenset[str]


class PreviousAnswers:
    """Indexes the answers in an output and in the staging files of interrupted updates, by row key and answer key."""

    def __init__(
        self, output_path: Path, row_format: RowFormat, read_entries: Callable[[Path], Iterator[DigestEntry]]
    ) -> None:
        """Index the files. Raise JevError if the output was edited manually, as the update would discard the edits."""
        self._format = row_format
        self._read_entries = read_entries
        # A row's first record is its primary location, and usually holds all its answers. Only the answers that it
        # lacks get an entry in `_extra_locations`, keyed by (row key, answer key).
        self._primary_locations: dict[str, _RecordLocation] = {}
        self._extra_locations: dict[tuple[str, str], _RecordLocation] = {}
        self._key_sets: dict[tuple[str, ...], frozenset[str]] = {}  # interns the sets of answer keys, to save memory
        first_modified_row = self._index_file(output_path)
        if first_modified_row is not None:
            raise make_modified_output_error(output_path, max(1, first_modified_row), "update")
        for staging_path in _list_archived_staging_files(output_path):
            self._index_file(staging_path)

    def find(self, row_key: str, answer_keys: dict[str, str]) -> Body:
        """Return the row's stored answers that match `answer_keys`. That dict and the result are by question id."""
        primary_location = self._primary_locations.get(row_key)
        question_ids_by_location: dict[_RecordLocation, list[str]] = {}
        for question_id, answer_key in answer_keys.items():
            is_in_primary = primary_location and answer_key in primary_location.answer_keys
            location = primary_location if is_in_primary else self._extra_locations.get((row_key, answer_key))
            if location:
                question_ids_by_location.setdefault(location, []).append(question_id)
        matches: Body = {}
        for location, question_ids in question_ids_by_location.items():
            with location.path.open("rb") as file:
                file.seek(location.offset)
                answers = self._parse_answers(file.read(location.length), location.header)
            matches |= {question_id: answers[question_id] for question_id in question_ids if question_id in answers}
        return matches

    def _index_file(self, output_path: Path) -> int | None:
        """Index one file up to its first modified row. Return that row's number, or None. A CSV header is row 0."""
        path = get_rows_path(output_path)
        entries = self._read_entries(output_path)
        header, offset = b"", 0
        first_row_number = 0 if self._format.header else 1
        with path.open("rb") as file:
            for row_number, (record, is_complete) in enumerate(self._format.iter_records(file), first_row_number):
                entry = next(entries, DigestEntry())
                if not is_complete:  # truncated by a killed run, or an editor removed the line terminator
                    is_unmodified = entry.record_digest in (
                        compute_digest(record.rstrip(b"\r") + terminator) for terminator in (b"\n", b"\r\n")
                    )
                    return None if is_unmodified or not self._parse_answers(record, header) else row_number
                if compute_digest(record) != entry.record_digest:
                    return row_number
                if not row_number:
                    header = record
                elif entry.answer_keys and self._parse_answers(record, header):
                    keys = self._key_sets.setdefault(entry.answer_keys, frozenset(entry.answer_keys))
                    self._add_location(entry.row_key, _RecordLocation(path, header, offset, len(record), keys))
                offset += len(record)
        return None

    def _add_location(self, row_key: str, location: _RecordLocation) -> None:
        primary_location = self._primary_locations.setdefault(row_key, location)
        extra_keys = location.answer_keys - primary_location.answer_keys
        self._extra_locations |= {(row_key, answer_key): location for answer_key in extra_keys}

    def _parse_answers(self, record: bytes, header: bytes) -> Body:
        try:
            return (self._format.parse_answers(record, header) or {}) if self._format.matches_format(record) else {}
        except ValueError:
            return {}


def _list_archived_staging_files(output_path: Path) -> list[Path]:
    staging_path = get_staging_path(output_path)
    return [
        path for path in staging_path.parent.glob(f"{glob.escape(staging_path.name)}-*") if path.suffix != ".digests"
    ]


def archive_staging_file(output_path: Path) -> None:
    """Rename an interrupted update's staging file, so the new update can reuse its answers for unchanged rows."""
    staging_path = get_staging_path(output_path)
    if staging_path.exists() and get_digests_path(staging_path).exists():
        archive_path = staging_path.with_name(f"{staging_path.name}-{len(_list_archived_staging_files(output_path))}")
        get_run_record_path(staging_path).unlink(missing_ok=True)
        get_digests_path(staging_path).replace(get_digests_path(archive_path))
        staging_path.replace(archive_path)
    _delete_staging_file(staging_path)


def commit_staging_file(output_path: Path) -> None:
    shutil.copymode(get_rows_path(output_path), get_staging_path(output_path))
    commit_file(get_staging_path(output_path), get_rows_path(output_path).resolve())
    _commit_sidecar_files(output_path)


def finish_interrupted_commit(output_path: Path, row_format: RowFormat) -> None:
    """Complete an update that was killed after replacing the output, if the output matches the staging digests."""
    staging_path = get_staging_path(output_path)
    if get_run_record_path(staging_path).exists() and not staging_path.exists() and get_rows_path(output_path).exists():
        expected_digests = (entry.record_digest for entry in read_digests(staging_path))
        actual_digests = map(compute_digest, iter_complete_records(output_path, row_format))
        if all(actual == expected for actual, expected in zip_longest(actual_digests, expected_digests)):
            _commit_sidecar_files(output_path)


def _commit_sidecar_files(output_path: Path) -> None:
    # Copy the digests, do not move them: `finish_interrupted_commit` reads them while the staging run record exists.
    shutil.copyfile(get_digests_path(get_staging_path(output_path)), get_digests_path(output_path))
    shutil.move(get_run_record_path(get_staging_path(output_path)), get_run_record_path(output_path))
    discard_staging_files(output_path)


def discard_staging_files(output_path: Path) -> None:
    for staging_path in (get_staging_path(output_path), *_list_archived_staging_files(output_path)):
        _delete_staging_file(staging_path)


def _delete_staging_file(staging_path: Path) -> None:
    for path in (get_run_record_path(staging_path), staging_path, get_digests_path(staging_path)):
        path.unlink(missing_ok=True)
