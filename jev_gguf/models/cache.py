"""The cache directory, its layout version and its locks. docs/models.md describes its contents."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from jev_gguf.common.files import acquire_file_lock, write_text_atomically
from jev_gguf.errors import ModelError

log = logging.getLogger(__name__)
LAYOUT_VERSION = 1
# Part of each conversion's cache key, and stored in its manifest. Change it only to invalidate existing conversions.
# Release 0.1.0 hashed its package version into the key, so this value keeps that release's conversions valid.
CONVERTER_VERSION = "0.1.0"
_REMOVAL_LOCK = "removal"  # lock held for the duration of a removal, and briefly while a usage lock is created
LISTING_FILE = ".listing.json"  # in a download directory: the hub's file listing for the repository


def get_configured_path() -> Path:
    if home := os.environ.get("JEV_HOME"):
        return Path(home).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "jev-gguf"


def get_root() -> Path:
    """Return the cache directory, which may not exist yet. Raise ModelError if its layout version is unsupported."""
    directory = get_configured_path()
    try:
        version = (directory / "VERSION").read_text(encoding="utf-8-sig", errors="replace").strip()
    except FileNotFoundError:
        return directory
    if version != str(LAYOUT_VERSION):
        raise ModelError(
            f"the cache in {directory} has layout {version[:20]!r}, but this jev-gguf supports layout "
            f"{LAYOUT_VERSION}; upgrade jev-gguf, or set JEV_HOME to another directory"
        )
    return directory


def ensure_subdirectory(name: str) -> Path:
    """Create and return the cache subdirectory `name`, and write the cache's VERSION file if it is missing."""
    directory = get_root() / name
    version_file = directory.with_name("VERSION")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if not version_file.exists():
            write_text_atomically(version_file, f"{LAYOUT_VERSION}\n")
    except OSError as error:
        raise ModelError(f"cannot write the cache in {directory.parent}: {error.strerror}; set JEV_HOME") from error
    return directory


def make_slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._]+", "-", text).strip("-.")[-60:]


def compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:10]


@contextmanager
def acquire_lock(name: str, activity: str) -> Iterator[None]:
    """Acquire the interprocess lock `name`, blocking if necessary. It is released if its holder is killed."""
    from filelock import FileLock, Timeout

    file_lock = FileLock(ensure_subdirectory("locks") / f"{name}.lock")
    try:
        file_lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another process that is %s.", activity)
        file_lock.acquire()
    try:
        yield
    finally:
        file_lock.release()


@contextmanager
def acquire_usage_lock(source: str) -> Iterator[None]:
    """Hold a shared lock that blocks removal of the cached files of `source`, a repository or a checkpoint path."""
    with ExitStack() as exit_stack:
        # A read-only cache needs no lock: nothing can be removed from it, and its models can still be served.
        with suppress(OSError, ModelError), acquire_lock(_REMOVAL_LOCK, "removing a model"):
            lock_name = f"using-{compute_digest(source.lower())}-{os.urandom(8).hex()}.lock"
            lock_path = ensure_subdirectory("locks") / lock_name
            exit_stack.enter_context(acquire_file_lock(lock_path, ModelError(f"{lock_path} is already locked")))
        yield


@contextmanager
def acquire_removal_lock(sources: Iterable[str]) -> Iterator[None]:
    """Hold the lock that blocks new usage locks. Raise ModelError if a live process holds one for any of `sources`."""
    with acquire_lock(_REMOVAL_LOCK, "removing a model"):
        for source in sources:
            busy_error = ModelError(f"another process is downloading or converting {source}; wait for it, or stop it")
            for lock_path in ensure_subdirectory("locks").glob(f"using-{compute_digest(source.lower())}-*.lock"):
                with acquire_file_lock(lock_path, busy_error):
                    pass
        yield


def measure_size() -> int:
    """Return the cache size in bytes, including the files that it links to in the Hugging Face cache."""
    return sum(path.stat().st_size for path in get_root().rglob("*") if path.is_file())
