"""Adaptive thread count for forward passes on the CPU.

ggml's threads spin at a barrier after every op. A thread that shares its core with another process therefore stalls all
the others, and the pass is faster without it. Shorter spinning would also work, but is 10% slower on an idle machine.
"""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil
from llama_cpp.llama_cpp import _lib as libllama

SAMPLING_WINDOW_S = 0.1  # ten ticks of the operating system's CPU time accounting
# A core is occupied if other processes use more than this fraction. A busy process that shares it with ggml gets 0.5.
OCCUPIED_CORE_THRESHOLD = 0.4

_SOFT_PAUSE = 1  # omp_pause_resource_t


def release_openmp_threads() -> None:
    """Terminate the calling thread's OpenMP worker threads. Its next graph evaluation starts new ones.

    GCC's OpenMP stops spinning while a process has more worker threads than CPUs, even if some are sleeping.
    """
    if hasattr(libllama, "omp_pause_resource_all"):  # if it was built with OpenMP 5
        libllama.omp_pause_resource_all(_SOFT_PAUSE)


class CpuUsage(NamedTuple):
    cpu_count: int  # CPUs in this process's affinity mask
    other_processes_s: float  # cumulative time that other processes have used on those CPUs


def read_cpu_usage() -> CpuUsage:
    per_cpu_times = psutil.cpu_times(percpu=True)
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(per_cpu_times))
    # `nice` time is excluded, because low-priority processes yield to this one.
    busy_s = sum(
        cpu_times.user + cpu_times.system for index, cpu_times in enumerate(per_cpu_times) if index in affinity
    )
    return CpuUsage(len(affinity), busy_s - time.process_time())


class ThreadController:
    """Selects a thread count: at most `max_threads`, and at most the CPUs that other processes left free recently.

    CPU usage between passes can only raise the count, because a client that runs only between its requests does not
    compete with a pass.
    """

    def __init__(
        self,
        max_threads: int,
        read_usage: Callable[[], CpuUsage] = read_cpu_usage,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._max_threads = self._num_threads = max_threads
        self._read_usage = read_usage
        self._clock = clock
        self._pass_count, self._window_s, self._other_processes_s = 0, 0.0, 0.0  # since the count was last updated
        self._last_pass_end_time, self._usage_after_last_pass = clock(), read_usage()

    @contextmanager
    def measure_pass(self) -> Iterator[int]:
        """Yield the thread count for one forward pass, and measure other processes' CPU usage during it."""
        usage_before, start_time = self._read_usage(), self._clock()
        if (idle_s := start_time - self._last_pass_end_time) >= SAMPLING_WINDOW_S:
            occupied_cpus = (usage_before.other_processes_s - self._usage_after_last_pass.other_processes_s) / idle_s
            free_cpus = usage_before.cpu_count - occupied_cpus
            self._num_threads = max(self._num_threads, self._compute_thread_count(free_cpus))
        yield self._num_threads
        usage_after, end_time = self._read_usage(), self._clock()
        self._last_pass_end_time, self._usage_after_last_pass = end_time, usage_after
        self._pass_count += 1
        self._window_s += end_time - start_time
        self._other_processes_s += usage_after.other_processes_s - usage_before.other_processes_s
        # Each pass is measured to within one tick, and the total error grows as the square root of the pass count.
        if self._window_s >= SAMPLING_WINDOW_S * math.sqrt(self._pass_count):
            occupied_cpus = self._other_processes_s / self._window_s
            self._num_threads = self._compute_thread_count(usage_after.cpu_count - occupied_cpus)
            self._pass_count, self._window_s, self._other_processes_s = 0, 0.0, 0.0

    def _compute_thread_count(self, free_cpus: float) -> int:
        return max(1, min(self._max_threads, math.floor(free_cpus + OCCUPIED_CORE_THRESHOLD)))
