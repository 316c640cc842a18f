"""The run record: a `.run.json` sidecar, written before the first row, that identifies the input, options and model."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from jev_gguf.common.files import write_text_atomically
from jev_gguf.common.names import normalize_name
from jev_gguf.common.versioned_json import read_versioned_json
from jev_gguf.errors import JevError
from jev_gguf.offline.batch.output.paths import get_rows_path, get_run_record_path
from jev_gguf.offline.inputs.rows import InputOptions, Windowing

type RunMetadata = dict[str, Any]
VERSION = 3
_KIND = "jev-gguf batch"
# The earliest version 1 records lack `text_files`. Those runs read no text documents and fewer video formats.
_V1_SKIPPED_SUFFIXES = [".flv", ".m2ts", ".markdown", ".md", ".mts", ".rst", ".text", ".ts", ".txt", ".wmv"]
_V1_DEFAULT_FRAMES = 4  # frames per video window; later versions always store the frame count
_INCOMPATIBLE_CHANGES = {
    "id_column": "--id-column has changed",
    "columns": "--column has changed",
    "media_columns": "--media-column has changed",
    "as_text": "--as-text has changed",
    "windows": "--every, --overlap or --frames has changed",
    "combine": "--combine has changed",
    "sheet": "--sheet has changed",
}
# --update accepts these changes, because its per-row and per-answer cache keys determine which answers they invalidate.
_UPDATABLE_CHANGES = {
    "questions": "the questions have changed",
    "label_columns": "--label-column has changed",
    "fingerprint": "the model or its settings have changed",
    "checksum": "the model's weights have changed",
    "debias": "--debias has changed",
    "input": "the input has changed",
    "header_line": "--header-line has changed",
    "encoding": "--encoding has changed",
    "keep": "--keep has changed",
    "keep_text": "--keep-text has changed",
    "thresholds": "--thresholds has changed",
}
_CHANGE_MESSAGES = _INCOMPATIBLE_CHANGES | _UPDATABLE_CHANGES


def build_run_metadata(
    input_digest: str, input_options: InputOptions, thresholds_digest: str | None, combine: str | None
) -> RunMetadata:
    """Build the part of the run record that does not depend on the model."""
    windows = input_options.windows
    if windows.seconds:
        windows = replace(windows, frames=windows.frames_per_window)
    return {
        "input": input_digest,
        "questions": hash_questions(input_options.questions),
        "question_ids": list(input_options.questions or ()) or None,
        "id_column": input_options.id_name,
        "columns": [*map(normalize_name, input_options.columns)] or None,
        "media_columns": [*map(normalize_name, input_options.media_columns)] or None,
        "label_columns": sorted(map(normalize_name, input_options.label_columns.values())) or None,
        "header_line": input_options.header_line,
        "encoding": input_options.encoding,
        "thresholds": thresholds_digest,
        "keep": list(input_options.keep) or None,
        "keep_text": input_options.keep_text or None,
        "sheet": input_options.sheet,
        "as_text": input_options.as_text or None,
        "windows": None if windows == Windowing() else asdict(windows),
        "combine": combine,
    }


def apply_recorded_frames(output_path: Path, input_options: InputOptions) -> InputOptions:
    """Return `input_options` with the run record's frames per window, if --every is a duration without --frames."""
    if not input_options.windows.seconds or input_options.windows.frames:
        return input_options
    recorded_windows = (read_active_record(output_path) or {}).get("windows") or {}
    return replace(input_options, windows=replace(input_options.windows, frames=recorded_windows.get("frames")))


def hash_questions(questions: dict[str, Any] | None) -> str:
    return hashlib.sha256(json.dumps(questions).encode()).hexdigest()


def find_changed_keys(record: RunMetadata, metadata: RunMetadata) -> list[str]:
    """Return the keys of `metadata` whose values differ from `record`."""
    recorded = {"checksum": metadata.get("checksum"), **record}  # version 1 has no checksum
    if metadata.get("columns") == ["state"] and not record.get("columns"):  # `--column state` equals the default
        recorded["columns"] = ["state"]
    return [key for key in _CHANGE_MESSAGES if key in metadata and recorded.get(key) != metadata[key]]


def reject_changes(output_path: Path, record: RunMetadata, changed_keys: Collection[str], *, updating: bool) -> None:
    rejected_keys = [key for key in changed_keys if not (updating and key in _UPDATABLE_CHANGES)]
    if rejected_keys:
        key = rejected_keys[0]
        update_hint = "pass --update to process only the changes, " if key in _UPDATABLE_CHANGES else ""
        action = "update" if updating else "resume"
        raise JevError(
            f"cannot {action} {output_path}: {_CHANGE_MESSAGES[key]} since it was started with "
            f"{record.get('model')}; {update_hint}delete it to restart, or choose another --out"
        )


def write_run_record(output_path: Path, metadata: RunMetadata) -> None:
    non_null_fields = {key: value for key, value in metadata.items() if value is not None}
    write_text_atomically(
        get_run_record_path(output_path),
        json.dumps({"kind": _KIND, "version": VERSION, **non_null_fields}, indent=2) + "\n",
    )


def update_record(output_path: Path, metadata: RunMetadata) -> None:
    write_run_record(output_path, (read_record(output_path) or {}) | metadata)


def read_active_record(output_path: Path) -> RunMetadata | None:
    """Return the run record, or None if the output has no rows."""
    return read_record(output_path) if _has_rows(output_path) else None


def read_record_for_writing(output_path: Path) -> RunMetadata | None:
    """Like `read_active_record`, but raise JevError if the output is a non-empty file without a run record."""
    record = read_record(output_path)
    if record is None and _has_content(output_path):
        raise JevError(
            f"{output_path} exists without {get_run_record_path(output_path).name}, so it is not a batch output; "
            "move the file or choose another --out"
        )
    return record if _has_rows(output_path) else None


def _has_rows(output_path: Path) -> bool:
    return _has_content(output_path) and _has_content(get_rows_path(output_path))


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def read_record(output_path: Path) -> RunMetadata | None:
    """Return the run record upgraded in memory to VERSION, whether or not the output has rows."""
    path = get_run_record_path(output_path)
    if not path.exists():
        return None
    record = read_versioned_json(path, _KIND, VERSION, "move the file or choose another --out")
    for upgrade in (_upgrade_v1_record, _upgrade_v2_record)[record["version"] - 1 :]:
        record = upgrade(record)
    return record


def _upgrade_v1_record(record: RunMetadata) -> RunMetadata:
    """Upgrade to version 2, which stores `id_column` separately. In both, a missing key means the flag was not set."""
    id_column, *columns = record["columns"]
    skipped_suffixes = [] if record.get("text_files") else _V1_SKIPPED_SUFFIXES
    windows = record.get("windows")
    if windows and windows["seconds"] and not windows["frames"]:
        record = record | {"windows": windows | {"frames": _V1_DEFAULT_FRAMES}}
    return record | {
        "version": 2,
        "id_column": id_column,
        "columns": columns or None,
        "unread_suffixes": skipped_suffixes,
    }


def _upgrade_v2_record(record: RunMetadata) -> RunMetadata:
    """Upgrade to version 3, in which `label_column` becomes a list. Version 2 has no `question_ids` to carry over."""
    label_column = record.get("label_column")
    return record | {"version": 3, "label_columns": [label_column] if label_column else None}
