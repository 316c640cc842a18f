"""The remote backend, with failures injected by a proxy in front of a real server."""

import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from jev_gguf.errors import JevError, UnavailableError
from jev_gguf.offline.backends.base import BackendConfig
from jev_gguf.offline.backends.remote import RemoteBackend
from jev_gguf.offline.batch.run import run_batch
from jev_gguf.offline.inputs.rows import InputOptions
from tests.helpers import find_free_port, run_server

DISCONNECT = 0
OTHER_MODEL_LIMITS = {
    "model": "other",
    "fingerprint": "f",
    "checksum": "c",
    "model_id": "m",
    "vision_id": None,
    "debias": 1,
    "readout_fingerprints": {},
    "base_fingerprint": "f",
    "learned_digests": {},
}


@pytest.fixture
def proxy(server):
    """Start a proxy and return its URL.

    `inject_failure(method, post_count)` returns the (status, body) to respond with, or None to forward the request.
    A request body that contains `failing_content` gets HTTP 500.
    """

    def start_proxy(inject_failure=lambda *_: None, failing_content=None):
        posts = []

        class ProxyHandler(BaseHTTPRequestHandler):
            def do_POST(self):
                content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if self.command == "POST":
                    posts.append(content)
                if failing_content and failing_content in content:
                    proxy_response = 500, {"error": {"message": "not finite"}}
                elif (proxy_response := inject_failure(self.command, len(posts))) is None:
                    path, headers = self.path.removeprefix("/prefix"), {"Content-Type": "application/json"}
                    response = server.client.request(self.command, path, content=content, headers=headers)
                    proxy_response = response.status_code, response.json()
                if proxy_response[0] != DISCONNECT:
                    self.send_response(proxy_response[0])
                    self.end_headers()
                    self.wfile.write(json.dumps(proxy_response[1]).encode())

            do_GET = do_POST

            def log_message(self, *_):
                pass

        listener = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler))
        threading.Thread(target=listener.serve_forever, args=(0.05,)).start()
        stack.callback(listener.shutdown)
        return f"http://127.0.0.1:{listener.server_port}/prefix"

    with ExitStack() as stack:
        yield start_proxy


@pytest.fixture
def remote_batch(tmp_path, tickets, questions):
    def run_remote_batch(name, *urls, retry_timeout_s=60, max_in_flight=4):
        backend_config = BackendConfig(lambda: RemoteBackend(urls, retry_timeout_s=retry_timeout_s), max_in_flight)
        run_batch(tickets, InputOptions(questions=questions), tmp_path / name, backend_config)
        return (tmp_path / name).read_bytes()

    return run_remote_batch


@pytest.fixture
def expected_output(remote_batch, server):
    return remote_batch("expected.jsonl", server.url)


def test_remote_backend_retries_during_overload_and_loading(remote_batch, proxy, expected_output):
    get_failures = iter([(503, {})])
    post_failures = {2: (429, {}), 3: (429, {}), 5: (500, {}), 7: (503, {}), 11: (502, "Bad gateway")}
    url = proxy(lambda method, count: post_failures.get(count) if method == "POST" else next(get_failures, None))
    assert remote_batch("out.jsonl", url) == expected_output


def test_remote_backend_balances_rows_and_fails_over(remote_batch, proxy, server, expected_output):
    post_counts = []

    def inject_failure(method, post_count):
        post_counts.append(post_count)
        return (DISCONNECT, None) if post_count >= 2 else None

    urls = f"127.0.0.1:{find_free_port()}", proxy(inject_failure), f"{server.url}/v1/"
    assert remote_batch("out.jsonl", *urls) == expected_output
    assert max(post_counts) >= 2


def test_outage_aborts_run_that_resumes_on_another_server(remote_batch, proxy, server, expected_output, tmp_path):
    failing_url = proxy(lambda _, post_count: (DISCONNECT, None) if post_count > 3 else None)
    with pytest.raises(UnavailableError, match="run the command again"):
        remote_batch("out.jsonl", failing_url, retry_timeout_s=0.3, max_in_flight=1)
    assert (tmp_path / "out.jsonl").read_bytes().splitlines() == expected_output.splitlines()[:3]
    assert remote_batch("out.jsonl", server.url) == expected_output


def test_remote_backend_turns_persistent_500_into_error_row(remote_batch, proxy, expected_output):
    rows = remote_batch("out.jsonl", proxy(failing_content=b"Parcel 3 ")).splitlines()
    expected_rows = expected_output.splitlines()
    assert rows[:2] + rows[3:] == expected_rows[:2] + expected_rows[3:]
    assert json.loads(rows[2])["error"]["message"].endswith("only on this row: HTTP 500, not finite")


def test_remote_backend_treats_500_on_all_requests_as_outage(remote_batch, proxy, server, expected_output, tmp_path):
    broken_url = proxy(failing_content=b"questions")
    with pytest.raises(UnavailableError, match="HTTP 500"):
        remote_batch("out.jsonl", broken_url, retry_timeout_s=1)
    assert (tmp_path / "out.jsonl").read_bytes() == b""
    assert remote_batch("out.jsonl", broken_url, server.url) == expected_output


@pytest.mark.slow
def test_worker_pool_output_matches_single_server(remote_batch, model_dir, expected_output):
    with run_server(model_dir, "--devices", "cpu,cpu", "--threads", 1) as pool:
        assert remote_batch("out.jsonl", pool.url) == expected_output
        metric_lines = [line for line in pool.client.get("/metrics").text.splitlines() if "/v1/systemone" in line]
    assert all(any(f'worker="{index}"' in line for line in metric_lines) for index in (0, 1))


def test_remote_backend_rejects_mismatched_models_before_first_row(remote_batch, proxy, server, tmp_path):
    other_url = proxy(lambda *_: (200, OTHER_MODEL_LIMITS))
    with pytest.raises(JevError, match="serves other, whose weights or settings differ"):
        remote_batch("out.jsonl", server.url, other_url)
    assert not (tmp_path / "out.jsonl").exists()


def test_remote_backend_rejects_server_restarted_with_another_model(remote_batch, proxy):
    def inject_failure(method, post_count):
        if post_count >= 2:
            return (DISCONNECT, None) if method == "POST" else (200, OTHER_MODEL_LIMITS)
        return None

    with pytest.raises(JevError, match="weights or settings differ"):
        remote_batch("out.jsonl", proxy(inject_failure), max_in_flight=1)


@pytest.mark.parametrize(
    ("status", "error_message"), [(401, "--api-key"), (403, "--api-key"), (404, "not a jev-gguf server")]
)
def test_remote_backend_treats_invalid_key_or_url_as_fatal(remote_batch, proxy, status, error_message, tmp_path):
    with pytest.raises(JevError, match=error_message):
        remote_batch("out.jsonl", proxy(lambda *_: (status, {})))
    assert not (tmp_path / "out.jsonl").exists()


def test_remote_request_error_matches_local_error(server, decider):
    body = {"state": "", "images": [b"junk"], "questions": {"q": {"type": "noul"}}}
    with RemoteBackend([server.url]) as backend:
        remote_error = backend.submit(body).exception()
    local_error = decider.submit(body).exception()
    assert str(remote_error) == str(local_error)
    assert (remote_error.code, remote_error.param) == (local_error.code, "images.0")
