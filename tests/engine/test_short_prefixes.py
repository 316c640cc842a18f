"""The serial policy's cache admission of short prefixes."""

from dataclasses import replace

import numpy as np
import pytest

from jev_gguf.engine.prefixes.retention import MAX_SHORT_PREFIX_CREDITS, MIN_PREFIX_TOKENS
from tests.engine.fake import (
    SERIAL,
    assert_uncached_outputs,
    create_scheduler,
    make_token_ids,
    run_until_idle,
    submit_request,
)

LARGE_BATCH = replace(SERIAL, max_batch_tokens=256)


def run_request(scheduler, state, *question_seeds):
    """Return the tokens computed for `state` after a 30-token template prefix, with a format's cache breakpoints."""
    prefix = np.concatenate([make_token_ids(0, 30), state])
    cache_breakpoints = (30, len(prefix) - 16, len(prefix)) if len(state) >= 48 else (30, len(prefix))
    request = submit_request(
        scheduler, prefix, *(make_token_ids(seed, 40) for seed in question_seeds), cache_breakpoints=cache_breakpoints
    )
    run_until_idle(scheduler)
    assert_uncached_outputs(request)
    return request.future.result(0).tokens_computed


def count_snapshots(scheduler):
    return sum(node.snapshot is not None for node in scheduler.root.iter_descendants())


@pytest.mark.parametrize("common_length", [0, 12])
@pytest.mark.parametrize("question_seeds", [(1,), (1, 2, 3)])
def test_unrepeated_short_prefixes_leave_no_snapshots(question_seeds, common_length):
    scheduler, _ = create_scheduler(LARGE_BATCH)
    for seed in range(10, 40):
        state = np.concatenate([make_token_ids(seed % 7 + 1, common_length), make_token_ids(seed, 27 - common_length)])
        assert run_request(scheduler, state, *question_seeds) == 30 * (seed == 10) + 27 + 40 * len(question_seeds)
    assert count_snapshots(scheduler) == 1  # the template prefix


def test_short_request_needs_one_forward_pass():
    scheduler, runner = create_scheduler(LARGE_BATCH)
    for seed in range(10, 20):
        run_request(scheduler, make_token_ids(seed, 20), 1)
    assert [batch[0].size for batch in runner.batches] == [30] + [60] * 10


def test_short_prefixes_from_one_template_share_one_snapshot():
    scheduler, _ = create_scheduler(LARGE_BATCH)
    token_counts = [
        run_request(scheduler, np.concatenate([make_token_ids(5, 44), make_token_ids(seed, 12)]), 1)
        for seed in range(10, 40)
    ]
    assert token_counts[2:] == [12 + 40] * 28
    assert count_snapshots(scheduler) == 2


def test_short_prefixes_are_admitted_only_while_they_repeat():
    scheduler, _ = create_scheduler(LARGE_BATCH)
    follow_up_token_counts = []
    for seed in range(10, 30):
        run_request(scheduler, make_token_ids(seed, 27), 1)
        follow_up_token_counts.append(run_request(scheduler, make_token_ids(seed, 27), 2))
    assert follow_up_token_counts == [27 + 40] + [40] * 19
    snapshots_before = count_snapshots(scheduler)
    for seed in range(30, 60):
        run_request(scheduler, make_token_ids(seed, 27), 1)
    assert count_snapshots(scheduler) <= snapshots_before + MAX_SHORT_PREFIX_CREDITS


def test_long_prefix_is_admitted_on_first_occurrence():
    scheduler, _ = create_scheduler(LARGE_BATCH)
    run_request(scheduler, make_token_ids(10, MIN_PREFIX_TOKENS), 1)
    assert run_request(scheduler, make_token_ids(10, MIN_PREFIX_TOKENS), 2) == 40
