"""Reads this package's versioned JSON files. A file's version is incremented when its format changes."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from jev_gguf.errors import ModelError


def check_version(origin: object, version: object, max_version: int) -> None:
    if type(version) is not int or not 1 <= version <= max_version:
        raise ModelError(
            f"{origin} has version {version!r}, and this release reads up to {max_version}; upgrade jev-gguf"
        )


def read_json(path: str | Path, hint: str) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; {hint}") from error
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON ({error}); {hint}") from error


def read_versioned_json(path: Path, kind: str, max_version: int, hint: str) -> dict[str, Any]:
    """Read a JSON object, and check that it has this `kind` and a `version` of at most `max_version`."""
    content = read_json(path, hint)
    if not isinstance(content, dict) or content.get("kind") != kind:
        raise ModelError(f"{path} is not a {kind} file; {hint}")
    check_version(path, content.get("version"), max_version)
    return content


def validate_content[Model: BaseModel](model: type[Model], content: object, origin: object, hint: str) -> Model:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        raise ModelError(f"{origin} is damaged at {field_path} ({first_error['msg']}); {hint}") from None
