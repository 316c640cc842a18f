"""Fitting the cost model, with a runner whose simulated clock follows known costs."""

import dataclasses
import logging
import time

import pytest

from bench.speed.forward_passes import FAST_GPU_COSTS, SLOW_GPU_COSTS
from jev_gguf.engine.costs import CostModel
from jev_gguf.engine.limits import EngineLimits
from jev_gguf.engine.profiling import PROFILING_BUDGET_S, profile_run
from jev_gguf.engine.runner import OverlappedRunner
from jev_gguf.engine.scheduler import Scheduler
from tests.engine.fake import COSTS, FakeRunner, make_token_ids, run_until_idle, submit_request

LIMITS = EngineLimits(
    policy="batched",
    max_sequences=4,
    kv_capacity=8192,
    max_batch_tokens=2048,
    min_batch_tokens=2048,
    needs_equal_lengths=True,
)


class SimulatedClockRunner(FakeRunner):
    """Calls whose indices are in `stalled_calls` take 50 ms longer."""

    def __init__(self, costs, stalled_calls=()):
        super().__init__(LIMITS)
        self.costs, self.stalled_calls, self.call_count, self.current_time = costs, stalled_calls, 0, 0.0

    def advance_clock(self, seconds):
        self.current_time += seconds + 0.05 * (self.call_count in self.stalled_calls)
        self.call_count += 1

    def run(self, chunks):
        reused_before, costs = self.graphs_reused, self.costs
        outputs = super().run(chunks)
        saved_s = costs.graph_build_s * (self.graphs_reused - reused_before)
        self.advance_clock(costs.forward_overhead_s - saved_s + costs.per_token_s * sum(chunk.size for chunk in chunks))
        return outputs

    def save(self, sequence_id):
        self.advance_clock(self.costs.snapshot_save_s)
        return super().save(sequence_id)

    def restore(self, sequence_id, snapshot):
        self.advance_clock(self.costs.snapshot_restore_s)
        super().restore(sequence_id, snapshot)


def profile_cost_model(monkeypatch, runner):
    monkeypatch.setattr(time, "perf_counter", lambda: runner.current_time)
    cost_model = CostModel(COSTS, adaptive=True)
    profile_run(OverlappedRunner(runner, cost_model), LIMITS)
    assert not any(runner.sequences)
    return cost_model


def run_requests(runner, cost_model, lengths):
    scheduler = Scheduler(runner, LIMITS, cost_model, 0, wake=lambda: None)
    for seed, length in enumerate(lengths):
        submit_request(scheduler, make_token_ids(seed, length - 10), make_token_ids(1, 10))
        run_until_idle(scheduler)


def to_approx_tuple(costs):
    return pytest.approx(dataclasses.astuple(costs), rel=0.02)


@pytest.mark.parametrize("stalled_call", [None, *range(16)])
def test_profile_run_measures_fast_gpu_costs_despite_one_stall(monkeypatch, stalled_call):
    runner = SimulatedClockRunner(FAST_GPU_COSTS, stalled_calls=[stalled_call])
    assert dataclasses.astuple(profile_cost_model(monkeypatch, runner).costs) == to_approx_tuple(FAST_GPU_COSTS)
    assert runner.current_time <= PROFILING_BUDGET_S


def test_profile_run_respects_budget_on_slow_gpu_and_requests_complete_the_fit(monkeypatch, caplog):
    runner = SimulatedClockRunner(SLOW_GPU_COSTS)
    cost_model = profile_cost_model(monkeypatch, runner)
    assert (
        runner.current_time <= PROFILING_BUDGET_S + SLOW_GPU_COSTS.snapshot_save_s + SLOW_GPU_COSTS.snapshot_restore_s
    )
    assert cost_model.costs == COSTS
    with caplog.at_level(logging.INFO):
        run_requests(runner, cost_model, [90, 110, 100])
    assert dataclasses.astuple(cost_model.costs)[:3] == pytest.approx(dataclasses.astuple(SLOW_GPU_COSTS)[:3], rel=0.02)
    assert caplog.text.count("Measured costs: per token 1 ms; forward overhead 40.0 ms (40 tokens)") == 1


def test_cost_model_ignores_one_stall_but_tracks_persistent_slowdown(monkeypatch):
    runner = SimulatedClockRunner(FAST_GPU_COSTS)
    cost_model = profile_cost_model(monkeypatch, runner)
    runner.stalled_calls = [runner.call_count]
    run_requests(runner, cost_model, [2000])
    assert dataclasses.astuple(cost_model.costs) == to_approx_tuple(FAST_GPU_COSTS)
    runner.costs = dataclasses.replace(FAST_GPU_COSTS, per_token_s=3 * FAST_GPU_COSTS.per_token_s)
    run_requests(runner, cost_model, [1200, 2000] * 10)
    assert cost_model.costs.per_token_s == pytest.approx(runner.costs.per_token_s, rel=0.02)
