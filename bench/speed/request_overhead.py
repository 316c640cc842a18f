"""Overhead of a one-question text request, excluding model computation: python -m bench.speed.request_overhead

Requests are timed from the ASGI call to the last response byte, on the event loop that the server uses.
"""

import asyncio
import json
import time
from contextlib import closing
from statistics import median
from typing import Any

import click
import uvloop
from starlette.types import ASGIApp

from bench.harness.random_model import ensure_random_model
from bench.harness.report import format_table
from bench.harness.workloads import RequestGenerator
from bench.speed.stage_overhead import GPU_ENGINE_LIMITS, NoOpRunner
from jev_gguf.api.app import create_app
from jev_gguf.api.http.service import Service
from jev_gguf.engine.costs import CostModel
from jev_gguf.engine.loop import Engine
from jev_gguf.inference.engine_factory import ASSUMED_COSTS
from jev_gguf.inference.pipeline import Pipeline
from jev_gguf.settings import Settings

CLIENT_COUNTS, REQUEST_COUNT = (1, 64), 2000


async def time_requests(app: ASGIApp, bodies: list[bytes], client_count: int) -> float:
    """Send `bodies` from closed-loop clients, and return the wall time in seconds divided by the request count."""
    pending_bodies = iter(bodies)

    async def run_client() -> None:
        for body in pending_bodies:
            receive_queue, send_queue = asyncio.Queue[Any](), asyncio.Queue[Any]()
            receive_queue.put_nowait({"type": "http.request", "body": body})
            scope = {"type": "http", "method": "POST", "path": "/v1/systemone", "query_string": b"", "headers": []}
            await app(scope, receive_queue.get, send_queue.put)
            assert send_queue.get_nowait()["status"] == 200

    start_time = time.perf_counter()
    await asyncio.gather(*(run_client() for _ in range(client_count)))
    return (time.perf_counter() - start_time) / len(bodies)


async def measure_overhead(pipeline: Pipeline, runs: int) -> dict[int, float]:
    """Return the median seconds per request, keyed by client count."""
    service = Service(lambda: pipeline)
    app, generator = create_app(service), RequestGenerator("cost")
    while service.status == "loading":
        await asyncio.sleep(0.01)
    times: dict[int, list[float]] = {client_count: [] for client_count in CLIENT_COUNTS}
    for client_count in CLIENT_COUNTS * runs:
        bodies = [json.dumps(generator.make_load_request("text")).encode() for _ in range(REQUEST_COUNT)]
        times[client_count].append(await time_requests(app, bodies, client_count))
    return {client_count: median(seconds) for client_count, seconds in times.items()}


@click.command(help=__doc__)
@click.option("--runs", type=click.IntRange(1), default=7, show_default=True)
def main(runs: int) -> None:
    with closing(Pipeline(ensure_random_model(), Settings(context=4096, mmproj="none"))) as pipeline:
        pipeline.wait_for_warm_up()
        pipeline.runtime.engine = Engine(NoOpRunner(), GPU_ENGINE_LIMITS, CostModel(ASSUMED_COSTS), 2**30)
        with closing(pipeline.runtime.engine):
            overheads = uvloop.run(measure_overhead(pipeline, runs))
    rows = [[str(client_count), f"{seconds * 1000:.2f} ms"] for client_count, seconds in overheads.items()]
    click.echo(format_table([["Clients", "Time per request"], *rows]))


if __name__ == "__main__":
    main()
