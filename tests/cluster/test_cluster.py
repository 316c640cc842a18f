"""These tests share one cluster, which is slow to start. Each waits for the cluster state that it needs."""

import contextlib
import gzip
import importlib.util
import itertools
import json
import os
import shutil
import socket

import pytest

from jev_gguf.api.app import DECISION_ROUTES
from jev_gguf.schema.limits import MAX_BODY_BYTES
from tests.cluster.cluster import API_KEY, MAX_QUEUE, ORIGIN, URL, run_cluster
from tests.cluster.load import BackgroundLoad
from tests.helpers import NOUL, generate_text, get_probabilities, run_cli, wait_until

needs_cluster = pytest.mark.skipif(
    not (importlib.util.find_spec("ray") and shutil.which("ip") and os.geteuid() == 0),
    reason="a cluster needs the ray extra, ip and root",
)
pytestmark = [needs_cluster, pytest.mark.slow]
SHORT_REQUEST = {"state": "late", "questions": NOUL}


@pytest.fixture(scope="module")
def cluster(model_dir):
    with run_cluster(model_dir) as cluster:
        yield cluster


def post_decision(cluster, body=SHORT_REQUEST, **options):
    return cluster.client.post("/v1/systemone", json=body, **options)


def is_cached(cluster, state, question):
    body = {"state": state, "questions": {"q": {**NOUL["q"], "instructions": question}}}
    response = post_decision(cluster, body, params="debug")
    assert response.status_code == 200, response.text
    counts = response.json()["x_jev"]
    return counts["tokens_reused"] > counts["tokens_computed"]


def test_cluster_serves_every_route_like_single_server(cluster, decider):
    smoke_result = run_cli("smoke", URL, "--api-key", API_KEY)
    assert smoke_result.returncode == 0, smoke_result.stdout
    headers = {"Content-Encoding": "gzip", "X-Request-Id": "client-id", "Origin": ORIGIN}
    response = cluster.client.post(
        "/v1/systemone", content=gzip.compress(json.dumps(SHORT_REQUEST).encode()), headers=headers
    )
    assert get_probabilities(response.json()) == get_probabilities(decider.decide(**SHORT_REQUEST))
    assert response.headers["x-request-id"] == response.headers["x-typesafe-request-id"] == "client-id"
    assert response.headers["access-control-allow-origin"] == ORIGIN
    assert cluster.client.get("/v1/questions").json()["questions"] == NOUL
    assert post_decision(cluster, {"state": "late", "questions": ["q"]}).json()["answers"] == response.json()["answers"]
    for route in DECISION_ROUTES:
        for path in (route.path, *route.aliases):
            assert cluster.client.post(path, json=route.example).status_code == 200, path
    assert cluster.client.post("/tokenize", json={"content": "late"}).json()["tokens"]
    assert cluster.client.post("/v1/systemone", content=b"{").json()["error"]["code"] == "json_invalid"
    assert 'jev_requests_total{route="/v1/systemone",status="200"}' in cluster.client.get("/metrics").text


def test_gateway_rejects_oversized_body_with_or_without_content_length(cluster):
    parts = [bytes(2**20)] * (MAX_BODY_BYTES // 2**20 + 1)
    for content in (b"".join(parts), iter(parts)):
        response = cluster.client.post("/v1/systemone", content=content)
        assert (response.status_code, response.json()["error"]["code"]) == (413, "body_too_large")


def test_gateway_returns_429_on_full_queue_until_clients_disconnect(cluster):
    def has_open_requests(count):
        return f"jev_requests_open {count}.0" in cluster.client.get("/metrics").text

    with contextlib.ExitStack() as stack:
        for _ in range(MAX_QUEUE):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", cluster.client.base_url.port)))
            headers = f"Host: 127.0.0.1\r\nAuthorization: Bearer {API_KEY}\r\nContent-Length: 9"
            connection.sendall(f"POST /v1/systemone HTTP/1.1\r\n{headers}\r\n\r\n{{".encode())
        wait_until(lambda: has_open_requests(MAX_QUEUE))
        response = post_decision(cluster)
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert response.json()["error"]["code"] == "overloaded"
    wait_until(lambda: has_open_requests(0))
    assert post_decision(cluster).status_code == 200


def test_gateway_starts_no_replica_for_requests_that_need_no_model(cluster):
    cluster.wait_for_health(status="ok", x_replicas=0)
    for path in ("/", "/openapi.json", "/metrics", "/health/live"):
        assert cluster.client.get(path).status_code == 200
    assert post_decision(cluster, headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert cluster.has_health(x_replicas=0)


def test_cluster_scales_up_from_zero_under_load_and_back_to_zero(cluster):
    cluster.wait_for_health(status="ok", x_replicas=0)
    with BackgroundLoad() as load:
        load.run_until(lambda: cluster.has_health(x_replicas=2))
        assert len(cluster.head.list_replicas()) == len(cluster.worker.list_replicas()) == 1
    assert load.answers and not load.retry_count
    cluster.wait_for_health(status="ok", x_replicas=0)
    wait_until(lambda: not cluster.head.list_replicas() + cluster.worker.list_replicas())


def test_cluster_routes_follow_ups_to_cache_and_survives_node_loss(cluster, decider):
    states = [generate_text(f"followed {index}", 60) for index in range(16)]
    with BackgroundLoad() as load:
        load.run_until(lambda: cluster.has_health(x_replicas=2))
        load.wait_for_more_answers()  # by then the router has discovered both replicas
        assert not any(is_cached(cluster, state, "First?") for state in states)
        assert all(is_cached(cluster, state, "Second?") for state in states)
        assert all(is_cached(cluster, f"{state} and more", "Grown?") for state in states)

        load.use_long_timeout = False
        load.wait_for_more_answers()
        retries_before = load.retry_count
        cluster.worker.kill()
        load.run_until(lambda: cluster.has_health(x_replicas=1))
        load.wait_for_more_answers()
    assert load.retry_count > retries_before  # the lost node had requests in flight
    assert {is_cached(cluster, state, "Third?") for state in states} == {True, False}  # and had cached some states
    for state, answer in set(load.answers):
        assert answer == decider.decide(state, NOUL)["answers"]["q"]["noul"]


def test_cluster_replaces_replica_after_engine_failure(cluster, model_dir):
    cluster.deploy(model_dir, import_path="tests.cluster.fault_injection:build")
    seeds = itertools.count()

    def trigger_engine_failure():
        body = {**SHORT_REQUEST, "state": generate_text(next(seeds), 20)}
        return "engine failed" in post_decision(cluster, body, headers={"X-Inject-Fault": "1"}).text

    wait_until(trigger_engine_failure, 300)
    wait_until(lambda: post_decision(cluster).status_code == 200, 300)


def test_cluster_reports_model_load_failure(cluster, tmp_path):
    cluster.deploy(tmp_path / "missing.gguf")
    # The last request blocks while Ray retries the load.
    wait_until(lambda: "cannot be loaded" in post_decision(cluster).text, 600)
    assert post_decision(cluster).status_code == 503
    cluster.wait_for_health(status="failed")
    assert "missing.gguf" in cluster.read_log()
