"""`--devices cpu,cpu`, with real processes."""

import gzip
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import httpx2
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from jev_gguf.schema import limits
from tests.helpers import (
    NOUL,
    encode_image,
    find_free_port,
    generate_text,
    make_test_image,
    run_cli,
    run_server,
    strip_volatile_fields,
    wait_until,
)
from tests.workers.load import assert_no_request_is_lost, get_listening_port, kill_with_requests_in_flight

API_KEY = "a-secret-key"
AUTH_HEADERS = {"Authorization": f"Bearer {API_KEY}"}
FLAGS = ("--devices", "cpu,cpu", "--threads", 1, "--gpu-layers", 0)
pytestmark = pytest.mark.skipif(os.name == "nt", reason="uses POSIX signals")


@pytest.fixture(scope="module")
def pool_server(model_dir, tmp_path_factory):
    questions_path = tmp_path_factory.mktemp("pool") / "questions.json"
    questions_path.write_text(json.dumps(NOUL))
    with run_server(model_dir, *FLAGS, "--api-key", API_KEY, "--questions", questions_path) as server:
        server.client.headers.update(AUTH_HEADERS)
        yield server


@pytest.fixture
def pool(pool_server):
    wait_until(lambda: pool_server.get_metric("jev_worker_up") == 2)
    return pool_server


def list_workers(server):
    return psutil.Process(server.process.pid).children()


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def get_computed_tokens_by_worker(server):
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == "jev_tokens_computed_total"]
    return {sample.labels["worker"]: sample.value for sample in samples}


def make_long_request(seed):
    return {"state": generate_text(seed, 6000), "questions": NOUL}


@pytest.mark.slow
def test_pool_passes_served_questions_to_every_worker(pool):
    assert pool.client.get("/v1/questions").json()["questions"] == NOUL
    tokens_before = get_computed_tokens_by_worker(pool)
    for seed in range(4):
        assert list(pool.post_decision({"state": generate_text(seed, 5)})["answers"]) == ["q"]
    tokens_after = get_computed_tokens_by_worker(pool)
    assert {worker for worker in tokens_after if tokens_after[worker] > tokens_before.get(worker, 0)} == {"0", "1"}


@pytest.mark.slow
def test_pool_routes_state_to_same_worker_regardless_of_encoding(pool):
    bodies = [{"state": generate_text(seed, 100), "questions": NOUL} for seed in (1001, 1002)]
    tokens_before = get_computed_tokens_by_worker(pool)
    for body in bodies:
        pool.post_decision(body)
    tokens_after = get_computed_tokens_by_worker(pool)
    assert all(tokens_after[worker] > tokens_before[worker] for worker in "01")
    for body in reversed(bodies):
        content = gzip.compress(json.dumps(body).encode())
        response = pool.client.post("/v1/systemone?debug=1", content=content, headers={"Content-Encoding": "gzip"})
        assert response.json()["x_jev"]["tokens_computed"] == 0


def test_pool_routes_same_state_separately_per_cache_salt(pool):
    tokens_before = get_computed_tokens_by_worker(pool)
    for salt in "ab":
        pool.post_decision({"state": generate_text(1003, 100), "questions": NOUL, "cache_salt": salt})
    tokens_after = get_computed_tokens_by_worker(pool)
    assert all(tokens_after[worker] > tokens_before[worker] for worker in "01")


def test_proxy_forwards_uploads_errors_and_pages_unchanged(pool, decider):
    image = encode_image(make_test_image(0))
    request = json.dumps({"state": "", "images": [{"part": "photo"}], "questions": NOUL})
    response = pool.client.post(
        "/v1/systemone", data={"request": request}, files={"photo": image}, headers={"X-Request-Id": "client-id"}
    )
    assert strip_volatile_fields(response.json()) == decider.decide("", NOUL, images=[image])
    assert response.headers.get_list("x-request-id") == ["client-id"]
    assert len(response.headers.get_list("date")) == 1
    assert pool.client.post("/v1/systemone", content=b"{").json()["error"]["code"] == "json_invalid"
    assert pool.client.post("/tokenize", json={"content": "late"}).json()["tokens"]
    assert pool.client.post("/v2/rerank", json={"query": "late", "documents": ["a"]}).json()["results"]
    assert pool.client.get("/v1/models/a%20b").status_code == 404
    assert pool.client.get("/").headers["content-type"].startswith("text/html")


def test_pool_requires_api_key_and_keeps_it_out_of_worker_argv(pool):
    with httpx2.Client(base_url=pool.url, trust_env=False) as unauthenticated_client:
        assert unauthenticated_client.get("/health").json()["x_workers"] == [{"device": "cpu", "ready": True}] * 2
        assert unauthenticated_client.get("/metrics").status_code == 401
        assert unauthenticated_client.post("/v1/systemone", json={}).status_code == 401
        for worker in list_workers(pool):
            assert API_KEY not in " ".join(worker.cmdline())
            assert worker.environ()["CUDA_VISIBLE_DEVICES"] == "-1"
            worker_url = f"http://127.0.0.1:{get_listening_port(worker)}"
            assert unauthenticated_client.get(f"{worker_url}/v1/limits").status_code == 401


def test_proxy_rejects_oversized_body(pool):
    chunks = (b" " * 2**20 for _ in range(limits.MAX_BODY_BYTES // 2**20 + 1))
    response = pool.client.post("/v1/systemone", content=chunks)
    assert (response.status_code, response.json()["error"]["code"]) == (413, "body_too_large")
    assert 'status="413",worker="none"' in pool.client.get("/metrics").text


def test_client_disconnect_cancels_worker_request(pool):
    body = json.dumps(make_long_request(1)).encode()
    tokens_before = pool.get_metric("jev_tokens_computed_total")
    with socket.create_connection(("127.0.0.1", httpx2.URL(pool.url).port)) as client:
        header_lines = [
            "POST /v1/systemone HTTP/1.1",
            "Host: x",
            f"X-Api-Key: {API_KEY}",
            f"Content-Length: {len(body)}",
        ]
        client.sendall("\r\n".join(header_lines).encode() + b"\r\n\r\n" + body)
        wait_until(lambda: pool.get_metric("jev_tokens_computed_total") > tokens_before)
    wait_until(lambda: pool.get_metric("jev_requests_open") == pool.get_metric("jev_sequences_busy") == 0)
    assert pool.get_metric("jev_tokens_computed_total") - tokens_before < 6000


@pytest.mark.slow
def test_pool_loses_no_request_and_restarts_worker_killed_under_load(pool, decider):
    target_worker = list_workers(pool)[0]
    kill_worker = partial(kill_with_requests_in_flight, target_worker.pid, pool.process.pid)
    assert_no_request_is_lost(pool.url, decider, kill_worker, headers=AUTH_HEADERS)
    assert pool.client.get("/health").status_code == 200
    wait_until(lambda: pool.get_metric("jev_worker_up") == 2)
    assert pool.get_metric("jev_worker_restarts_total") == 1
    assert len(list_workers(pool)) == 2


@pytest.mark.slow
def test_pool_returns_503_until_one_killed_worker_restarts(pool):
    for worker in list_workers(pool):
        worker.kill()
    response = pool.client.post("/v1/systemone", json={"state": "", "questions": NOUL})
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    wait_until(lambda: pool.client.get("/health").status_code == 503)
    wait_until(lambda: pool.client.get("/health").status_code == 200)
    pool.post_decision({"state": "", "questions": NOUL})


@pytest.mark.slow
def test_workers_exit_when_parent_is_killed(model_dir):
    with run_server(model_dir, *FLAGS) as server:
        workers = list_workers(server)
        server.process.kill()
        assert len(workers) == 2
        wait_until(lambda: all(map(has_exited, workers)))


@pytest.mark.slow
def test_sigterm_drains_requests_and_stops_every_process(model_dir):
    with run_server(model_dir, *FLAGS) as server, ThreadPoolExecutor() as executor:
        workers = list_workers(server)
        response_future = executor.submit(server.client.post, "/v1/systemone", json=make_long_request(2))
        wait_until(lambda: server.get_metric("jev_requests_open") == 1)
        server.process.send_signal(signal.SIGTERM)
        # 503 if the machine is too slow to finish before the drain timeout, but never a dropped connection.
        assert response_future.result().status_code in (200, 503)
        assert server.process.wait(60) == 0
        wait_until(lambda: all(map(has_exited, workers)))
        assert "Traceback" not in server.read_log()
        assert "restarting" not in server.read_log()


@pytest.mark.parametrize(("flag", "message"), [("--mmproj", "does not exist"), ("--calibration", "did not start")])
@pytest.mark.slow
def test_pool_reports_startup_failure_and_exits(flag, message, model_dir, tmp_path):
    result = run_cli("serve", model_dir, *FLAGS, "--port", find_free_port(), flag, tmp_path / "absent")
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert str(tmp_path / "absent") in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(("hard_limit", "expected_statuses"), [(4096, {200}), (256, {200, 429})])
@pytest.mark.slow
def test_pool_raises_low_open_file_limit_or_returns_429(llama_dir, hard_limit, expected_statuses):
    setup_code = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, {hard_limit}))"
    body = json.dumps({"state": "", "questions": NOUL}).encode()
    with run_server(llama_dir, *FLAGS, setup_code=setup_code) as server, ExitStack() as stack:
        address = "127.0.0.1", httpx2.URL(server.url).port
        clients = [stack.enter_context(socket.create_connection(address, 120)) for _ in range(170)]
        for part in (b"POST /v1/systemone HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body), body):
            for client in clients:
                client.sendall(part)
            server.client.get("/health")  # once this returns, the server has read `part` from every client
        assert {int(client.recv(12)[-3:]) for client in clients} == expected_statuses
        assert "Too many open files" not in server.read_log()
