"""The benchmarks run and report correct counts. Their timings are not checked here."""

import base64
import io
import re

import pytest
from click.testing import CliRunner
from PIL import Image

from bench.harness.load_generator import RequestFailedError, run_clients
from bench.harness.workloads import RequestGenerator
from bench.speed import compare_servers


@pytest.mark.slow
def test_server_comparison_reports_tokens_minimum_tokens_and_rate(model_dir, monkeypatch):
    monkeypatch.setattr(compare_servers, "CLIENT_COUNTS", (1,))
    arguments = f"--model {model_dir} --flags=--threads=1 --runs 1 --seconds 3 --only follow-up --only text"
    result = CliRunner().invoke(compare_servers.main, arguments, catch_exceptions=False)
    match = re.search(r"\| follow-up \| (\d+) \| [\d.]+ s, (\d+) \|", result.stdout)
    min_tokens, computed_tokens = map(int, match.groups())
    assert 0 < min_tokens <= computed_tokens <= 1.1 * min_tokens
    assert re.search(r"\| text, 1 client \| [\d.]+ / \d+ / \d+ \|", result.stdout)


def test_load_generator_counts_completed_requests_and_raises_on_error_status(server):
    generator, questions_before = RequestGenerator(0), server.get_metric("jev_questions_total")
    latencies = run_clients(server.url, lambda: generator.make_load_request("text"), client_count=3, duration_s=2)
    completed_count = len(latencies)
    assert 0 < completed_count <= server.get_metric("jev_questions_total") - questions_before <= completed_count + 3
    with pytest.raises(RequestFailedError, match="status 4"):
        run_clients(server.url, dict, client_count=3, duration_s=60)


def test_request_generator_produces_distinct_images():
    generator = RequestGenerator(0)
    files = (base64.b64decode(generator.make_load_request("image")["images"][0].partition(",")[2]) for _ in range(200))
    assert len({Image.open(io.BytesIO(file)).tobytes() for file in files}) == 200
