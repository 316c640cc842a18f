"""Cache the results of the readout check, which tests the readouts (scoring methods) on a general-purpose model.

If the cache is unusable, the check runs at every startup.
"""

import json
import logging
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from jev_gguf.common.files import write_text_atomically
from jev_gguf.common.versioned_json import read_versioned_json
from jev_gguf.errors import ModelError
from jev_gguf.models import cache
from jev_gguf.settings import LETTERS, NAMES

log = logging.getLogger(__name__)
KIND, VERSION = "jev-gguf verdict", 1
_SUBDIRECTORY = "verdicts"


@dataclass(frozen=True)
class ReadoutCheckResult:
    model: str  # the model's name
    path: str  # the GGUF file that was checked
    readout: str | None  # LETTERS or NAMES, or None if both failed the check


def format_failure_message(model: str) -> str:
    return (
        f"{model} failed the readout check with every readout, so its answers may be noise; "
        "check that it is an instruct model, and try another --format or a larger model"
    )


def save_result(key: str, result: ReadoutCheckResult) -> None:
    try:
        content = {"kind": KIND, "version": VERSION, **asdict(result)}
        write_text_atomically(cache.ensure_subdirectory(_SUBDIRECTORY) / f"{key}.json", json.dumps(content))
    except (OSError, ModelError) as error:
        log.info(
            "Cannot cache the readout check result (%s), so every start repeats it unless --readout is set.", error
        )


def load_result(key: str) -> ReadoutCheckResult | None:
    try:
        return _read_result(cache.get_root() / _SUBDIRECTORY / f"{key}.json")
    except OSError, ModelError:
        return None


def list_failed_models() -> list[str]:
    """Return the names of the models that failed both readouts and whose files still exist."""
    results = (_read_result(path) for path in cache.get_root().glob(f"{_SUBDIRECTORY}/*.json"))
    return sorted(
        {result.model for result in results if result and result.readout is None and Path(result.path).exists()}
    )


def _read_result(path: Path) -> ReadoutCheckResult | None:
    """Parse the result at `path`. Return None if the file is missing, damaged or of another VERSION."""
    with suppress(ModelError, KeyError):
        content = read_versioned_json(path, KIND, VERSION, "delete it")
        if content["readout"] in (LETTERS, NAMES, None):
            return ReadoutCheckResult(str(content["model"]), str(content["path"]), content["readout"])
    return None
