"""Atomic file writes, locks and disk checks, so that a crash, a full disk or a second process corrupts no file."""

import hashlib
import itertools
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jev_gguf.errors import JevError, ModelError

log = logging.getLogger(__name__)


def commit_file(staging_path: Path, target: Path) -> None:
    """Flush `staging_path` to disk, and atomically rename it to `target`."""
    # Without fsync, a power failure can leave the renamed file with blocks that were never written.
    with staging_path.open("r+b") as file:
        os.fsync(file.fileno())
    staging_path.replace(target)


def write_text_atomically(path: Path, text: str) -> None:
    staging_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        staging_path.write_text(text, encoding="utf-8", errors="backslashreplace")
        commit_file(staging_path, path)
    finally:
        staging_path.unlink(missing_ok=True)


def create_backup(path: Path, reason: str) -> None:
    """Copy `path` to an unused `NAME.backup[N]` before it is overwritten, and log "PATH REASON" as a warning."""
    candidates = (path.with_name(f"{path.name}.backup{number or ''}") for number in itertools.count())
    backup_path = next(candidate for candidate in candidates if not candidate.exists())
    shutil.copy2(path, backup_path)
    log.warning("%s %s, so it is backed up as %s", path, reason, backup_path.name)


@contextmanager
def acquire_file_lock(lock_path: Path, busy_error: JevError) -> Iterator[None]:
    """Hold a lock file, or raise `busy_error` if another process holds it. A killed process's lock is released."""
    from filelock import FileLock, Timeout

    try:
        lock = FileLock(lock_path).acquire(timeout=0)
    except Timeout:
        raise busy_error from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file
                lock_path.unlink()


def find_existing_ancestor(directory: Path) -> Path:
    return next(path for path in (directory, *directory.parents) if path.exists())


def get_free_disk_bytes(directory: Path) -> int:
    return shutil.disk_usage(find_existing_ancestor(directory)).free


def require_disk_space(directory: Path, required_bytes: int, operation: str, setting: str) -> None:
    """Raise ModelError if `directory` has under `required_bytes` free. `setting` is the option that selects it."""
    available_bytes = get_free_disk_bytes(directory)
    if required_bytes > available_bytes:
        raise ModelError(
            f"{operation} needs {required_bytes / 1e6:,.0f} MB in {directory} and "
            f"{available_bytes / 1e6:,.0f} MB is free; free up space, or set {setting} to a directory on another disk"
        )


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
