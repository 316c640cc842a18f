"""Handling of image encoding errors, runner errors and out-of-memory errors."""

import random
from concurrent.futures import Future
from dataclasses import replace

import pytest

from jev_gguf.engine.batches.token_budget import OOM_RECOVERY_PASSES
from jev_gguf.engine.costs import CostModel
from jev_gguf.engine.loop import Engine
from jev_gguf.engine.prompt import Prompt
from jev_gguf.engine.request import EngineRequest
from jev_gguf.errors import OverloadedError, RequestError, UnavailableError
from tests.engine.fake import (
    BATCHED,
    COSTS,
    SERIAL,
    FakeRunner,
    assert_uncached_outputs,
    create_scheduler,
    make_media_chunk,
    make_random_request,
    make_token_ids,
    run_until_idle,
    submit_request,
)


def test_oom_halves_token_budget_down_to_512():
    scheduler, runner = create_scheduler(replace(BATCHED, max_batch_tokens=2048, min_batch_tokens=2048))
    sizes = []
    for seed in range(3):
        runner.should_raise_oom = lambda: True
        failed = submit_request(scheduler, make_token_ids(seed, 30), make_token_ids(9, 10))
        run_until_idle(scheduler)
        assert isinstance(failed.future.exception(0), OverloadedError)
        runner.should_raise_oom, runner.batches = lambda: False, []
        submit_request(scheduler, make_token_ids(seed + 10, 3000), make_token_ids(9, 10))
        run_until_idle(scheduler)
        sizes.append(runner.batches[0][0].size)
    assert sizes == [1024, 512, 512]


def test_token_budget_recovers_after_oom_with_exponential_backoff():
    scheduler, runner = create_scheduler(replace(BATCHED, max_batch_tokens=1024, min_batch_tokens=1024), cache_bytes=0)

    def count_passes_until_recovery():
        runner.should_raise_oom = lambda: True
        submit_request(scheduler, make_token_ids(0, 30), make_token_ids(9, 10))
        run_until_idle(scheduler)
        runner.should_raise_oom, runner.batches = lambda: False, []
        for seed in range(40):
            submit_request(scheduler, make_token_ids(seed, 3000), make_token_ids(9, 10))
            run_until_idle(scheduler)
        return [batch[0].size for batch in runner.batches].index(1024)

    assert OOM_RECOVERY_PASSES <= count_passes_until_recovery() < OOM_RECOVERY_PASSES + 6
    assert 2 * OOM_RECOVERY_PASSES <= count_passes_until_recovery() < 2 * OOM_RECOVERY_PASSES + 6


@pytest.mark.parametrize("limits", [SERIAL, BATCHED])
def test_scheduler_completes_requests_without_host_memory_for_snapshots(limits):
    def raise_memory_error(sequence_id):
        raise MemoryError

    rng, (scheduler, runner) = random.Random(0), create_scheduler(limits)
    runner.save = raise_memory_error
    requests = [make_random_request(rng, limits) for _ in range(30)]
    for request in requests:
        scheduler.add(request)
        scheduler.step()
    run_until_idle(scheduler)
    for request in requests:
        assert_uncached_outputs(request)


def test_pending_image_does_not_block_or_fail_other_requests():
    scheduler, _ = create_scheduler(SERIAL)
    future = Future()
    media_chunk = make_media_chunk("slow", 16, lambda: future)
    image_request = EngineRequest([Prompt(media_chunk.token_ids, make_token_ids(1, 10), ((0, media_chunk),))])
    scheduler.add(image_request)
    text_request = submit_request(scheduler, make_token_ids(2, 500), make_token_ids(3, 10))
    run_until_idle(scheduler)
    assert text_request.future.done() and not image_request.future.done()
    future.set_exception(RequestError("broken"))
    run_until_idle(scheduler)
    assert isinstance(image_request.future.exception(0), RequestError)
    assert not scheduler.requests


def test_engine_fails_and_rejects_requests_after_runner_error():
    runner = FakeRunner(SERIAL)
    runner.run = lambda chunks: 1 / 0
    engine = Engine(runner, SERIAL, CostModel(COSTS), 0)
    with pytest.raises(UnavailableError, match="engine failed"):
        engine.submit([Prompt(make_token_ids(0, 10), make_token_ids(1, 10))]).result(30)
    with pytest.raises(UnavailableError):
        engine.submit([Prompt(make_token_ids(0, 10), make_token_ids(1, 10))])


def test_engine_rejects_non_causal_image_larger_than_batch():
    def submit_image(size):
        media_chunk = make_media_chunk("non-causal", size, causal=False)
        return engine.submit([Prompt(media_chunk.token_ids, make_token_ids(0, 10), ((0, media_chunk),))])

    engine = Engine(FakeRunner(SERIAL), SERIAL, CostModel(COSTS), 0)
    assert submit_image(SERIAL.max_batch_tokens).result(10).tokens_computed == SERIAL.max_batch_tokens + 10
    with pytest.raises(RequestError, match="image has 33 tokens, which exceeds batch_size=32"):
        submit_image(SERIAL.max_batch_tokens + 1)
    engine.close()
