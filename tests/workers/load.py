"""Bounded load on loopback, with a fault injected partway through."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
import pytest

from tests.helpers import NOUL, generate_text, get_probabilities, wait_until


def assert_no_request_is_lost(url, decider, inject_fault, *, request_count=90, client_count=8, headers=None):
    """Send each request once, call `inject_fault` partway, and check that each response matches its request."""
    bodies = [{"state": generate_text(seed, 10), "questions": NOUL} for seed in range(request_count)]
    load_started = threading.Event()

    def post_decision(index):
        if index == request_count // 3:
            load_started.set()
        return client.post("/v1/systemone", json=bodies[index])

    with (
        httpx2.Client(base_url=url, timeout=120, trust_env=False, headers=headers) as client,
        ThreadPoolExecutor(client_count) as pool,
    ):
        response_iterator = pool.map(post_decision, range(request_count))
        assert load_started.wait(120)
        inject_fault()
        responses = list(response_iterator)
    assert [response.status_code for response in responses] == [200] * request_count
    for body, response in zip(bodies, responses, strict=True):
        assert get_probabilities(response.json()) == pytest.approx(get_probabilities(decider.decide(**body)), abs=1e-4)


def get_listening_port(process):
    (port,) = (
        connection.laddr.port for connection in process.net_connections() if connection.status == psutil.CONN_LISTEN
    )
    return port


def kill_with_requests_in_flight(target_pid, proxy_pid):
    """Suspend a server until the proxy has requests in flight to it, then kill it."""
    target, proxy = psutil.Process(target_pid), psutil.Process(proxy_pid)
    port = get_listening_port(target)
    target.suspend()
    try:
        wait_until(lambda: sum(connection.raddr[1:] == (port,) for connection in proxy.net_connections()) > 2)
    finally:
        target.kill()
