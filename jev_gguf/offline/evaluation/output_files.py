"""Write reports, thresholds and calibrations, overwriting only files that the same command wrote."""

import json
import os
from contextlib import suppress
from pathlib import Path

from jev_gguf.common.files import create_backup, write_text_atomically
from jev_gguf.errors import JevError


def validate_output_path(path: Path, signature: str) -> None:
    """Raise unless `path` is safe to write: absent, empty or containing `signature`, in a writable directory.

    Creates the parent directory. Call it before running the model, to fail early.
    """
    if path.exists() and not (path.is_file() and (not path.stat().st_size or signature.encode() in path.read_bytes())):
        raise JevError(f"{path} exists and this command did not write it; move it or choose another name")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise JevError(f"{path.parent} is not writable; choose another directory")


def save_json_with_backup(path: Path, text: str, *sections: str) -> None:
    """Write JSON `text` to `path`, first backing up the old file if a top-level object in `sections` loses a key."""
    with suppress(FileNotFoundError, ValueError):
        previous_content, new_content = json.loads(path.read_bytes()), json.loads(text)
        if any(previous_content.get(section, {}).keys() - new_content[section].keys() for section in sections):
            create_backup(path, "contains values for other questions")
    write_text_atomically(path, text)
