"""Scheduling order, prefix sharing and cache retention."""

from dataclasses import replace

import pytest

from jev_gguf.engine.costs import Costs
from jev_gguf.engine.prompt import Prompt
from jev_gguf.engine.request import EngineRequest
from tests.engine.fake import (
    BATCHED,
    COSTS,
    SERIAL,
    assert_uncached_outputs,
    create_scheduler,
    make_token_ids,
    run_until_idle,
    submit_request,
)


def test_request_preempts_readout_check_and_reuses_its_template_prefix():
    scheduler, _ = create_scheduler(SERIAL)
    template_prefix = make_token_ids(0, 30)
    prompt = Prompt(template_prefix, make_token_ids(1, 40), cache_breakpoints=(30,), is_warm_up=True)
    warm_up_request = EngineRequest([prompt])
    scheduler.add(warm_up_request)
    scheduler.step()
    request = submit_request(scheduler, template_prefix, make_token_ids(2, 300), cache_breakpoints=(30,))
    while not request.future.done():
        assert not warm_up_request.future.done()
        scheduler.step()
    assert request.future.result().tokens_computed == 300
    run_until_idle(scheduler)
    assert_uncached_outputs(warm_up_request)


@pytest.mark.parametrize("cache_bytes", [0, 2**30])
@pytest.mark.parametrize("limits", [SERIAL, BATCHED])
def test_scheduler_evaluates_shared_state_once(limits, cache_bytes):
    scheduler, _ = create_scheduler(limits, cache_bytes)
    request = submit_request(scheduler, make_token_ids(0, 300), *(make_token_ids(seed, 20) for seed in range(1, 101)))
    run_until_idle(scheduler)
    assert_uncached_outputs(request)
    assert scheduler.tokens_computed == 300 + 100 * 20


@pytest.mark.parametrize("cache_bytes", [0, 2**30])
@pytest.mark.parametrize("limits", [SERIAL, BATCHED])
@pytest.mark.parametrize("num_questions", [1, 3])
def test_scheduler_saves_or_forks_only_where_prompts_diverge(limits, cache_bytes, num_questions):
    scheduler, runner = create_scheduler(limits, cache_bytes)
    request = submit_request(
        scheduler, make_token_ids(0, 300), *(make_token_ids(seed + 1, 400) for seed in range(num_questions))
    )
    run_until_idle(scheduler)
    assert_uncached_outputs(request)
    assert set(runner.fork_lengths) == ({300} if num_questions > 1 else set())


@pytest.mark.parametrize("limits", [SERIAL, BATCHED])
def test_scheduler_deduplicates_in_flight_work(limits):
    scheduler, _ = create_scheduler(limits, cache_bytes=0)
    first = submit_request(scheduler, make_token_ids(0, 600), make_token_ids(1, 20))
    scheduler.step()
    requests = [
        first,
        submit_request(scheduler, make_token_ids(0, 600), make_token_ids(1, 20)),
        submit_request(scheduler, make_token_ids(0, 600), make_token_ids(2, 20)),
    ]
    run_until_idle(scheduler)
    for request in requests:
        assert_uncached_outputs(request)
    assert scheduler.tokens_computed == 600 + 20 + 20


@pytest.mark.parametrize("limits", [SERIAL, replace(BATCHED, max_batch_tokens=32)])
def test_short_request_preempts_long_ones_without_recomputation(limits):
    scheduler, _ = create_scheduler(limits, cache_bytes=0)
    long_requests = [submit_request(scheduler, make_token_ids(seed, 2000), make_token_ids(9, 20)) for seed in range(5)]
    for _ in range(200):
        scheduler.step()
    short_request = submit_request(scheduler, make_token_ids(7, 10), make_token_ids(8, 10))
    scheduler.step()
    assert_uncached_outputs(short_request)
    run_until_idle(scheduler)
    assert_uncached_outputs(long_requests[-1])
    assert scheduler.tokens_computed == 5 * 2020 + 20


@pytest.mark.parametrize("limits", [SERIAL, BATCHED])
def test_scheduler_does_not_starve_long_request(limits):
    scheduler, _ = create_scheduler(limits)
    long_request = submit_request(scheduler, make_token_ids(0, 500), make_token_ids(1, 20))
    for seed in range(2, 200):
        submit_request(scheduler, make_token_ids(seed, 10), make_token_ids(1, 10))
        scheduler.step()
    assert long_request.future.done()


@pytest.mark.parametrize("limits", [SERIAL, replace(BATCHED, max_batch_tokens=32)])
def test_retry_resumes_from_canceled_request(limits):
    scheduler, _ = create_scheduler(limits)
    canceled = submit_request(scheduler, make_token_ids(0, 400), make_token_ids(1, 20), make_token_ids(2, 20))
    for _ in range(5):
        scheduler.step()
    scheduler.cancel(canceled)
    assert not scheduler.step()
    retry = submit_request(scheduler, make_token_ids(0, 400), make_token_ids(1, 20), make_token_ids(2, 20))
    run_until_idle(scheduler)
    assert_uncached_outputs(retry)
    assert 440 <= scheduler.tokens_computed <= 440 + COSTS.forward_overhead_tokens * limits.batched


def test_prefix_cache_evicts_least_recently_used_snapshot():
    scheduler, _ = create_scheduler(SERIAL, cache_bytes=2 * 400 * 8 + 100)  # fits two snapshots and no output

    def count_computed_tokens(state_seed, question_seed):
        state, question = make_token_ids(state_seed, 400), make_token_ids(question_seed, 20)
        request = submit_request(scheduler, state, question, cache_breakpoints=(400,))
        run_until_idle(scheduler)
        return request.future.result(0).tokens_computed

    token_counts = [count_computed_tokens(seed, 10 + index) for index, seed in enumerate([0, 1, 0, 2, 0, 1])]
    assert token_counts == [420, 420, 20, 420, 20, 420]


@pytest.mark.parametrize(
    ("state_length", "num_questions", "expected_tokens", "expected_saves"),
    [(100, 3, 120, 0), (300, 3, 20, 1), (900, 1, 20, 1)],
)
def test_eviction_saves_prefix_seen_once_only_if_long(state_length, num_questions, expected_tokens, expected_saves):
    scheduler, _ = create_scheduler(BATCHED)
    submit_request(
        scheduler,
        make_token_ids(0, state_length),
        *(make_token_ids(1 + i, 20) for i in range(num_questions)),
        cache_breakpoints=(0, state_length),
    )
    run_until_idle(scheduler)
    assert scheduler.pool.save_count == 0
    for seed in range(10, 30):
        submit_request(scheduler, make_token_ids(seed, 10), make_token_ids(1, 20))
    run_until_idle(scheduler)
    follow_up = submit_request(
        scheduler, make_token_ids(0, state_length), make_token_ids(7, 20), cache_breakpoints=(0, state_length)
    )
    run_until_idle(scheduler)
    assert_uncached_outputs(follow_up)
    assert (follow_up.future.result().tokens_computed, scheduler.pool.save_count) == (expected_tokens, expected_saves)


def test_prompt_shares_output_of_identical_running_prompt():
    scheduler, runner = create_scheduler(BATCHED, cache_bytes=0)
    first, _ = (submit_request(scheduler, make_token_ids(seed, 30), make_token_ids(9, 10)) for seed in range(2))
    scheduler.step()
    duplicate = submit_request(scheduler, make_token_ids(0, 30), make_token_ids(9, 10))
    scheduler.cancel(first)
    run_until_idle(scheduler)
    assert_uncached_outputs(duplicate)
    assert len(runner.batches) == 1


@pytest.mark.parametrize(("save_cost", "expected_saves"), [(100, 1), (1000, 0)])
def test_eviction_saves_prefix_only_if_cheaper_than_recomputation(save_cost, expected_saves):
    scheduler, _ = create_scheduler(BATCHED, costs=Costs.from_token_counts(forward_overhead=32, save=save_cost))
    for seed in (1, 2, 3):
        submit_request(scheduler, make_token_ids(0, 200), make_token_ids(seed, 20), cache_breakpoints=(0, 200))
        run_until_idle(scheduler)
    for seed in range(10, 30):
        submit_request(scheduler, make_token_ids(seed, 10), make_token_ids(1, 20))
    run_until_idle(scheduler)
    assert scheduler.pool.save_count == expected_saves


@pytest.mark.parametrize(("forward_overhead", "expected_sizes"), [(32, [120, 100, 20, 20]), (600, [120, 120, 120])])
def test_repeated_prefix_is_split_only_if_forward_overhead_is_amortized(forward_overhead, expected_sizes):
    scheduler, runner = create_scheduler(BATCHED, costs=Costs.from_token_counts(forward_overhead=forward_overhead))
    for seed in (1, 2, 3):
        submit_request(scheduler, make_token_ids(0, 100), make_token_ids(seed, 20), cache_breakpoints=(0, 100))
        run_until_idle(scheduler)
    assert [batch[0].size for batch in runner.batches] == expected_sizes
