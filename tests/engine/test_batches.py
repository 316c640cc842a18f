"""Batch sizes and shapes, and planning a batch while another runs."""

import threading
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest

from jev_gguf.engine import runner as runner_module
from jev_gguf.engine.batches.token_budget import TARGET_STEP_S
from jev_gguf.engine.costs import Costs
from jev_gguf.engine.prompt import Prompt
from jev_gguf.engine.request import EngineRequest
from tests.engine.fake import (
    ATTENTION_ONLY,
    BATCHED,
    NO_MIXED_BATCH,
    SERIAL,
    assert_uncached_outputs,
    create_scheduler,
    make_media_chunk,
    make_token_ids,
    run_until_idle,
    submit_request,
)


def test_token_budget_shrinks_to_target_step_time(monkeypatch):
    scheduler, runner = create_scheduler(replace(SERIAL, max_batch_tokens=512))
    per_token_s = TARGET_STEP_S / 33
    monkeypatch.setattr(
        runner_module.time,
        "perf_counter",
        lambda: per_token_s * sum(len(batch[0].token_ids) for batch in runner.batches),
    )
    submit_request(scheduler, make_token_ids(0, 1000), make_token_ids(1, 20))
    run_until_idle(scheduler)
    assert {len(batch[0].token_ids) for batch in runner.batches[8:-2]} == {32}


def test_batch_pads_rows_of_different_requests_to_equal_length():
    scheduler, runner = create_scheduler(BATCHED)
    for seed, length in enumerate((18, 16, 14)):
        submit_request(scheduler, make_token_ids(seed, 2), make_token_ids(seed + 10, length))
    run_until_idle(scheduler)
    assert [[len(chunk.token_ids) + chunk.padding for chunk in batch] for batch in runner.batches] == [[20, 20, 20]]


def test_token_budget_never_drops_below_min_batch_tokens(monkeypatch):
    scheduler, runner = create_scheduler(replace(BATCHED, max_batch_tokens=1024, min_batch_tokens=640))
    monkeypatch.setattr(runner_module.time, "perf_counter", lambda: 100.0 * len(runner.batches))
    submit_request(scheduler, make_token_ids(0, 4000), make_token_ids(1, 20))
    run_until_idle(scheduler)
    assert {len(batch[0].token_ids) for batch in runner.batches[1:-1]} == {640}


def test_batch_groups_similar_lengths_without_splitting_last_chunks():
    scheduler, runner = create_scheduler(BATCHED)
    for seed, length in enumerate((20, 120, 22, 115)):
        submit_request(scheduler, make_token_ids(seed, length - 2), make_token_ids(9, 2))
    run_until_idle(scheduler)
    assert [[chunk.size for chunk in batch] for batch in runner.batches] == [[22, 22], [120, 120]]


def test_scheduler_overlaps_planning_but_serializes_runner_calls(monkeypatch):
    scheduler, runner = create_scheduler(BATCHED)
    requests = [submit_request(scheduler, make_token_ids(seed, 30), make_token_ids(9, 10)) for seed in range(8)]
    planned, checks = threading.Semaphore(0), []
    original_run, original_assign = runner.run, scheduler._assign_sequences

    def run_after_next_plan(chunks):
        sequences_before = [list(sequence) for sequence in runner.sequences]
        if not runner.batches:
            checks.append(planned.acquire(timeout=30) and planned.acquire(timeout=30))
        checks.append(sequences_before == runner.sequences)
        return original_run(chunks)

    def assign_and_signal(plan):
        batch = original_assign(plan)
        planned.release()
        return batch

    runner.run = run_after_next_plan
    monkeypatch.setattr(scheduler, "_assign_sequences", assign_and_signal)
    run_until_idle(scheduler)
    assert checks == [True] * 3
    for request in requests:
        assert_uncached_outputs(request)


def test_token_budget_amortizes_forward_overhead(monkeypatch):
    scheduler, runner = create_scheduler(
        replace(BATCHED, max_batch_tokens=2048), costs=Costs.from_token_counts(forward_overhead=50)
    )
    monkeypatch.setattr(runner_module.time, "perf_counter", lambda: 100.0 * len(runner.batches))
    submit_request(scheduler, make_token_ids(0, 4000), make_token_ids(1, 20))
    run_until_idle(scheduler)
    assert runner.batches[1][0].size == 16 * 50


def make_image_request(seed, *media_chunks):
    """Build a request of one prompt, with text before and after each of `media_chunks`."""
    parts, chunks_with_offsets = [make_token_ids(seed, 10)], []
    for media_chunk in media_chunks:
        chunks_with_offsets.append((sum(map(len, parts)), media_chunk))
        parts += [media_chunk.token_ids, make_token_ids(seed, 3)]
    return EngineRequest([Prompt(np.concatenate(parts), make_token_ids(9, 10), tuple(chunks_with_offsets))])


@pytest.mark.parametrize(
    ("limits", "causal", "expected_passes"),
    [(BATCHED, True, 1), (ATTENTION_ONLY, True, 1), (BATCHED, False, 6), (NO_MIXED_BATCH, True, 6)],
)
def test_batch_mixes_causal_images_with_text_and_other_requests(limits, causal, expected_passes):
    scheduler, runner = create_scheduler(limits)
    request = make_image_request(0, make_media_chunk("a", 16, causal=causal), make_media_chunk("b", 16, causal=causal))
    scheduler.add(request)
    text_request = submit_request(scheduler, make_token_ids(1, 45), make_token_ids(9, 10))
    run_until_idle(scheduler)
    assert_uncached_outputs(request)
    assert_uncached_outputs(text_request)
    assert len(runner.batches) == expected_passes


def test_prompt_waits_only_for_images_of_its_next_batch():
    scheduler, runner = create_scheduler(BATCHED)
    futures = [Future() for _ in range(6)]
    request = make_image_request(
        0, *(make_media_chunk(str(i), 100, lambda future=future: future) for i, future in enumerate(futures))
    )
    scheduler.add(request)
    pass_counts = []
    for future in futures:
        future.set_result(np.zeros((100, 1), np.float32))
        run_until_idle(scheduler)
        pass_counts.append(len(runner.batches))
    assert pass_counts == [0, 0, 1, 1, 2, 3]
    assert_uncached_outputs(request)
