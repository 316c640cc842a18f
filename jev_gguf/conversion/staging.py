"""Stages output files under temporary names that no loader mistakes for a model, until they are renamed."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jev_gguf.common.files import acquire_file_lock, require_disk_space
from jev_gguf.errors import ModelError

_STAGING_PREFIX = ".converting"


@contextmanager
def create_staging_directory(output_directory: Path, required_bytes: int) -> Iterator[Path]:
    """Yield a temporary directory inside `output_directory`, and so on the same file system. Remove it on exit."""
    if output_directory.exists() and not output_directory.is_dir():
        raise ModelError(f"{output_directory} is a file; --out must be a directory")
    output_directory.mkdir(parents=True, exist_ok=True)
    busy_error = ModelError(f"another conversion is writing to {output_directory}; wait for it or choose another --out")
    with acquire_file_lock(output_directory / f"{_STAGING_PREFIX}.lock", busy_error):
        # The lock is acquired, so any existing staging directory belongs to a killed run.
        for stale_directory in output_directory.glob(f"{_STAGING_PREFIX}-*"):
            shutil.rmtree(stale_directory, ignore_errors=True)
        require_disk_space(output_directory, required_bytes, "converting", "--out or JEV_HOME")
        try:
            with tempfile.TemporaryDirectory(prefix=f"{_STAGING_PREFIX}-", dir=output_directory) as directory:
                yield Path(directory)
        except OSError as error:
            raise ModelError(
                f"cannot write to {output_directory}: {error.strerror or error}; "
                "free disk space, or change --out or JEV_HOME"
            ) from error
