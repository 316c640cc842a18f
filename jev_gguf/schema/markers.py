"""In-band markers: sentinel characters that keep their position in text while a prompt template renders it.

The markers are lone surrogates. Valid text contains none, and `validate_json` rejects them, so users cannot forge one.
"""

import re

from jev_gguf.errors import RequestError
from jev_gguf.schema import limits

# Inserted after a character of user text that could begin a special token, so that it is tokenized as plain text.
LITERAL = "\ud800"
MEDIA = re.compile("\ud801([0-9]+)\ud802")  # the group is an index into `Request.media`
_SEPARATOR = "\ud803"
# A template inserts this marker where the text on each side must be tokenized separately.
BOUNDARY = "\ud804"
# Matches an escaped marker that is not half of a surrogate pair, or an escaped backslash, which starts no escape.
_ESCAPE = re.compile(r"\\(?:\\|u(d80[0-2])(?!\\ud[c-f]))")
_FIRST_SHORT_MARKER = 0xDC00
_SHORT_MARKER = re.compile("[\udc00-\udfff]")


def make_media_marker(index: int) -> str:
    """Return the marker that represents `Request.media[index]` in text."""
    return f"\ud801{index}\ud802"


def strip_markers(text: str) -> str:
    """Remove the markers from `text`. A media marker's index remains."""
    return text.encode(errors="ignore").decode()


def unescape_markers(text: str) -> str:
    """Restore the markers in the output of `repr` or of ASCII `json.dumps`, which escape them."""
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else match[0], text)


def insert_markers(texts: list[str], marker_by_key: dict[str, str]) -> tuple[list[str], list[str]]:
    """Replace each key in `texts` with its marker, longest key first. Return the new texts and the unused keys.

    Each key takes one substring search over all texts, because a regex of many keys would hold the GIL for too long.
    """
    # Temporarily shorten each marker to one character, so that a key such as "1" cannot match inside it.
    joined = MEDIA.sub(lambda match: chr(_FIRST_SHORT_MARKER + int(match[1])), _SEPARATOR.join(texts))
    if len(joined) * len(marker_by_key) > limits.MAX_TEXT_CHARS * limits.MAX_MEDIA // 2:
        message = (
            f"has {len(marker_by_key)} keys to find in {len(joined)} characters, which is too many; split the request"
        )
        raise RequestError(message, param="assets", code="max_tokens_exceeded")
    unused_keys, occurrence_count = set(), 0
    for key in sorted(marker_by_key, key=len, reverse=True):
        parts = joined.split(key, limits.MAX_TOTAL_TOKENS)
        occurrence_count += len(parts) - 1
        if occurrence_count >= limits.MAX_TOTAL_TOKENS:
            message = f"has keys whose occurrences exceed the limit of {limits.MAX_TOTAL_TOKENS} tokens; use rarer keys"
            raise RequestError(message, param="assets", code="max_tokens_exceeded")
        if len(parts) == 1:
            unused_keys.add(key)
        joined = chr(_FIRST_SHORT_MARKER + int(marker_by_key[key][1:-1])).join(parts)
    joined = _SHORT_MARKER.sub(lambda match: make_media_marker(ord(match[0]) - _FIRST_SHORT_MARKER), joined)
    return joined.split(_SEPARATOR), [key for key in marker_by_key if key in unused_keys]


def strip_truncated_marker(text: str) -> str:
    """Remove a truncated media marker from the end of `text`."""
    start = text.rfind("\ud801")
    return text[:start] if start > text.rfind("\ud802") else text
