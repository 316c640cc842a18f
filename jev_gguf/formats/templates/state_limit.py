"""Rejects a state over the maximum length that a model was trained on, instead of truncating it as other servers do."""

from jev_gguf.errors import RequestError
from jev_gguf.formats.tokenizer import Tokenizer
from jev_gguf.schema import limits, markers


def check_state_length(text: str, max_tokens: int, tokenizer: Tokenizer) -> None:
    text = markers.MEDIA.sub("", text)
    # Skip tokenizing if `max_tokens` cannot be exceeded: a token is at least 1 byte, and MAX_TOTAL_TOKENS also applies.
    if max_tokens >= limits.MAX_TOTAL_TOKENS or len(text.encode(errors="ignore")) <= max_tokens:
        return
    if tokenizer.count_if_far_over_limit(text, max_tokens, "state") or len(tokenizer.tokenize(text)) > max_tokens:
        message = f"is over {max_tokens} tokens, the maximum for this model's format; shorten it, or use windows"
        raise RequestError(message, param="state", code="max_tokens_exceeded")
