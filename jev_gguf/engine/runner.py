"""The model runner protocol, and a wrapper that overlaps scheduling with the running batch."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, Protocol

from jev_gguf.engine.costs import CostModel
from jev_gguf.engine.prefixes.tree import Snapshot
from jev_gguf.engine.prompt import Chunk, PromptOutput


class SequencesLostError(Exception):
    """A batch ran out of device memory, and all sequences have been cleared."""


class Runner(Protocol):
    """Evaluates chunks and manages the sequences in the KV cache. Not thread-safe.

    `copy` forks a sequence within the KV cache, while `save` and `restore` transfer a snapshot to and from host memory.
    The destination sequence of `copy` or `restore` must be empty.
    """

    forward_passes: int
    graphs_reused: int

    def clear(self, sequence_id: int) -> None: ...
    def truncate(self, sequence_id: int, position: int) -> None: ...
    def copy(self, source_id: int, target_id: int) -> None: ...
    def save(self, sequence_id: int) -> Snapshot: ...
    def restore(self, sequence_id: int, snapshot: Snapshot) -> None: ...

    def run(self, chunks: Sequence[Chunk]) -> list[PromptOutput | None]:
        """Evaluate one batch. Return each chunk's output, or None unless `needs_output`. Raises SequencesLostError."""


class BatchResult(NamedTuple):
    outputs: list[PromptOutput | None]
    num_tokens: int
    seconds: float
    is_representative: bool = False  # exactly one forward pass and no continuations, so the cost model can use it
    graph_reused: bool = False  # llama.cpp reused the previous compute graph


class OverlappedRunner:
    """Runs a batch on a background thread, and defers sequence operations until the batch has finished.

    A thread is needed because llama_decode is asynchronous only if the entire graph is on one GPU. Timings of passes
    and snapshots are reported to `cost_model` on the caller's thread.
    """

    def __init__(self, runner: Runner, cost_model: CostModel) -> None:
        self._runner = runner
        self._cost_model = cost_model
        self._executor = ThreadPoolExecutor(1, "jev-batch")
        self._running: Future[BatchResult] | None = None
        self._deferred_operations: list[Callable[[], None]] = []
        self._result = BatchResult([], 0, 0.0)

    def close(self) -> None:
        self._executor.shutdown()

    def clear(self, sequence_id: int) -> None:
        self._run_or_defer(partial(self._runner.clear, sequence_id))

    def truncate(self, sequence_id: int, position: int) -> None:
        self._run_or_defer(partial(self._runner.truncate, sequence_id, position))

    def copy(self, source_id: int, target_id: int) -> None:
        self._run_or_defer(partial(self._runner.copy, source_id, target_id))

    def restore(self, sequence_id: int, snapshot: Snapshot) -> None:
        self._run_or_defer(partial(self._restore, sequence_id, snapshot))

    def save(self, sequence_id: int) -> Snapshot:
        self.finish()
        start_time = time.perf_counter()
        snapshot = self._runner.save(sequence_id)
        self._cost_model.record_snapshot_save(time.perf_counter() - start_time)
        return snapshot

    def start(self, chunks: Sequence[Chunk], *, in_background: bool) -> None:
        if in_background:
            self._running = self._executor.submit(self._run, chunks)
        else:
            self._record_result(self._run(chunks))

    def finish(self) -> BatchResult:
        """Wait for the last batch started, run the deferred operations unless it failed, and return its result."""
        running, deferred_operations = self._running, self._deferred_operations
        self._running, self._deferred_operations = None, []
        if running is not None:
            self._record_result(running.result())
        for operation in deferred_operations:
            operation()
        return self._result

    def _run(self, chunks: Sequence[Chunk]) -> BatchResult:
        passes_before, reused_before = self._runner.forward_passes, self._runner.graphs_reused
        start_time = time.perf_counter()
        outputs = self._runner.run(chunks)
        return BatchResult(
            outputs,
            num_tokens=sum(chunk.size for chunk in chunks),
            seconds=time.perf_counter() - start_time,
            # Every continuation token also goes through the LM head, so it costs more than an ordinary token.
            is_representative=self._runner.forward_passes == passes_before + 1 and chunks[0].continuations is None,
            graph_reused=self._runner.graphs_reused > reused_before,
        )

    def _record_result(self, result: BatchResult) -> None:
        self._result = result
        if result.is_representative:
            self._cost_model.record_pass(result.num_tokens, result.seconds, graph_reused=result.graph_reused)

    def _restore(self, sequence_id: int, snapshot: Snapshot) -> None:
        start_time = time.perf_counter()
        self._runner.restore(sequence_id, snapshot)
        self._cost_model.record_snapshot_restore(time.perf_counter() - start_time)

    def _run_or_defer(self, operation: Callable[[], None]) -> None:
        if self._running is None:
            operation()
        else:
            self._deferred_operations.append(operation)
