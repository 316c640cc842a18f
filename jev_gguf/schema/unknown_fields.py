"""Handles unknown request fields: rejects one that seems to hold model input, and warns about the rest."""

import difflib
import functools
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from jev_gguf.errors import RequestError
from jev_gguf.schema.validation import truncate_key

MAX_UNKNOWN_NAMES = 256  # distinct unknown names per request, because each is compared with every known name
_MAX_DISPLAYED_NAMES = 8
_MIN_SIMILARITY = 0.82  # "imgaes" is close enough to "images", and "stage" is not close enough to "state"
_QUESTION_SYNONYMS = (
    "instructions",
    "instruction",
    "question",
    "prompt",
    "text",
    "claim",
    "statement",
    "query",
    "task",
)
_OPTIONS_SYNONYMS = ("criteria", "options", "choices", "levels", "labels")
# Other APIs' and users' names for each field, normalized by `_normalize_name`.
_SYNONYMS = {
    "instructions": (*_QUESTION_SYNONYMS, "description", "system", "systemprompt"),
    "instruction": _QUESTION_SYNONYMS,
    "question": _QUESTION_SYNONYMS,
    "questions": (*_QUESTION_SYNONYMS, *_OPTIONS_SYNONYMS, "ids", "questionids"),
    "claim": _QUESTION_SYNONYMS,
    "state": ("input", "context", "text", "content", "document", "evidence", "messages"),
    "criteria": _OPTIONS_SYNONYMS,
    "description": ("desc", "text"),
    "cache_salt": ("salt",),
    "start": ("starttime", "from"),
    "end": ("endtime", "to", "stop"),
    "fps": ("framerate",),
}
_MEDIA_NAME = re.compile(r"(image|img|picture|photo|screenshot|video|frame|attachment)s?(urls?|data|base64|paths?)?")
_MEDIA_URL = re.compile(r"data:(image|video|audio)/", re.IGNORECASE)
# Matches several words, or any non-ASCII character, because many writing systems put no space between words.
_PHRASE = re.compile(r"\S\s+\S|[^\0-\x7f]")


class FieldSpec(NamedTuple):
    """The fields of one kind of JSON object."""

    known: Collection[str]
    content_fields: Sequence[str] = ()  # the known fields that affect the answer or the cache scope
    # The optional free-text field. If it is empty, an unknown field that contains a phrase is rejected.
    text_field: str | None = None


class UnknownFields:
    """Collects one request's unknown fields."""

    def __init__(self) -> None:
        self._paths: list[str] = []
        self._names: set[str] = set()

    def check_fields(self, body: object, spec: FieldSpec, param: str = "") -> None:
        """Record the unknown fields of `body`, or raise RequestError for one that looks like a misnamed known field.

        `param` is the field path of `body`. A `body` that is not an object is left for its validator to reject.
        """
        if not isinstance(body, dict):
            return
        for key, value in body.items():
            if key in spec.known or _is_empty(value):
                continue
            name = truncate_key(str(key))
            path = f"{param}.{name}" if param else name
            self._names.add(name)
            if len(self._names) > MAX_UNKNOWN_NAMES:
                raise RequestError(f"is one of over {MAX_UNKNOWN_NAMES} unknown fields; remove them", param=path)
            if hint := _find_hint(_normalize_name(name), value, body, spec):
                raise RequestError(f"is an unknown field, so it would not be read; {hint}", param=path)
            self._paths.append(path)

    def get_warnings(self) -> tuple[str, ...]:
        return (f"These fields had no effect: {format_names(self._paths)}.",) if self._paths else ()


def format_names(names: Sequence[str]) -> str:
    suffix = f" and {len(names) - _MAX_DISPLAYED_NAMES} more" if len(names) > _MAX_DISPLAYED_NAMES else ""
    return ", ".join(repr(truncate_key(name)) for name in names[:_MAX_DISPLAYED_NAMES]) + suffix


def _find_hint(name: str, value: object, body: dict[str, Any], spec: FieldSpec) -> str | None:
    """Return a hint that names the correct field for `value`, or None if the unknown field can be ignored safely."""
    for field in spec.content_fields:
        is_missing = _is_empty(body.get(field))
        if name == _normalize_name(field) or (is_missing and _is_similar(name, field)):
            return f'name it "{field}"'
    leaves = _sample_leaves(value, depth=3)
    if any(map(_is_media, leaves)) or (_MEDIA_NAME.fullmatch(name) and not isinstance(value, int | float)):
        return 'put images in the request\'s "images", and videos in its "videos"'
    lacks_text = spec.text_field is not None and _is_empty(body.get(spec.text_field))
    if lacks_text and any(isinstance(leaf, str) and _PHRASE.search(leaf, 0, 1024) for leaf in leaves):
        return f'name it "{spec.text_field}", or remove it'
    return None


@functools.lru_cache(4096)
def _is_similar(name: str, field: str) -> bool:
    if name in _SYNONYMS.get(field, ()):
        return True
    return bool(difflib.get_close_matches(name, [_normalize_name(field)], 1, _MIN_SIMILARITY))


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def _is_media(value: object) -> bool:
    return bool(_MEDIA_URL.match(value)) if isinstance(value, str) else isinstance(value, bytes | Path | Image.Image)


def _sample_leaves(value: object, depth: int) -> list[object]:
    """Return a bounded sample of leaves, because an unknown field's value is not checked for size or cycles."""
    if not depth or not isinstance(value, dict | list | tuple):
        return [value]
    items: Iterable[object] = value.values() if isinstance(value, dict) else value
    return [leaf for item in islice(items, 4) for leaf in _sample_leaves(item, depth - 1)]
