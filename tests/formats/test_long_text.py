"""Text that is slow to tokenize is rejected early, is cancelled with its request, and blocks no other request."""

import threading
import unicodedata

import numpy as np
import pytest

from jev_gguf import RequestError
from jev_gguf.formats.tokenizer import SLICE_CHARS, _normalize_nfc
from jev_gguf.schema import limits
from tests.helpers import NOUL, wait_until


@pytest.fixture
def vocabulary(decider):
    return decider.pipeline.runtime.compiler.tokenizer.vocabulary


@pytest.mark.parametrize("padding", [" ", "\n", "-", " " * 999 + "x"], ids=["spaces", "lines", "dashes", "columns"])
@pytest.mark.parametrize("param", ["state", "questions.q"])
def test_padding_is_rejected_after_bounded_tokenization(decider, vocabulary, monkeypatch, padding, param):
    lengths = []

    def tokenize_coarsely(text):
        """Simulate Qwen's 128-character tokens, which the random-weight model's vocabulary lacks."""
        lengths.append(len(text))
        return np.zeros(1 + len(text) // 128, np.int64)

    monkeypatch.setattr(vocabulary, "tokenize", tokenize_coarsely)
    text = padding * (4_000_000 // len(padding))
    state, instructions = (text, "Is it?") if param == "state" else ("", f"Is{text}it?")
    with pytest.raises(RequestError, match="padding") as error_info:
        decider.decide(state, {"q": {"type": "noul", "instructions": instructions}})
    assert (error_info.value.param, error_info.value.code) == (param, "max_tokens_exceeded")
    assert sum(lengths) <= limits.MAX_PADDING_CHARS + 2 * SLICE_CHARS


def test_long_requests_do_not_block_others_and_can_be_cancelled(decider, vocabulary, monkeypatch):
    tokenize, long_texts, resume_event = vocabulary.tokenize, [], threading.Event()

    def tokenize_blocking(text):
        if len(text) > 2000:
            long_texts.append(text)
            assert resume_event.wait(60)
        return tokenize(text)

    monkeypatch.setattr(vocabulary, "tokenize", tokenize_blocking)
    questions = {str(i): {"type": "noul", "instructions": f"{i}{' ' * 4000}?"} for i in range(100)}
    futures = [decider.submit({"state": "", "questions": questions}) for _ in range(8)]
    try:
        wait_until(lambda: len(long_texts) == 2)
        for future in futures[2:]:
            future.cancel()
        assert decider.submit({"state": "late", "questions": NOUL}).result(30)["answers"]
        for future in futures[:2]:
            future.cancel()
        wait_until(lambda: decider.pipeline.queue.in_flight_count == 0)
    finally:
        resume_event.set()
    with pytest.raises(RequestError, match="length in tokens"):  # queued behind the long requests, on the same threads
        decider.decide("7 " * 200_000, NOUL)
    assert sum("   " in text for text in long_texts) == 2


@pytest.mark.parametrize("text", ["e\u0301\u0323" * 100, "a" + "\u0301\u0323" * 30, "─" * 200 + "e\u0301", "📦" * 99])
def test_chunked_nfc_matches_unchunked(text):
    assert _normalize_nfc(text) == unicodedata.normalize("NFC", text)
