"""JSON parsing for input files, with duplicate key detection."""

import json
from typing import Any


def parse_json(text: str) -> Any:
    """Like `json.loads(strict=False)`, but NaN becomes None, and a duplicate key raises ValueError to prevent loss."""
    try:
        return json.loads(text, object_pairs_hook=_reject_duplicate_keys, parse_constant=_parse_constant, strict=False)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice in one object")
        result[key] = value
    return result


def _parse_constant(literal: str) -> float | None:
    """Parse NaN, Infinity and -Infinity, which Python emits. NaN becomes None: pandas uses it for missing values."""
    return None if literal == "NaN" else float(literal)
