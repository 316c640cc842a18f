"""Sanity checks on a sample of table or JSONL columns: a `state` that is not the model input, and unloaded media."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from jev_gguf.errors import JevError
from jev_gguf.offline.inputs.column_names import MEDIA_NAMES, STATE_NAMES
from jev_gguf.offline.inputs.media_names import is_media_name, parse_media_names
from jev_gguf.offline.inputs.rows import InputOptions

log = logging.getLogger(__name__)

SAMPLE_ROWS = 200
# Column name -> its non-blank values in the first SAMPLE_ROWS rows.
type ColumnSample = Mapping[str, Sequence[object]]


def truncate_value(value: object) -> object:
    """Truncate `value` to the size that these checks need, because a cell can contain an entire encoded image."""
    if isinstance(value, list):
        return [truncate_value(item) for item in value[:8] if isinstance(item, str)]
    return value[:1000] if isinstance(value, str) else {} if isinstance(value, dict) else value


def validate_state_column(path: Path, states: Sequence[object], other_columns: ColumnSample) -> None:
    """Reject a `state` column that appears to be a status or a location, as in ticket exports and address lists.

    `states` are its values, and `other_columns` are the columns that would not be sent to the model. It is rejected if
    its values are short and also have at most three words, or repeat, or have fewer words than another column.
    """
    if not states or not other_columns or any(isinstance(state, dict | list) for state in states):
        return
    texts = [str(state) for state in states]
    max_bytes = max(len(text.encode(errors="replace")) for text in texts)  # bytes, for scripts without spaces
    is_short = max_bytes <= 32 and all(len(text.split()) <= 3 for text in texts)
    has_repeats = 2 * len(set(texts)) <= len(texts)
    longest_column = max(other_columns, key=lambda name: _count_words(other_columns[name]))
    has_longer_column = _count_words(other_columns[longest_column]) > _count_words(texts)
    if is_short or (max_bytes <= 64 and (has_repeats or has_longer_column)):
        raise JevError(
            f"{path} has a 'state' with values such as {texts[0]!r}, which may be a status or a location; select what "
            f"to send with --column, such as --column {longest_column}, or --column state if that is intended"
        )


def validate_media_columns(
    path: Path,
    input_options: InputOptions,
    unloaded_columns: ColumnSample,
    state_columns: Collection[str],
    loads_media: bool,
) -> None:
    """Raise or warn if a column in `unloaded_columns` lists media files.

    `loads_media` is whether media files are loaded from another column.
    """
    for column, values in unloaded_columns.items():
        if not is_media_column(column, values):
            continue
        sends_only_file_names = list(state_columns) == [column] and not input_options.columns
        if not loads_media and (sends_only_file_names or input_options.media_allowed):
            alternative = (
                "omit --media-root and --media-host" if input_options.media_allowed else f"use --column {column}"
            )
            raise JevError(
                f"{path} lists images or videos in {column!r}; load them with --media-column {column}, "
                f"or {alternative} to decide without them"
            )
        log.warning("The files named in %r are not loaded; --media-column %s would load them", column, column)


def is_media_column(column: str, values: Sequence[object]) -> bool:
    """Return whether most `values` are media file names. A word limit excludes sentences that end in a file name."""
    max_words = 1 if column in STATE_NAMES else 12 if column in MEDIA_NAMES else 5
    names = [name for value in values for name in parse_media_names(value)]
    return 2 * sum(is_media_name(name) and len(str(name).split()) <= max_words for name in names) > len(names)


def _count_words(values: Sequence[object]) -> int:
    return sum(word[0].isalpha() for value in values if isinstance(value, str) for word in value.split())
