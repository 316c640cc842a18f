"""Resource limits: expensive requests are rejected without running the model.

bench/robustness/resource_limits.py measures the latency.
"""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.robustness.expensive_requests import EXPENSIVE_REQUESTS, make_choice_questions
from jev_gguf import Decider, RequestError
from jev_gguf.api.http import bodies
from jev_gguf.media.image.loader import LazyImage
from jev_gguf.schema import limits
from tests.helpers import NOUL, encode_image, generate_text, make_data_url, make_test_image, run_server, wait_until

SMALL_LIMITS = """
from jev_gguf.schema import limits
limits.MAX_WAITING_BODY_BYTES = limits.MAX_WAITING_IMAGE_BYTES = 2**20
limits.BODY_READ_TIMEOUT_S = 2
"""


@pytest.fixture(scope="module")
def limited_server(model_dir):
    with run_server(model_dir, "--threads", 1, "--max-queue", 8, setup_code=SMALL_LIMITS) as server:
        yield server


def start_partial_upload(server, length):
    client = socket.create_connection(("127.0.0.1", httpx2.URL(server.url).port), 60)
    client.sendall(b"POST /v1/systemone HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n{" % length)
    return client


@pytest.mark.parametrize("name", EXPENSIVE_REQUESTS)
def test_expensive_request_is_rejected_before_model_runs(server, name):
    request, initial_token_count = EXPENSIVE_REQUESTS[name], server.get_metric("jev_tokens_computed_total")
    response = server.client.post(
        f"/v1/systemone?{request.query}", content=request.make_body(), headers={"Content-Encoding": request.encoding}
    )
    assert response.status_code in (400, 422)
    assert request.expected_error in response.json()["error"]["message"]
    assert len(response.content) < 2000
    assert server.get_metric("jev_tokens_computed_total") == initial_token_count
    assert server.get_metric("jev_waiting_bytes") == 0


def test_oversized_request_is_rejected_before_images_are_decoded(decider, monkeypatch):
    monkeypatch.setattr(LazyImage, "decode_resized", lambda *_: pytest.fail("an image was resized"))
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda *_: pytest.fail("an image was decoded"))
    image = encode_image(make_test_image(0, (1920, 1080)), compress_level=1)
    with pytest.raises(RequestError, match=r"images\.16: brings the media to"):
        decider.decide("", NOUL, images=[image] * 17)
    with pytest.raises(RequestError, match="length in tokens"):
        decider.decide(generate_text(1, 3000), NOUL, images=[image] * 16)


JSON = st.recursive(
    st.text('",:[{\\a') | st.integers(),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(st.text('",:\\'), inner, min_size=1),
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(JSON, st.integers(2, 9))
def test_count_json_values_ignores_string_contents_for_any_slice_size(value, slice_chars):
    def count_descendants(item):
        children = [*item, *item.values()] if isinstance(item, dict) else item if isinstance(item, list) else []
        return len(children) + sum(map(count_descendants, children))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "MAX_INLINE_PARSE_BYTES", 0)
        patch.setattr(bodies, "_SLICE_CHARS", slice_chars)
        assert bodies.count_json_values(json.dumps(value)) == count_descendants(value)


def test_exhausted_body_budget_rejects_large_bodies_and_admits_small_ones(limited_server):
    large_body = {"state": "", "questions": NOUL, "padding": "x" * 400_000}
    with start_partial_upload(limited_server, 400_000):
        wait_until(lambda: limited_server.get_metric("jev_waiting_bytes") == 400_000)
        response = limited_server.client.post("/v1/systemone", json=large_body)
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        limited_server.post_decision({"state": "", "questions": NOUL})
    wait_until(lambda: limited_server.get_metric("jev_waiting_bytes") == 0)
    limited_server.post_decision(large_body)


def test_images_over_memory_budget_are_queued(limited_server):
    request_bodies = [
        {"images": [make_data_url(make_test_image(seed, (384, 384)))], "questions": NOUL} for seed in range(4)
    ]
    with ThreadPoolExecutor(4) as pool:
        assert len({json.dumps(result) for result in pool.map(limited_server.post_decision, request_bodies)}) == 4
    assert limited_server.get_metric("jev_waiting_bytes") == 0


def test_stalled_uploads_time_out_and_release_queue_slots(limited_server):
    clients = [start_partial_upload(limited_server, 1000) for _ in range(8)]
    for client in clients:
        with client:
            assert client.makefile("rb").read().startswith(b"HTTP/1.1 408")
    limited_server.post_decision({"state": "", "questions": NOUL})


def test_debug_output_is_bounded(decider, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DEBUG_CHARS", 100_000)
    initial_token_count = decider.pipeline.get_stats().tokens_computed
    with pytest.raises(RequestError, match=r"^debug: .*repeats the state"):
        decider.decide(generate_text(1, 400), {f"q{i}": NOUL["q"] for i in range(100)}, debug=True)
    assert decider.pipeline.get_stats().tokens_computed == initial_token_count


def test_unreached_debias_margin_stops_within_token_limit(decider, monkeypatch):
    questions = make_choice_questions(1, 20)
    four_rotation_tokens = decider.decide("", questions, debias=4)["usage"]["input_tokens"]
    monkeypatch.setattr(limits, "MAX_TOTAL_TOKENS", 3 * four_rotation_tokens)
    result = decider.decide("", questions, debias="full", debias_margin=1, debug=True)
    assert len(result["x_jev"]["prompts"]) == 8
    assert result["usage"]["input_tokens"] <= 3 * four_rotation_tokens
    assert "debias_margin" in result["x_warnings"][0]


def test_single_image_request_is_not_blocked_by_many_image_request(model_dir):
    with Decider(model_dir, threads=1) as decider:
        vision = decider.pipeline.runtime.vision
        many_image_future = decider.submit(
            {"images": [make_test_image(seed, (256, 256)) for seed in range(250)], "questions": NOUL}
        )
        wait_until(lambda: vision.encode_count)
        decider.decide("", NOUL, images=[make_test_image(999)])
        assert vision.encode_count < 250
        many_image_future.cancel()


def test_limits_route_publishes_every_limit(server):
    published = server.client.get("/v1/limits").json()
    declared = [value for name, value in vars(limits).items() if name.isupper()]
    assert all(list(published.values()).count(value) >= declared.count(value) for value in declared)
