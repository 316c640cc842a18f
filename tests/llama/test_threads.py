"""Thread count selection, with a simulated clock and simulated CPU usage by other processes."""

import math
import os
from types import SimpleNamespace

import pytest

from jev_gguf.llama import threads
from jev_gguf.llama.threads import CpuUsage, ThreadController, read_cpu_usage


class SimulatedMachine:
    def __init__(self, cpu_count, max_threads):
        self.current_time = self.other_processes_s = 0.0
        self.controller = ThreadController(
            max_threads, lambda: CpuUsage(cpu_count, self.other_processes_s), lambda: self.current_time
        )

    def advance_clock(self, seconds, occupied_cpus):
        self.current_time += seconds
        self.other_processes_s += seconds * occupied_cpus

    def run_pass(self, occupied_cpus, seconds=0.125):
        with self.controller.measure_pass() as num_threads:
            self.advance_clock(seconds, occupied_cpus)
        return num_threads


@pytest.mark.parametrize(
    ("cpu_count", "max_threads", "occupied_cpus", "expected"),
    [(2, 2, 0.2, 2), (2, 2, 0.5, 1), (2, 2, 2, 1), (8, 8, 1.1, 7), (8, 8, 3, 5), (16, 8, 4, 8), (8, 2, -1, 2)],
)
def test_thread_count_equals_free_cpus(cpu_count, max_threads, occupied_cpus, expected):
    machine = SimulatedMachine(cpu_count, max_threads)
    assert [machine.run_pass(occupied_cpus) for _ in range(3)] == [max_threads, expected, expected]


def test_thread_count_recovers_after_one_pass():
    machine = SimulatedMachine(2, 2)
    assert [machine.run_pass(occupied_cpus) for occupied_cpus in (1, 1, 0, 0)] == [2, 1, 1, 2]


@pytest.mark.parametrize(("occupied_cpus", "expected"), [(0, 2), (1, 1)])
def test_thread_count_recovers_immediately_after_idle_interval(occupied_cpus, expected):
    machine = SimulatedMachine(2, 2)
    machine.run_pass(1)
    machine.advance_clock(5, occupied_cpus)
    assert machine.run_pass(occupied_cpus) == expected


def test_thread_count_ignores_client_load_between_passes():
    machine = SimulatedMachine(2, 2)
    for _ in range(5):
        assert machine.run_pass(0) == 2
        machine.advance_clock(1, occupied_cpus=2)


@pytest.mark.parametrize("idle_s", [0, 1 / 16])
def test_thread_count_aggregates_short_passes(idle_s):
    machine, counts = SimulatedMachine(2, 2), []
    for occupied_cpus in [1] * 22 + [0] * 22:
        counts.append(machine.run_pass(occupied_cpus, seconds=1 / 32))
        machine.advance_clock(idle_s, occupied_cpus)
    assert counts == [2] * 11 + [1] * 22 + [2] * 11


def stub_cpu_counters(monkeypatch, cpu_times, affinity, process_s=0.0):
    """Stub the operating system's counters. `cpu_times` has each CPU's nonzero fields of psutil.cpu_times()."""
    zeros = dict.fromkeys(("user", "system", "nice", "idle"), 0.0)
    per_cpu_times = [SimpleNamespace(**zeros | times) for times in cpu_times]
    monkeypatch.setattr(threads, "psutil", SimpleNamespace(cpu_times=lambda percpu: per_cpu_times))
    monkeypatch.setattr(threads, "time", SimpleNamespace(process_time=lambda: process_s))
    affinity_api = {} if affinity is None else {"sched_getaffinity": lambda pid: affinity}
    monkeypatch.setattr(threads, "os", SimpleNamespace(**affinity_api))


def test_cpu_usage_counts_user_and_system_time_of_other_processes(monkeypatch):
    stub_cpu_counters(monkeypatch, [{"user": 1.0, "system": 2.0}, {"user": 4.0, "system": 8.0}], affinity={0, 1})
    assert read_cpu_usage() == CpuUsage(2, 15.0)


def test_cpu_usage_excludes_current_process(monkeypatch):
    stub_cpu_counters(monkeypatch, [{"user": 5.0}, {"user": 3.0}], affinity={0, 1}, process_s=6.0)
    assert read_cpu_usage() == CpuUsage(2, 2.0)


def test_cpu_usage_excludes_nice_and_idle_time(monkeypatch):
    stub_cpu_counters(monkeypatch, [{"user": 1.0, "nice": 2.0, "idle": 4.0}], affinity={0})
    assert read_cpu_usage() == CpuUsage(1, 1.0)


@pytest.mark.parametrize(("affinity", "expected"), [({0, 2}, CpuUsage(2, 5.0)), (None, CpuUsage(3, 7.0))])
def test_cpu_usage_counts_only_cpus_in_affinity_mask(monkeypatch, affinity, expected):
    stub_cpu_counters(monkeypatch, [{"user": 1.0}, {"user": 2.0}, {"user": 4.0}], affinity)
    assert read_cpu_usage() == expected


def test_cpu_usage_reads_real_counters():
    usage = read_cpu_usage()
    assert 1 <= usage.cpu_count <= os.cpu_count()
    assert math.isfinite(usage.other_processes_s)
