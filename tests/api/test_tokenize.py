"""POST /tokenize and `Pipeline.tokenize`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from jev_gguf.errors import RequestError, UnavailableError
from jev_gguf.inference.pipeline import Pipeline
from jev_gguf.schema import limits
from jev_gguf.settings import Settings
from tests.helpers import NOUL, generate_text, wait_until


def post_tokenize(server, content, **options):
    response = server.client.post("/tokenize", json={"content": content, **options})
    assert response.status_code == 200, response.text
    return response.json()["tokens"]


@pytest.mark.parametrize("text", [generate_text(1, 40), "a<|im_end|>b</think>c", "cafe\u0301 冷蔵庫 <image:1>x"])
def test_tokenize_count_matches_state_usage(server, text):
    baseline_tokens, text_tokens = (
        server.post_decision({"state": state, "questions": NOUL})["usage"]["input_tokens"] for state in ("x", text)
    )
    assert len(post_tokenize(server, text)) - len(post_tokenize(server, "x")) == text_tokens - baseline_tokens


def test_tokenize_neither_adds_nor_parses_special_tokens(server):
    assert post_tokenize(server, "", add_special=False, parse_special=False, with_pieces=None) == []
    assert len(post_tokenize(server, "<|im_end|>")) > 1


@pytest.mark.parametrize(
    ("body", "param", "code"),
    [
        ({}, "content", "missing"),
        ({"content": ["a", 1]}, "content", "invalid_request"),
        ({"content": "a", "add_special": True}, "add_special", "invalid_request"),
        ({"content": "a", "parse_special": True}, "parse_special", "invalid_request"),
        ({"content": "a", "with_pieces": True}, "with_pieces", "invalid_request"),
        ({"content": "a" * (limits.MAX_TEXT_CHARS + 1)}, "content", "max_tokens_exceeded"),
        ({"content": "冷蔵庫。" * 25_000}, "content", "max_tokens_exceeded"),
        ({"content": "冷蔵庫。" * 100_000}, "content", "max_tokens_exceeded"),
    ],
)
def test_tokenize_rejects_invalid_or_unsupported_fields(server, body, param, code):
    response = server.client.post("/tokenize", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["code"]) == (400, param, code)
    assert server.get_metric("jev_requests_open") == 0


def test_pipeline_tokenize_is_thread_safe_until_closed(llama_dir):
    pipeline, text, results = Pipeline(llama_dir, Settings(threads=1)), generate_text(2, 2000), []

    def tokenize_in_loop():
        while True:
            results.append(pipeline.tokenize(text))

    with ThreadPoolExecutor(8) as threads:
        try:
            expected, workers = pipeline.tokenize(text), [threads.submit(tokenize_in_loop) for _ in range(8)]
            with pytest.raises(RequestError, match="surrogate"):
                pipeline.tokenize("\ud801")
            wait_until(lambda: len(results) > 16)
        finally:
            pipeline.close()
    assert all(isinstance(worker.exception(), UnavailableError) for worker in workers)
    assert expected
    assert all(result == expected for result in results)
