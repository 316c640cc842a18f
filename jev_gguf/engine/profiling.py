"""Load-time profiling: a few short forward passes and snapshots that initialize the cost model for this device."""

import time

import numpy as np

from jev_gguf.engine.limits import EngineLimits
from jev_gguf.engine.prompt import Chunk
from jev_gguf.engine.runner import OverlappedRunner

PROFILING_BUDGET_S = 0.3  # profiling delays every model load; costs that it does not measure are fitted from requests
SMALL_BATCH_TOKENS = 16  # with fewer tokens, a GPU uses its token generation kernels
GROWTH_FACTOR = 4  # ratio of consecutive batch sizes
# CUDA captures a graph on the second consecutive pass of the same shape, and replays it from the third.
GRAPH_REPLAY_PASSES = 3


def profile_run(runner: OverlappedRunner, limits: EngineLimits) -> None:
    """Record initial timings in the runner's cost model. All sequences must be empty, and are left empty."""
    deadline = time.perf_counter() + PROFILING_BUDGET_S

    def has_time_for(expected_s: float) -> bool:
        return time.perf_counter() + expected_s < deadline

    def measure_pass(num_tokens: int) -> float:
        start_time = time.perf_counter()
        runner.clear(0)
        runner.start([Chunk(0, np.zeros(num_tokens, dtype=np.int64), 0, needs_output=True)], in_background=False)
        return time.perf_counter() - start_time

    def measure_fastest_pass(num_tokens: int, count: int) -> float:
        """Return the fastest time of up to `count` passes. Each has a different size, to force a graph rebuild."""
        fastest_s = measure_pass(num_tokens)
        for extra_tokens in range(1, count):
            if has_time_for(fastest_s):
                fastest_s = min(fastest_s, measure_pass(num_tokens + extra_tokens))
        return fastest_s

    if limits.max_batch_tokens < 2 * SMALL_BATCH_TOKENS:
        return
    small_s = last_s = measure_fastest_pass(SMALL_BATCH_TOKENS, 3)  # the first pass also warms up the device
    for _ in range(GRAPH_REPLAY_PASSES):
        if has_time_for(small_s):
            measure_pass(SMALL_BATCH_TOKENS + 2)  # the size of the previous pass, so that its graph is reused

    snapshot_round_trip_s = 0.0
    for _ in range(2):
        if has_time_for(snapshot_round_trip_s):
            start_time = time.perf_counter()
            snapshot = runner.save(0)
            runner.clear(0)
            runner.restore(0, snapshot)
            del snapshot  # so that the next snapshot reuses the buffer, as it would with a full prefix cache
            snapshot_round_trip_s = time.perf_counter() - start_time

    # Increase the batch size until the per-token cost dominates.
    num_tokens = SMALL_BATCH_TOKENS * GROWTH_FACTOR
    while (
        num_tokens < limits.max_batch_tokens
        and last_s < GROWTH_FACTOR * small_s
        and has_time_for(GROWTH_FACTOR * last_s)
    ):
        last_s = measure_fastest_pass(num_tokens, 2)
        num_tokens *= GROWTH_FACTOR
    runner.clear(0)
