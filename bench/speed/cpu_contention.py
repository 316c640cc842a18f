"""A CPU server's latency under contention from a busy process, and its memory growth over unique requests."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import click
import numpy as np

from bench.harness.measurement import time_short_requests
from bench.harness.random_model import ensure_random_model
from bench.harness.report import format_table
from bench.harness.servers import RunningServer, ServerConfig, configure_jev_server
from bench.harness.workloads import WARM_UP_REQUEST, RequestGenerator

REQUEST_COUNT = 20
COOLDOWN_S = 0.02  # before each request, so that the previous server's threads stop busy-waiting
UNIQUE_REQUEST_COUNT = 200
# Runs the server with its adaptive thread count disabled, so that it ignores the CPU use of other processes.
FIXED_THREADS_SCRIPT = """
import runpy, jev_gguf.llama.runner
jev_gguf.llama.runner.ThreadController = lambda threads: None
runpy.run_module("jev_gguf", run_name="__main__")
"""


@contextlib.contextmanager
def run_busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def time_interleaved_requests(
    servers: Sequence[RunningServer], generator: RequestGenerator, request_count: int = REQUEST_COUNT
) -> list[float]:
    """Return each server's mean latency in seconds. Requests are interleaved, as machine speed varies over time."""
    seconds = dict.fromkeys(range(len(servers)), 0.0)
    for request_index in range(request_count):
        body = generator.make_load_request("text")
        for index in reversed(seconds) if request_index % 2 else seconds:
            time.sleep(COOLDOWN_S)
            start_time = time.perf_counter()
            servers[index].post_decision(body)
            seconds[index] += time.perf_counter() - start_time
    return [total / request_count for total in seconds.values()]


def measure_rss_growth(server_config: ServerConfig) -> int:
    with server_config.start() as server:
        server.post_decision(WARM_UP_REQUEST)
        rss_before = server.get_rss()
        time_short_requests(server, RequestGenerator("one-offs"), UNIQUE_REQUEST_COUNT)
        return server.get_rss() - rss_before


@click.command(help=__doc__)
@click.option("--quant", default="q8_0", show_default=True)
@click.option("--runs", type=click.IntRange(1), default=10, show_default=True)
def main(quant: str, runs: int) -> None:
    adaptive_config = configure_jev_server(ensure_random_model("0.8b", quant))
    fixed_config = replace(
        adaptive_config, command=[sys.executable, "-c", FIXED_THREADS_SCRIPT, *adaptive_config.command[3:]]
    )
    generator, idle_latencies, busy_latencies = RequestGenerator("sharing"), [], []
    for run in range(runs):
        with adaptive_config.start() as adaptive_server, fixed_config.start() as fixed_server:
            servers = [adaptive_server, fixed_server]
            # Warm up, because each server has detected the other's startup as CPU contention.
            time_interleaved_requests(servers, generator, 3)
            idle_latencies.append(time_interleaved_requests(servers, generator))
            with run_busy_process():
                busy_latencies.append(time_interleaved_requests(servers, generator))
        print(f"run {run + 1}: idle {idle_latencies[-1]}, busy {busy_latencies[-1]}", file=sys.stderr)

    rows = [["Threads", "Idle (ms)", "With a busy process (ms)", "Slowdown"]]
    names = ["Adaptive (default)", "Fixed"]
    mean_idle_latencies, mean_busy_latencies = np.mean(idle_latencies, axis=0), np.mean(busy_latencies, axis=0)
    for name, idle_s, busy_s in zip(names, mean_idle_latencies, mean_busy_latencies, strict=True):
        rows.append([name, f"{idle_s * 1000:.1f}", f"{busy_s * 1000:.1f}", f"{busy_s / idle_s:.2f}x"])
    rss_growth_mb = measure_rss_growth(adaptive_config) / 1e6
    click.echo(f"{format_table(rows)}\n\n{UNIQUE_REQUEST_COUNT} unique short requests add {rss_growth_mb:.1f} MB.")


if __name__ == "__main__":
    main()
