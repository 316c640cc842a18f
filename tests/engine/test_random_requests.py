"""Scheduler invariants under seeded random workloads."""

import itertools
import random

import pytest

from bench.speed.forward_passes import FAST_GPU_COSTS
from jev_gguf.engine.prompt import MIN_CHUNK_TOKENS, Prompt
from jev_gguf.engine.request import EngineRequest
from jev_gguf.errors import OverloadedError
from tests.engine.fake import (
    ATTENTION_ONLY,
    BATCHED,
    COSTS,
    NO_MIXED_BATCH,
    SERIAL,
    SMALL_KV_CACHE,
    assert_uncached_outputs,
    create_scheduler,
    make_random_request,
    make_token_ids,
    run_until_idle,
    submit_request,
)


@pytest.mark.parametrize("limits", [SERIAL, BATCHED, SMALL_KV_CACHE, NO_MIXED_BATCH, ATTENTION_ONLY])
@pytest.mark.parametrize("cache_bytes", [0, 2000, 300_000])
@pytest.mark.parametrize("seed", range(8))
def test_scheduler_matches_uncached_outputs_and_leaks_nothing_under_random_load(limits, cache_bytes, seed):
    rng, requests = random.Random(seed), []
    scheduler, runner = create_scheduler(limits, cache_bytes, costs=FAST_GPU_COSTS if seed % 2 else COSTS)
    injects_oom = seed >= 5
    if injects_oom:
        batch_counter = itertools.count(1)
        runner.should_raise_oom = lambda: next(batch_counter) in (seed * 2, seed * 6)
    for _ in range(400):
        action = rng.random()
        if action < 0.2:
            requests.append(make_random_request(rng, limits))
            scheduler.add(requests[-1])
        elif action < 0.25 and scheduler.requests:
            request = rng.choice(scheduler.requests)
            request.future.cancel()
            scheduler.cancel(request)
        else:
            assert scheduler.step() or not scheduler.requests
    run_until_idle(scheduler)

    for request in requests:
        if request.future.cancelled():
            continue
        if not (injects_oom and isinstance(request.future.exception(0), OverloadedError)):
            assert_uncached_outputs(request)
    nodes = list(scheduler.root.iter_descendants())
    idle_ids = {sequence.id for sequence, _ in scheduler.pool.get_idle_sequences()}
    assert scheduler.pool.count_busy_sequences() == 0
    assert {i for i, sequence in enumerate(runner.sequences) if sequence} == idle_ids
    assert scheduler.pool.used_cells == runner.count_used_cells()
    assert not any(node.num_waiting or node.output_pending for node in nodes)
    assert all(node.sequence_id is not None for node in nodes if node.resident)
    assert all(node.children or node.resumable or node.output for node in nodes)
    assert sum(node.snapshot.nbytes for node in nodes if node.snapshot is not None) <= scheduler.cache.used_bytes
    assert scheduler.cache.used_bytes <= cache_bytes


@pytest.mark.parametrize("limits", [SERIAL, BATCHED, ATTENTION_ONLY])
def test_cache_scopes_share_only_shared_length_even_when_concurrent(limits):
    scheduler, _ = create_scheduler(limits)
    state, question = make_token_ids(0, 40), make_token_ids(1, 10)
    scopes = [b"", b"a" * 32, b"b" * 32, b"a" * 32]
    requests = [
        EngineRequest([Prompt(state, question, cache_breakpoints=(12, 40), cache_scope=scope, shared_length=12)])
        for scope in scopes
    ]
    for request in requests:
        scheduler.add(request)
    run_until_idle(scheduler)
    for request in requests:
        assert_uncached_outputs(request)
    *first_counts, repeat_count = (request.future.result(0).tokens_computed for request in requests)
    assert min(first_counts) >= 50 - 12
    assert repeat_count == 0


def test_text_chunks_are_never_shorter_than_min_chunk_tokens():
    rng, (scheduler, runner) = random.Random(0), create_scheduler(SERIAL)
    for _ in range(100):
        state = make_token_ids(rng.randrange(3), rng.randrange(10, 100))
        questions = [make_token_ids(rng.randrange(3), rng.randrange(1, 40)) for _ in range(3)]
        submit_request(scheduler, state, *questions, cache_breakpoints=(3, len(state)))
        scheduler.step()
    run_until_idle(scheduler)
    assert min(len(batch[0].token_ids) for batch in runner.batches) >= MIN_CHUNK_TOKENS
