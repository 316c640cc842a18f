"""Padding and graph reuse, with the simulated costs of a fast GPU and a slow GPU."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from bench.speed.forward_passes import FAST_GPU_COSTS, SLOW_GPU_COSTS
from jev_gguf.engine.batches.shapes import MAX_OVERSIZED_PASSES
from jev_gguf.engine.limits import EngineLimits
from tests.engine.fake import assert_uncached_outputs, create_scheduler, make_token_ids, run_until_idle, submit_request

HYBRID = EngineLimits(
    policy="batched",
    max_sequences=32,
    kv_capacity=32768,
    max_batch_tokens=2048,
    min_batch_tokens=2048,
    needs_equal_lengths=True,
    supports_mixed_batch=True,
)
ATTENTION_ONLY = replace(HYBRID, needs_equal_lengths=False, supports_seq_rm=True)
TEMPLATE_PREFIX = make_token_ids(0, 35)
SEEDS = itertools.count(1)


def submit_prompt(scheduler, length):
    """Submit a request that has `length` tokens after the template prefix."""
    seed = next(SEEDS)
    state = np.append(TEMPLATE_PREFIX, [50_000 + seed, *make_token_ids(seed, length - 21)])
    return submit_request(scheduler, state, make_token_ids(1, 20), cache_breakpoints=(len(TEMPLATE_PREFIX), len(state)))


def create_warm_scheduler(limits, costs):
    scheduler, runner = create_scheduler(limits, costs=costs)
    submit_request(scheduler, TEMPLATE_PREFIX, make_token_ids(2, 20), cache_breakpoints=(len(TEMPLATE_PREFIX),))
    run_until_idle(scheduler)
    runner.batches, runner.forward_passes, runner.graphs_reused = [], 0, 0
    return scheduler, runner


def run_closed_loop(limits, costs, num_clients, num_requests):
    """Return (fraction of passes that reused a graph, fraction of padding tokens) for texts of 5 to 90 words."""
    rng, (scheduler, runner), submitted = random.Random(0), create_warm_scheduler(limits, costs), []
    while len(submitted) < num_requests:
        submitted += [
            submit_prompt(scheduler, rng.randint(68, 153)) for _ in range(num_clients - len(scheduler.requests))
        ]
        scheduler.step()
    run_until_idle(scheduler)
    for request in submitted:
        assert_uncached_outputs(request)
    return runner.graphs_reused / runner.forward_passes, scheduler.padding_tokens / scheduler.tokens_computed


@pytest.mark.parametrize("limits", [HYBRID, ATTENTION_ONLY], ids=["hybrid", "attention"])
@pytest.mark.parametrize(("num_clients", "num_requests", "min_reuse"), [(1, 40, 0.85), (64, 900, 0.5)])
def test_shape_planner_reuses_graphs_on_fast_gpu(limits, num_clients, num_requests, min_reuse):
    assert run_closed_loop(limits, FAST_GPU_COSTS, num_clients, num_requests)[0] >= min_reuse


@pytest.mark.parametrize(("num_clients", "num_requests", "max_padding"), [(1, 40, 0), (64, 300, 0.05)])
def test_shape_planner_pads_little_on_slow_gpu(num_clients, num_requests, max_padding):
    assert run_closed_loop(HYBRID, SLOW_GPU_COSTS, num_clients, num_requests)[1] <= max_padding


@pytest.mark.parametrize("limits", [HYBRID, ATTENTION_ONLY], ids=["hybrid", "attention"])
def test_padding_row_preserves_shape_and_is_not_charged_to_requests(limits):
    scheduler, runner = create_warm_scheduler(limits, FAST_GPU_COSTS)
    for count in (3, 2):
        before = scheduler.tokens_computed - scheduler.padding_tokens
        submitted = [submit_prompt(scheduler, 60) for _ in range(count)]
        run_until_idle(scheduler)
    assert [len(batch) for batch in runner.batches] == [3, 3] and runner.graphs_reused == 1
    assert scheduler.tokens_computed - scheduler.padding_tokens - before == 120
    assert [request.future.result().tokens_computed for request in submitted] == [60, 60]
    assert scheduler.pool.count_busy_sequences() == 0


def test_shape_planner_drops_shape_if_padding_costs_more_than_rebuild():
    scheduler, runner = create_warm_scheduler(replace(HYBRID, max_batch_tokens=1024), FAST_GPU_COSTS)
    for length in (640, 64):
        submit_prompt(scheduler, length)
        run_until_idle(scheduler)
    assert [batch[0].size for batch in runner.batches] == [640, 64]


def test_shape_planner_drops_persistently_oversized_shape():
    scheduler, runner = create_warm_scheduler(HYBRID, FAST_GPU_COSTS)
    for length in (192, *[64] * (MAX_OVERSIZED_PASSES + 2)):
        submit_prompt(scheduler, length)
        run_until_idle(scheduler)
    assert [batch[0].size for batch in runner.batches] == [192] * (MAX_OVERSIZED_PASSES + 1) + [64] * 2


def test_padding_never_exceeds_kv_capacity():
    scheduler, runner = create_warm_scheduler(replace(HYBRID, kv_capacity=len(TEMPLATE_PREFIX) + 100), FAST_GPU_COSTS)
    request = submit_prompt(scheduler, 100)
    run_until_idle(scheduler)
    assert_uncached_outputs(request)
    assert runner.batches[0][0].size == 100
