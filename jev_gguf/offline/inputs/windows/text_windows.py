"""Split long states into windows within a token budget, at paragraph or sentence boundaries."""

import bisect
import hashlib
import json
import logging
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from jev_gguf.errors import RequestError
from jev_gguf.offline.inputs.rows import Body, Row, group_by_parent_row
from jev_gguf.schema import limits

log = logging.getLogger(__name__)

type TokenCounter = Callable[[str], int]
_LOG_THRESHOLD_CHARS = 500_000
_CHARS_PER_TOKEN = 8  # initial estimate in the search for a window's end; about twice the value for natural language
_MIN_OVERLAP_FRACTION = 0.75  # an overlap may shrink to this fraction of `overlap_tokens` to start at a boundary
_BOUNDARY_LOOKBEHIND_CHARS = 8
_PARAGRAPH_END = re.compile(r"\n[ \t\r]*\n\s*")
_SENTENCE_END = re.compile(rf"""{_PARAGRAPH_END.pattern}|[.!?…؟।]["'”’»)\]]{{0,3}}\s+|[。！？][」』”）]{{0,3}}\s*""")
_LINE_END = re.compile(r"\n")
_WORD_END = re.compile(r"\s+")


class TextSplitter:
    def __init__(self, max_tokens: int, overlap_tokens: int, count_tokens: TokenCounter) -> None:
        self._max_tokens, self._overlap_tokens = max_tokens, overlap_tokens
        self._count_tokens = count_tokens
        self._span_cache: dict[tuple[bytes, int, int], list[tuple[int, int]]] = {}

    def split_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the windows of each text row, and other rows unchanged."""
        for _, parts in group_by_parent_row(rows):
            previous_window = ""  # the text of the previous page's last window
            for row in parts:
                try:
                    windows = [] if row.media_digest else list(self._iter_windows(row, previous_window))
                except RequestError:  # the error is reported when the row is submitted
                    windows = []
                needs_page_overlap = windows and row.parent_row and self._overlap_tokens
                previous_window = windows[-1].load()["state"] if needs_page_overlap else ""
                yield from windows or [row]

    def _iter_windows(self, row: Row, previous_window: str) -> Iterator[Row]:
        body = row.load()
        state, field, max_tokens = body.get("state"), None, self._max_tokens
        if isinstance(state, dict | list):
            text = _serialize_state(state)
            if self._is_within_limit(text, max_tokens):
                return
            if isinstance(state, dict):
                field = _find_longest_field(state)
            if field is not None:
                # Split only `field`. The other fields, such as a subject, are repeated in each window.
                other_fields_json = _serialize_state(body["state"] | {field: ""})
                if self._is_within_limit(other_fields_json, (max_tokens - self._overlap_tokens) // 2):
                    text, max_tokens = body["state"][field], max_tokens - self._count_tokens(other_fields_json)
                else:
                    field = None
        elif isinstance(state, str):
            text = state
        else:
            return

        overlap_text = ""
        if previous_window:
            previous_window = previous_window.rstrip() + "\n"
            overlap_start = _find_overlap_start(
                previous_window, 0, len(previous_window), self._overlap_tokens, self._count_tokens
            )
            overlap_text = previous_window[overlap_start:]
            text = overlap_text + text

        def load_body(start: int, end: int) -> Body:
            return body | {"state": text[start:end] if field is None else body["state"] | {field: text[start:end]}}

        separator = "&" if row.parent_row else "#"
        for start, end in self._get_spans(row, text, max_tokens, len(overlap_text)):
            # Offsets are relative to the page's text, excluding the overlap with the previous page.
            row_id = f"{row.id}{separator}char={max(0, start - len(overlap_text))},{end - len(overlap_text)}"
            yield replace(row, id=row_id, load=partial(load_body, start, end), parent_row=row.parent_row or row)

    def _get_spans(self, row: Row, text: str, max_tokens: int, covered_end: int) -> list[tuple[int, int]]:
        """Return the window spans of `text`. Results with several windows are cached, because the input is reread."""
        key = hashlib.sha256(text.encode(errors="replace")).digest(), max_tokens, covered_end
        if key in self._span_cache:
            return self._span_cache[key]
        if len(text) > _LOG_THRESHOLD_CHARS:
            log.info("Splitting %s (%s characters) into windows", row.id, f"{len(text):,}")
        window_spans = list(iter_window_spans(text, max_tokens, self._overlap_tokens, self._count_tokens, covered_end))
        if len(window_spans) > 1:
            self._span_cache[key] = window_spans
        return window_spans

    def _is_within_limit(self, text: str, max_tokens: int) -> bool:
        if len(text) > _estimate_max_chars(max_tokens):
            return False
        return not _count_tokens_if_over_limit(text, max_tokens, self._count_tokens)


def iter_window_spans(
    text: str, max_tokens: int, overlap_tokens: int, count_tokens: TokenCounter, covered_end: int = 0
) -> Iterator[tuple[int, int]]:
    """Yield the (start, end) character offsets of windows of at most `max_tokens` tokens that cover `text`.

    `text[:covered_end]` was already in a previous window, and serves only as overlap.
    """
    start = 0
    while covered_end < len(text):
        length = _estimate_max_chars(max_tokens)
        while True:
            # The first window must also be long enough to share `overlap_tokens` tokens with the next.
            end = _find_window_end(text, covered_end or length * overlap_tokens // max_tokens, start + length)
            token_count = _count_tokens_if_over_limit(text[start:end], max_tokens, count_tokens)
            if not token_count or end == covered_end + 1:
                break
            length = max(covered_end + 1 - start, _shrink_length(end - start, max_tokens, token_count))
        yield start, end
        if end == len(text):
            return
        start, covered_end = _find_overlap_start(text, start, end, overlap_tokens, count_tokens), end


def _find_window_end(text: str, min_offset: int, max_offset: int) -> int:
    """Return the best split offset after `min_offset`, up to `max_offset`.

    Boundaries near `min_offset` are ignored: a tiny window, such as only a title, would skew the mean under --combine.
    """
    if max_offset >= len(text):
        return len(text)
    half, eighth = (min_offset + (max_offset - min_offset) // divisor for divisor in (2, 8))
    for boundary, search_start in (
        (_PARAGRAPH_END, half),
        (_SENTENCE_END, eighth),
        (_LINE_END, eighth),
        (_WORD_END, eighth),
    ):
        end_offsets = [match.end() for match in boundary.finditer(text, search_start, max_offset)]
        if end_offsets:
            return end_offsets[-1]
    # Do not separate a combining mark from its base character.
    return next((end for end in range(max_offset, min_offset, -1) if not unicodedata.combining(text[end])), max_offset)


def _find_overlap_start(text: str, start: int, end: int, overlap_tokens: int, count_tokens: TokenCounter) -> int:
    """Return the next window's start: a sentence, line or word boundary about `overlap_tokens` tokens before `end`."""

    def find_longest_suffix_start(max_tokens: int, search_start: int) -> int:
        def is_within_limit(offset: int) -> bool:
            return not _count_tokens_if_over_limit(text[offset:end], max_tokens, count_tokens)

        return search_start + bisect.bisect_left(range(search_start, end), True, key=is_within_limit)

    min_offset = find_longest_suffix_start(overlap_tokens, max(start, end - _estimate_max_chars(overlap_tokens)))
    if min_offset in (start, end):
        return min_offset
    max_offset = find_longest_suffix_start(math.ceil(_MIN_OVERLAP_FRACTION * overlap_tokens), min_offset)
    for boundary in (_SENTENCE_END, _LINE_END, _WORD_END):
        # Include a boundary that ends exactly at `min_offset`.
        for match in boundary.finditer(text, max(start, min_offset - _BOUNDARY_LOOKBEHIND_CHARS), end):
            if min_offset <= match.end() <= max_offset and match.end() < end:
                return match.end()
    return min_offset


def _count_tokens_if_over_limit(text: str, max_tokens: int, count_tokens: TokenCounter) -> int:
    """Return the token count of `text` if it exceeds `max_tokens`, and otherwise 0."""
    if len(text.encode(errors="replace")) < max_tokens:  # a token is at least one byte, so most rows skip tokenization
        return 0
    token_count = count_tokens(text)
    return token_count if token_count > max_tokens else 0


def _shrink_length(length: int, max_tokens: int, token_count: int) -> int:
    return int(length * min(0.98, max_tokens / token_count))


def _estimate_max_chars(token_count: int) -> int:
    return min(_CHARS_PER_TOKEN * token_count, limits.MAX_TEXT_CHARS // 2)


def _find_longest_field(state: dict[str, Any]) -> str | None:
    keys = [key for key, value in state.items() if isinstance(value, str)]
    return max(keys, key=lambda key: len(state[key]), default=None)


def _serialize_state(state: object) -> str:
    return json.dumps(state, ensure_ascii=False, indent=2)
