"""Tokenizes prompt text so that user text never produces control tokens.

llama.cpp matches user-defined tokens such as </think> even with `parse_special=false`. User strings are therefore
escaped with a marker before templating, and the text of an escaped special token is tokenized in two parts.
"""

import copy
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable
from typing import Protocol, Self

import numpy as np

from jev_gguf.engine.prompt import TokenIds
from jev_gguf.errors import RequestError
from jev_gguf.schema import limits
from jev_gguf.schema.markers import BOUNDARY, LITERAL

LINE_START = re.compile(r"(?<=\n)(?=\S)")
# A word ends before a space that follows non-whitespace, or at the start of a line. The remainder is the last word.
_WORD = re.compile(r"(?s)(?:\s*+\S++)+?(?:(?= )|\s*\n(?=\S))|.+")
_MAX_CACHED_TEXT_CHARS = 1024
SLICE_CHARS = 2**16  # the length of the slices in which a long text's tokens are counted
_CHARS_PER_TOKEN = limits.MAX_TEXT_CHARS // limits.MAX_TOTAL_TOKENS  # characters beyond this ratio count as padding
# A run of combining marks far longer than any script uses. Other symbols match too, but their NFC is unaffected.
_COMBINING_RUN = re.compile(r"([^\w\s\0-\x7f]{64})")
_WORD_END = re.compile(r"(?s).*[^\W_](?=[\W_])")  # ends at the last transition from alphanumeric to any other character


class Vocabulary(Protocol):
    size: int
    special: list[str]
    bos: str
    eos: str
    adds_bos: bool
    has_independent_words: bool  # splitting text at `_WORD` boundaries never changes its tokens

    def tokenize(self, text: str) -> TokenIds: ...


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._special = set(vocabulary.special)
        self._special_lengths = sorted({len(text) for text in self._special})
        # Also match at the end of a string, because the next string may complete the special token's text.
        patterns = sorted({f"{re.escape(text[0])}(?={re.escape(text[1])}|\\Z)" for text in self._special})
        self._special_token_start_pattern = re.compile("|".join(patterns) or "(?!)")
        # SentencePiece prepends a space to any input. A leading line feed absorbs it.
        self._line_feed_token_ids = vocabulary.tokenize("\n")
        self._adds_space = len(self._line_feed_token_ids) > 1
        self._tokenize_word_cached = functools.lru_cache(8192)(lambda word, scope: vocabulary.tokenize(word).tobytes())
        self._scope = b""
        self._raise_if_cancelled: Callable[[], None] = lambda: None

    def copy_for_request(self, scope: bytes, raise_if_cancelled: Callable[[], None]) -> Self:
        """Return a tokenizer whose word cache is isolated to `scope`, because cache hits are a timing side channel.

        `raise_if_cancelled` is called before each text is tokenized.
        """
        request_tokenizer = copy.copy(self)
        request_tokenizer._scope, request_tokenizer._raise_if_cancelled = scope, raise_if_cancelled
        return request_tokenizer

    def escape_special_tokens(self, text: str) -> str:
        """Insert `LITERAL` after each character of the user string `text` that could begin a special token."""
        return self._special_token_start_pattern.sub(lambda match: match[0] + LITERAL, text)

    def ends_with_special_token(self, text: str) -> bool:
        return any(text[-length:] in self._special for length in self._special_lengths)

    def tokenize(self, text: str, *, is_continuation: bool = False) -> TokenIds:
        """Tokenize `text`. `is_continuation` means that it directly follows ordinary (non-special) text."""
        if BOUNDARY in text:
            first_part, *remaining_parts = text.split(BOUNDARY)
            first_token_ids = self.tokenize(first_part, is_continuation=is_continuation)
            return np.concatenate([first_token_ids, *map(self.tokenize, remaining_parts)])
        if LITERAL not in text:
            return self._tokenize_part(text, is_continuation) if text else np.empty(0, np.int64)
        segments = _normalize_nfc(text).split(LITERAL)
        unescaped_text = "".join(segments)
        split_offsets = {0, len(unescaped_text)}
        for end in itertools.accumulate(map(len, segments[:-1])):
            for length in self._special_lengths:
                candidate = unescaped_text[end - 1 : end - 1 + length]
                if candidate in self._special:
                    # The pre-tokenizer splits here anyway, so the two parts give the same tokens as plain text.
                    word = _WORD_END.match(candidate)
                    split_offsets.add(end - 1 + (word.end() if word else len(candidate) - 1))
        parts = [
            self._tokenize_part(unescaped_text[start:stop], is_continuation or start > 0)
            for start, stop in itertools.pairwise(sorted(split_offsets))
        ]
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.int64), *parts])

    def count_if_far_over_limit(self, text: str, max_tokens: int, param: str) -> int | None:
        """Return the running token count of a long `text` once it exceeds `2 * max_tokens`, or else None.

        One token can cover 128 spaces, so megabytes of padding could stay under `max_tokens` and be tokenized in full.
        More than `limits.MAX_PADDING_CHARS` of padding therefore raises RequestError for `param`.
        """
        if len(text) <= 4 * SLICE_CHARS:
            return None
        # Cached because padding repeats, and is slow to tokenize.
        count_tokens = functools.cache(lambda part: len(self.tokenize(part)))
        token_count = 0
        for start in range(0, len(text), SLICE_CHARS):
            stop = min(start + SLICE_CHARS, len(text))
            token_count += count_tokens(text[start:stop])
            if token_count > 2 * max_tokens:
                return token_count
            if stop - _CHARS_PER_TOKEN * token_count > limits.MAX_PADDING_CHARS:
                message = f"has over {limits.MAX_PADDING_CHARS} characters of whitespace or other padding; remove them"
                raise RequestError(message, param=param, code="max_tokens_exceeded")
        return None

    def _tokenize_part(self, text: str, is_continuation: bool) -> TokenIds:
        self._raise_if_cancelled()
        # transformers applies NFC and llama.cpp does not. Removing a `LITERAL` can also join a letter and its accent.
        text = _normalize_nfc(text)
        if is_continuation and self._adds_space:
            return self.vocabulary.tokenize("\n" + text)[len(self._line_feed_token_ids) :]
        if self.vocabulary.has_independent_words and len(text) <= _MAX_CACHED_TEXT_CHARS:
            # Nearly every word is a cache hit, whereas llama.cpp would repeat the BPE merges for each.
            words = map(self._tokenize_word_cached, _WORD.findall(text), itertools.repeat(self._scope))
            return np.frombuffer(b"".join(words), np.int64)
        return self.vocabulary.tokenize(text)


def _normalize_nfc(text: str) -> str:
    """Apply NFC in chunks: Python sorts a run of combining marks in quadratic time while it holds the GIL."""
    if text.isascii():
        return text
    return "".join(unicodedata.normalize("NFC", chunk) for chunk in _COMBINING_RUN.split(text))
