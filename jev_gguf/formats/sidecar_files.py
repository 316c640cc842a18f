"""Reads sidecar files: a decision model's prompt format and classifier head, next to its GGUF or embedded in it."""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jev_gguf.errors import ModelError
from jev_gguf.gguf_header import reject_lfs_pointer

CONFIG_FILENAME, CLASSIFIER_FILENAME = "decision_config.json", "readout.safetensors"
# Other servers read a prompt format or temperatures from these files, so each implies an unsupported prompt format.
UNSUPPORTED_CONFIG_FILENAMES = (
    *("ajev_lm_config.json", "decider_config.json", "lev_release.json", "quyet_config.json"),
    *("schema_config.json", "serve_config.json", "temperatures.json"),
)
SIDECAR_FILENAMES = (CONFIG_FILENAME, CLASSIFIER_FILENAME, *UNSUPPORTED_CONFIG_FILENAMES)
KEY_PREFIX = "jev.file."
MAX_BYTES = 64 * 2**20  # per file; 8 times the size of a 256-row classifier head for the largest hidden size


@dataclass(frozen=True)
class SidecarFiles:
    """Looks up a sidecar file in `directory`, then in the GGUF metadata `fields`, then in `fallback_directories`."""

    directory: Path | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    fallback_directories: Sequence[Path] = ()
    ambiguous_paths: Sequence[Path] = ()  # known sidecar files in a directory that this model shares with others

    def add_fallback_directory(self, directory: Path) -> SidecarFiles:
        """Return a copy that searches `directory` last."""
        return replace(self, fallback_directories=(*self.fallback_directories, directory))

    def list_names(self) -> list[str]:
        """Return the names of the known sidecar files that the model has."""
        names_on_disk = [
            name for name in SIDECAR_FILENAMES if self.directory and _is_sidecar_file(self.directory / name)
        ]
        return [name for name in SIDECAR_FILENAMES if name in names_on_disk or KEY_PREFIX + name in self.fields]

    def read(self, name: str) -> bytes:
        # Prevent path traversal: `name` comes from a downloaded file, and the content can reach a prompt or a GGUF.
        if not is_safe_filename(name):
            raise ModelError(f"the decision config references {name!r}; only a file in the model's directory is read")
        if self.directory and (self.directory / name).is_file():
            return _read_file(self.directory / name)
        if KEY_PREFIX + name in self.fields:
            return base64.b64decode(self.fields[KEY_PREFIX + name])
        for directory in self.fallback_directories:
            if (directory / name).is_file():
                return _read_file(directory / name)
        raise ModelError(f"the decision config needs {name}; copy it from the checkpoint to the model's directory")

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"the model's {name} is not valid JSON ({error}); download it again") from error

    def as_fields(self, names: Iterable[str]) -> dict[str, str]:
        return {KEY_PREFIX + name: base64.b64encode(self.read(name)).decode() for name in names}


def is_safe_filename(name: str) -> bool:
    return 0 < len(name.encode(errors="replace")) <= 255 and not name.startswith(".") and not set(name) & set("/\\:\0")


def _is_sidecar_file(path: Path) -> bool:
    """Return whether `path` exists and is not a calibration file that `jev-gguf calibrate` wrote under that name."""
    return path.is_file() and not (path.name == "temperatures.json" and b'"x_fitted_on"' in _read_file(path))


def _read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise ModelError(f"{path} is over {MAX_BYTES >> 20} MB, the size limit for a sidecar file")
    reject_lfs_pointer(path, data)
    return data
