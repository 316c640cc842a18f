"""Server operation: API keys, the queue, health checks, client disconnects, logging and shutdown."""

import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx2
import jsonschema
import pytest
from starlette.datastructures import Headers

from jev_gguf import Decider
from jev_gguf.api.http.auth import get_api_key
from jev_gguf.api.http.service import Service
from tests.helpers import NOUL, find_free_port, generate_text, run_cli, run_server, wait_until

API_KEY = "key-4f1c"
SHORT_REQUEST = {"state": "late", "questions": NOUL}


def make_long_request(seed):
    return {"state": f"{seed} " + "7" * 30_000, "questions": NOUL}


@contextlib.contextmanager
def send_and_disconnect(server, body):
    """Send a request, and disconnect without reading the response when the block exits."""
    address, data = urlsplit(server.url), json.dumps(body).encode()
    with socket.create_connection((address.hostname, address.port)) as connection:
        headers = f"Host: x\r\nAuthorization: Bearer {API_KEY}\r\nContent-Length: {len(data)}"
        connection.sendall(f"POST /v1/systemone HTTP/1.1\r\n{headers}\r\n\r\n".encode() + data)
        yield


@pytest.fixture(scope="module")
def authenticated_server(model_dir):
    with run_server(model_dir, "--threads", 1, env={"JEV_API_KEY": API_KEY, "JEV_MAX_QUEUE": 2}) as server:
        server.client.headers["Authorization"] = f"Bearer {API_KEY}"
        yield server


@pytest.mark.parametrize("authorization", ["", "Bearer wrong", f"Basic {API_KEY}", "Bearer é".encode()])
def test_api_key_is_required_except_for_health_and_pages(authenticated_server, authorization):
    headers = {"Authorization": authorization}
    for route in ("POST /v1/systemone", "POST /tokenize", "GET /v1/models", "GET /v1/limits", "GET /metrics"):
        response = authenticated_server.client.request(*route.split(), headers=headers)
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    for path in ("/health", "/health/live", "/docs", "/openapi.json", "/"):
        assert authenticated_server.client.get(path, headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("headers", "expected_key"),
    [
        ({"authorization": "bEARER  a b "}, b"a b"),
        ({"authorization": "Bearer a", "x-api-key": "b"}, b"a"),
        ({"authorization": "Bearer", "x-api-key": "b"}, b""),
        ({"authorization": "Basic a", "x-api-key": "b"}, b"b"),
        ({"api-key": "a"}, b""),
        ({"authorization": "Bearer " + "à".encode().decode("latin-1")}, "à".encode()),  # ends with 0xA0
    ],
)
def test_get_api_key_prefers_bearer_token_to_x_api_key(headers, expected_key):
    assert get_api_key(Headers(headers)) == expected_key


def test_full_queue_returns_429_until_clients_disconnect(authenticated_server):
    with (
        send_and_disconnect(authenticated_server, make_long_request(1)),
        send_and_disconnect(authenticated_server, make_long_request(2)),
    ):
        wait_until(lambda: authenticated_server.get_metric("jev_requests_open") == 2)
        response = authenticated_server.client.post("/v1/systemone", json=SHORT_REQUEST)
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert authenticated_server.client.post("/tokenize", json={"content": ""}).status_code == 429
        assert authenticated_server.client.get("/health").status_code == 200
    get_metric = authenticated_server.get_metric
    wait_until(lambda: get_metric("jev_requests_open") == get_metric("jev_sequences_busy") == 0)
    assert authenticated_server.post_decision(SHORT_REQUEST)["answers"]


def test_client_disconnect_cancels_work_without_blocking_other_requests(server):
    initial_token_count = server.get_metric("jev_tokens_computed_total")
    with contextlib.ExitStack() as clients:
        for seed in range(5):
            clients.enter_context(send_and_disconnect(server, make_long_request(seed)))
        wait_until(lambda: server.get_metric("jev_tokens_computed_total") > initial_token_count)
        server.post_decision({"state": "a short request", "questions": NOUL})
    wait_until(lambda: server.get_metric("jev_requests_open") == server.get_metric("jev_sequences_busy") == 0)
    later_request = {"state": "after the disconnects", "questions": NOUL}
    server.post_decision(later_request)
    final_token_count = server.get_metric("jev_tokens_computed_total")
    assert final_token_count - initial_token_count < 30_000
    assert server.post_decision(later_request, debug=1)["x_jev"]["tokens_computed"] == 0
    assert server.get_metric("jev_tokens_computed_total") == final_token_count


def test_concurrent_clients_receive_matching_answers(server, decider):
    bodies = [{"state": f"{i} {generate_text(i, 3)}", "questions": NOUL} for i in range(32)]
    with ThreadPoolExecutor(32) as pool:
        answers = [result["answers"] for result in pool.map(server.post_decision, bodies)]
    assert answers == [decider.submit(body).result()["answers"] for body in bodies]


def test_token_counters_sum_to_usage(server):
    names = ("jev_tokens_computed_total", "jev_tokens_reused_total")
    initial_counts = [server.get_metric(name) for name in names]
    result = server.post_decision({"state": generate_text(77, 30), "questions": NOUL}, debug=1)
    increments = [server.get_metric(name) - count for name, count in zip(names, initial_counts, strict=True)]
    assert increments == [result["x_jev"]["tokens_computed"], result["x_jev"]["tokens_reused"]]
    assert sum(increments) == result["usage"]["input_tokens"]


def test_log_omits_request_content_and_api_key(authenticated_server):
    for body in (
        SHORT_REQUEST | {"state": "private-words"},
        {"state": "private-words", "questions": {"private-words": 1}},
    ):
        authenticated_server.client.post("/v1/systemone?private-words", json=body)
    assert "curl" in wait_until(lambda: "Try:" in authenticated_server.read_log() and authenticated_server.read_log())
    assert "private-words" not in authenticated_server.read_log()
    assert API_KEY not in authenticated_server.read_log()


def test_request_id_is_echoed_only_if_valid(server):
    assert server.client.get("/health", headers={"x-request-id": "abc-1"}).headers["x-typesafe-request-id"] == "abc-1"
    assert server.client.get("/health", headers={"x-request-id": "<b> x"}).headers["x-request-id"].startswith("req_")


@pytest.mark.parametrize(("method", "path", "status"), [("GET", "/nowhere", 404), ("GET", "/v1/systemone", 405)])
def test_routing_errors_use_standard_error_body(server, method, path, status):
    response = server.client.request(method, path)
    assert (response.status_code, response.json().keys()) == (status, {"error", "detail"})


def test_openapi_examples_succeed_and_server_url_is_relative(server):
    document = server.client.get("/openapi.json").json()
    post_operations = {path: item["post"] for path, item in document["paths"].items() if "post" in item}
    assert len(post_operations) == 10
    for path, operation in post_operations.items():
        content = operation["requestBody"]["content"]["application/json"]
        validator = jsonschema.Draft202012Validator(content["schema"] | {"components": document["components"]})
        assert validator.is_valid(content["example"]), path
        assert not validator.is_valid(dict.fromkeys(content["example"], 0.5)), path
        assert server.client.post(path, json=content["example"]).status_code == 200, path
    for path in document["paths"].keys() - post_operations.keys():
        assert server.client.get(path.format(id="jev-latest")).status_code == 200, path
    assert document["servers"] == [{"url": "."}]


def test_limits_route_reflects_context_and_mmproj_flags(model_dir):
    with run_server(model_dir, "--context", 1024, "--mmproj", "none") as server:
        limits = server.client.get("/v1/limits").json()
        smoke = run_cli("smoke", server.url)
    assert (limits["max_input_tokens"], limits["vision"], limits["max_images"]) == (1024, False, 0)
    assert (smoke.returncode, smoke.stdout.count("skip")) == (0, 2)


def test_service_is_not_ready_while_loading_or_after_engine_failure(model_dir):
    load_event, deciders = threading.Event(), []

    def load_pipeline():
        load_event.wait()
        deciders.append(Decider(model_dir, threads=1))
        return deciders[0].pipeline

    service = Service(load_pipeline)
    assert service.status == "loading"
    load_event.set()
    wait_until(lambda: service.status == "ok")
    with deciders[0] as decider:
        service.loaded_pipeline.runtime.runner.run = lambda chunks: 1 / 0
        assert "engine failed" in str(decider.submit(SHORT_REQUEST).exception())
        assert service.status == "failed"


@pytest.mark.slow
def test_sigterm_drains_short_requests_aborts_long_ones_and_exits(model_dir):
    with run_server(model_dir, "--threads", 1) as server, ThreadPoolExecutor() as pool:
        slow_request = make_long_request(0) | {
            "questions": {str(i): {"type": "noul", "instructions": str(i)} for i in range(900)}
        }
        bodies = [slow_request, {"state": "7" * 600, "questions": NOUL}]
        futures = [pool.submit(server.client.post, "/v1/systemone", json=body) for body in bodies]
        wait_until(lambda: server.get_metric("jev_requests_open") + futures[1].done() >= 2)
        server.process.terminate()
        assert [future.result().status_code for future in futures] == [503, 200]
        assert server.process.wait(60) == 0
        with pytest.raises(httpx2.TransportError):
            server.client.get("/health")


def test_serve_prints_one_line_for_missing_model_or_port_in_use(server, model_dir, tmp_path):
    for arguments, expected_message in (
        ([tmp_path / "absent.gguf", "--port", find_free_port()], "absent.gguf"),
        ([model_dir, "--port", urlsplit(server.url).port], "--port"),
    ):
        result = run_cli("serve", *arguments)
        assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
        assert expected_message in result.stderr


def test_smoke_command_passes_only_for_working_server(authenticated_server):
    passed = run_cli("smoke", authenticated_server.url, "--api-key", API_KEY)
    assert [line.split()[:2] for line in passed.stdout.splitlines()] == [
        ["ok", name] for name in ("health", "noul", "choice", "score", "image", "video", "refusal")
    ]
    assert passed.returncode == 0
    for url, expected_message in (
        (authenticated_server.url, "401"),
        (f"http://127.0.0.1:{find_free_port()}", "refused"),
    ):
        failed = run_cli("smoke", url)
        assert (failed.returncode, expected_message in failed.stdout) == (1, True)


def test_startup_probe_logs_warning_and_is_excluded_from_metrics(llama_dir):
    with run_server(llama_dir, "--threads", 1) as server:
        debug = server.client.post("/v1/systemone?debug=1", json=SHORT_REQUEST).json()["x_jev"]
        assert debug["tokens_reused"] > 0
        assert server.get_metric("jev_tokens_computed_total") == debug["tokens_computed"]
        wait_until(lambda: "may be noise" in server.read_log())
