"""Overhead of each stage of a text request, excluding model computation: pytest bench/speed/stage_overhead.py"""

import asyncio
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from bench.harness.random_model import ensure_random_model
from bench.harness.workloads import Body, RequestGenerator
from jev_gguf import Decider
from jev_gguf.api.app import create_app
from jev_gguf.api.http.service import Service
from jev_gguf.api.routes.decision import render_json
from jev_gguf.engine.costs import CostModel
from jev_gguf.engine.limits import EngineLimits
from jev_gguf.engine.loop import Engine
from jev_gguf.engine.prefixes.tree import Snapshot
from jev_gguf.engine.prompt import Chunk, Prompt, PromptOutput
from jev_gguf.engine.request import EngineRequest
from jev_gguf.engine.scheduler import Scheduler
from jev_gguf.formats.compiler import PromptBuilder
from jev_gguf.inference.engine_factory import ASSUMED_COSTS
from jev_gguf.schema import systemone
from jev_gguf.schema.answers import Answer, Decision

MAX_LATENCY_S = 0.002
GPU_ENGINE_LIMITS = EngineLimits(
    policy="batched",
    max_sequences=32,
    kv_capacity=4096,
    max_batch_tokens=2048,
    needs_equal_lengths=True,
    supports_mixed_batch=True,
)


class NoOpRunner:
    """Replaces the runner, through which the engine calls llama.cpp. It computes nothing and returns zero logits."""

    forward_passes = graphs_reused = 0

    def clear(self, sequence_id: int) -> None: ...
    def truncate(self, sequence_id: int, position: int) -> None: ...
    def copy(self, source_id: int, target_id: int) -> None: ...
    def restore(self, sequence_id: int, snapshot: Snapshot) -> None: ...

    def save(self, sequence_id: int) -> Snapshot:
        return np.empty(2**16, dtype=np.uint8)

    def run(self, chunks: Sequence[Chunk]) -> list[PromptOutput | None]:
        return [PromptOutput(np.zeros(255, dtype=np.float32)) if chunk.needs_output else None for chunk in chunks]


@pytest.fixture(scope="module")
def decider() -> Iterator[Decider]:
    """A decider with the random-weight model's real tokenizer, and a real engine thread on a `NoOpRunner`."""
    with Decider(ensure_random_model(), context=4096, mmproj="none") as decider:
        engine = Engine(NoOpRunner(), GPU_ENGINE_LIMITS, CostModel(ASSUMED_COSTS), 2**30)
        decider.pipeline.runtime.engine = engine
        yield decider
        engine.close()


@pytest.fixture
def bodies() -> Iterator[Body]:
    """Distinct request bodies, so that none is served from the cache."""
    generator = RequestGenerator("overhead")
    return (generator.make_load_request("text") for _ in itertools.count())


def measure_median_time(benchmark: BenchmarkFixture, function: Any, inputs: Iterator[Any]) -> float:
    timer: Any = benchmark
    timer.pedantic(function, setup=lambda: ((next(inputs),), {}), rounds=2000, warmup_rounds=50)
    return float(timer.stats.stats.median)


def build_prompt(decider: Decider, request: Any) -> Prompt:
    return PromptBuilder(decider.pipeline.runtime.compiler, request, ()).build_prompt(request.questions[0], (0, 1))


def test_parsing_meets_latency_target(benchmark: BenchmarkFixture, bodies: Iterator[Body]) -> None:
    texts = map(json.dumps, bodies)
    assert measure_median_time(benchmark, lambda text: systemone.parse_request(json.loads(text)), texts) < MAX_LATENCY_S


def test_tokenization_meets_latency_target(
    benchmark: BenchmarkFixture, decider: Decider, bodies: Iterator[Body]
) -> None:
    requests = (systemone.parse_request(body).request for body in bodies)
    assert measure_median_time(benchmark, lambda request: build_prompt(decider, request), requests) < MAX_LATENCY_S


def test_scheduling_meets_latency_target(benchmark: BenchmarkFixture, decider: Decider, bodies: Iterator[Body]) -> None:
    scheduler = Scheduler(NoOpRunner(), GPU_ENGINE_LIMITS, CostModel(ASSUMED_COSTS), 2**30, wake=lambda: None)

    def schedule_prompt(prompt: Prompt) -> None:
        scheduler.add(EngineRequest([prompt]))
        while scheduler.step():
            pass

    prompts = (build_prompt(decider, systemone.parse_request(body).request) for body in bodies)
    assert measure_median_time(benchmark, schedule_prompt, prompts) < MAX_LATENCY_S


def test_serialization_meets_latency_target(benchmark: BenchmarkFixture, bodies: Iterator[Body]) -> None:
    def serialize_response(parsed_request: systemone.ParsedRequest) -> None:
        answer = Answer(parsed_request.request.questions[0], np.array([0.25, 0.75]))
        render_json(parsed_request.build_response(Decision("model", (answer,), 100, 60, {})))

    assert measure_median_time(benchmark, serialize_response, map(systemone.parse_request, bodies)) < MAX_LATENCY_S


def test_request_meets_latency_target(benchmark: BenchmarkFixture, decider: Decider, bodies: Iterator[Body]) -> None:
    """Measured from the ASGI call to the last byte of the response, including handoffs between threads."""
    service = Service(lambda: decider.pipeline)
    app = create_app(service)

    async def post_request(data: bytes) -> None:
        receive_queue: asyncio.Queue[Any] = asyncio.Queue()
        send_queue: asyncio.Queue[Any] = asyncio.Queue()
        receive_queue.put_nowait({"type": "http.request", "body": data})
        scope = {"type": "http", "method": "POST", "path": "/v1/systemone", "query_string": b"", "headers": []}
        await app(scope, receive_queue.get, send_queue.put)
        assert send_queue.get_nowait()["status"] == 200

    loop = asyncio.new_event_loop()
    while service.status == "loading":
        loop.run_until_complete(asyncio.sleep(0.01))
    inputs = (json.dumps(body).encode() for body in bodies)
    median_s = measure_median_time(benchmark, lambda data: loop.run_until_complete(post_request(data)), inputs)
    assert median_s < MAX_LATENCY_S
    loop.close()
