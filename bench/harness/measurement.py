"""Measurements of one server on one workload."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx2
import numpy as np

from bench.harness.load_generator import RequestFailedError, run_clients
from bench.harness.servers import RunningServer, ServerConfig
from bench.harness.workloads import WARM_UP_REQUEST, RequestGenerator, Workload


@dataclass(frozen=True)
class WorkloadTiming:
    seconds: float  # wall time of all timed requests
    tokens_computed: float | None  # None if the server does not export this metric
    startup_s: float | None  # from the start of the process until /health returns 200; None for an existing server
    first_response_s: float | None  # from the start of the process
    peak_rss_bytes: int | None


@dataclass(frozen=True)
class LoadResult:
    request_count: int
    requests_per_s: float
    p50_ms: float
    p99_ms: float
    counter_deltas: dict[str, float]  # the increase of each jev-gguf counter


def time_workload(server_config: ServerConfig, workload: Workload) -> WorkloadTiming:
    with server_config.start() as server, ThreadPoolExecutor(workload.client_count) as pool:
        start_time = time.perf_counter()
        server.post_decision(WARM_UP_REQUEST)
        first_response_s = server.startup_s and server.startup_s + time.perf_counter() - start_time
        for body in workload.setup_requests:
            server.post_decision(body)
        tokens_before, start_time = server.get_tokens_computed(), time.perf_counter()
        list(pool.map(server.post_decision, workload.timed_requests))
        seconds, tokens_after = time.perf_counter() - start_time, server.get_tokens_computed()
        tokens_computed = None if tokens_before is None or tokens_after is None else tokens_after - tokens_before
        return WorkloadTiming(seconds, tokens_computed, server.startup_s, first_response_s, server.get_peak_rss())


def time_short_requests(server: RunningServer, generator: RequestGenerator, request_count: int) -> float:
    """Return the mean latency in seconds of uncached short requests, sent sequentially after a warm-up."""
    server.post_decision(WARM_UP_REQUEST)
    start_time = time.perf_counter()
    for _ in range(request_count):
        server.post_decision(generator.make_load_request("text"))
    return (time.perf_counter() - start_time) / request_count


def measure_load(
    server: RunningServer, generator: RequestGenerator, modality: str, client_count: int, duration_s: float
) -> LoadResult | str:
    """Run closed-loop clients for `duration_s`, and summarize the requests that completed.

    Returns "rejected" if the warm-up request gets an error status, "failed" if a later request fails, and "n/a" if
    fewer than two requests per client completed.
    """
    try:
        server.post_decision(generator.make_load_request(modality))
    except httpx2.HTTPStatusError:
        return "rejected"
    counters_before = server.get_counters()
    try:
        latencies = run_clients(server.url, lambda: generator.make_load_request(modality), client_count, duration_s)
    except RequestFailedError, OSError:
        return "failed"
    counter_deltas = {name: value - counters_before.get(name, 0) for name, value in server.get_counters().items()}
    if len(latencies) < 2 * client_count:
        return "n/a"
    p50, p99 = np.percentile(latencies, [50, 99]) * 1000
    return LoadResult(len(latencies), len(latencies) / duration_s, float(p50), float(p99), counter_deltas)
