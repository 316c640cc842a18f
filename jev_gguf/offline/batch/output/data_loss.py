"""Checks that reject an --update that would discard valid answers, unless --allow-loss is set."""

import logging
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from jev_gguf.errors import JevError
from jev_gguf.offline.batch.output.digests import NO_ROW_KEY, DigestEntry
from jev_gguf.offline.batch.output.row_formats import RowFormat
from jev_gguf.offline.batch.output.writer import iter_complete_records

log = logging.getLogger(__name__)

# Without ids, an edited row is indistinguishable from a new one. If the output has at least this many answered rows,
# each row whose content is no longer in the input counts as removed, which detects a wrong input file.
_MIN_ANSWERS_FOR_CONTENT_CHECK = 10


class _WrittenRow(NamedTuple):
    id: str
    key: str
    error: str

    @property
    def parent_id(self) -> str:
        """The id of the file or row that this page or window belongs to. Window ids change when the text is edited."""
        return re.sub(r"#(page|char|t)=[\w=&,.]*$", "", self.id)


def check_dropped_questions(output_path: Path, previous_ids: Collection[str], current_ids: Collection[str]) -> None:
    """Reject an update that drops more than half of the output's questions, which suggests the wrong --questions."""
    dropped_ids = [question_id for question_id in previous_ids if question_id not in current_ids]
    if 2 * len(dropped_ids) > len(previous_ids):
        raise JevError(
            f"{len(dropped_ids)} of the {len(previous_ids)} questions in {output_path}, such as {dropped_ids[0]!r}, "
            "are not in --questions, so the output was not modified. If this is intended, add --allow-loss"
        )


def check_data_loss(
    output_path: Path,
    staging_path: Path,
    row_format: RowFormat,
    read_entries: Callable[[Path], Iterator[DigestEntry]],
    reused_row_keys: set[str],
    *,
    has_generated_ids: bool,
    has_stable_keys: bool,
    allow_loss: bool,
) -> None:
    """Compare the staging file with the output, and reject errors that replace answers or the removal of most rows.

    `reused_row_keys` identifies the rows that reused an answer. `has_generated_ids` means that ids are row numbers.
    `has_stable_keys` means that a row with unchanged content has the same row key in both files.
    """
    new_rows = list(_iter_written_rows(staging_path, row_format, read_entries(staging_path)))
    new_keys = {NO_ROW_KEY, *(row.key for row in new_rows)}
    new_parent_ids = {row.parent_id for row in new_rows}
    previous_rows = list(_iter_written_rows(output_path, row_format, read_entries(output_path)))
    answered_rows = [row for row in previous_rows if not row.error]
    stale_rows = [row for row in answered_rows if row.key not in reused_row_keys]
    stale_ids = {row.id for row in stale_rows} | {row.parent_id for row in stale_rows}
    failed_rows = [row for row in new_rows if row.error and row.id in stale_ids]
    if has_generated_ids and stale_rows:
        # A row's number changes when it moves, so a matching id is not sufficient: the error count must also increase.
        # If no id matches, any readable row that fails (such as for a missing image) may be a moved stale row.
        has_more_errors = sum(bool(row.error) for row in new_rows) > len(previous_rows) - len(answered_rows)
        failed_rows = failed_rows or [row for row in new_rows if row.error and row.key != NO_ROW_KEY]
        failed_rows = failed_rows if has_more_errors else []
    should_match_by_content = (
        has_generated_ids and has_stable_keys and len(answered_rows) >= _MIN_ANSWERS_FOR_CONTENT_CHECK
    )
    removed_rows = [
        row
        for row in stale_rows
        if row.parent_id not in new_parent_ids or (should_match_by_content and row.key not in new_keys)
    ]

    hint = f"so {output_path} was not modified. If this is intended, add --allow-loss"
    if failed_rows and not allow_loss:
        failed_row = failed_rows[0]
        raise JevError(
            f"errors would replace {len(failed_rows)} of the existing answers, "
            f"as in row {failed_row.id} ({failed_row.error}), {hint}"
        )
    if 2 * len(removed_rows) > len(answered_rows) and not allow_loss:
        raise JevError(
            f"{len(removed_rows)} of the {len(answered_rows)} answers are for rows that are not in the input, {hint}"
        )
    reused_count = len(answered_rows) - len(stale_rows)
    log.info(
        "Of %d answers: %d kept, %d replaced, %d removed.",
        len(answered_rows),
        reused_count,
        len(stale_rows) - len(removed_rows),
        len(removed_rows),
    )


def _iter_written_rows(path: Path, row_format: RowFormat, entries: Iterator[DigestEntry]) -> Iterator[_WrittenRow]:
    records = zip(iter_complete_records(path, row_format), entries, strict=False)
    if row_format.header:
        next(records, None)
    for record, entry in records:
        row_id, error = row_format.parse_id_and_error(record)
        yield _WrittenRow(row_id, entry.row_key, error)
