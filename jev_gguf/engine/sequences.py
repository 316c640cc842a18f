"""The pool of llama.cpp sequences: each sequence's node in the prefix tree, and the KV cells in use.

A sequence is free, running in the current batch, or idle and attached to a node that prompts can resume from. Under the
batched policy it can stay attached with no prompt waiting, and a snapshot is saved only when a batch evicts it. The
pool owns the sequences and performs all of the runner's sequence operations. retention.py decides which to retain.
"""

import itertools
from contextlib import suppress
from dataclasses import dataclass, field

from jev_gguf.engine.limits import EngineLimits
from jev_gguf.engine.prefixes import tree
from jev_gguf.engine.prefixes.cache import PrefixCache
from jev_gguf.engine.prefixes.retention import RetentionPolicy, is_pinned
from jev_gguf.engine.prefixes.tree import Node
from jev_gguf.engine.runner import OverlappedRunner


@dataclass(eq=False)
class _CellSpan:
    """KV cells written by one chunk or restore. Forked sequences share a span; a restore allocates a new one."""

    size: int
    ref_count: int = 1


@dataclass(eq=False)
class KvSequence:
    id: int
    node: Node | None = None  # the node that it is attached to; None while it is free or running
    spans: list[_CellSpan] = field(default_factory=list)
    reserved_cells: int = 0  # KV cells that the rest of its prompt will need
    last_used: int = 0


class SequencePool:
    def __init__(
        self, runner: OverlappedRunner, cache: PrefixCache, retention: RetentionPolicy, limits: EngineLimits
    ) -> None:
        self._runner = runner
        self._cache = cache
        self._retention = retention
        self._limits = limits
        self._sequences = [KvSequence(id) for id in range(limits.max_sequences)]
        self._free = self._sequences[::-1]
        self._clock = itertools.count()
        self.used_cells = 0
        self.save_count = self.restore_count = 0  # of snapshots

    def get_idle_sequences(self) -> list[tuple[KvSequence, Node]]:
        return [(sequence, sequence.node) for sequence in self._sequences if sequence.node is not None]

    def count_busy_sequences(self) -> int:
        """Count the sequences that are neither free nor `resident` (retained for later requests)."""
        return len(self._sequences) - len(self._free) - sum(node.resident for _, node in self.get_idle_sequences())

    def count_free_cells(self) -> int:
        return self._limits.kv_capacity - self.used_cells

    def should_fork(self, node: Node) -> bool:
        """Return whether to fork the sequence at `node` instead of taking it, to retain it for later requests."""
        if node.hot:
            return self._limits.batched
        return node.resident and (
            bool(self._free) or any(not idle_node.num_waiting for _, idle_node in self.get_idle_sequences())
        )

    def acquire(self, start_node: Node, remaining_tokens: int, *, exclusive: bool) -> KvSequence:
        """Acquire a sequence that contains the prefix `start_node`, with free KV cells for `remaining_tokens`.

        Used for a batch's first row, so it always succeeds: any idle sequence may be evicted. If `exclusive`, no other
        prompt needs `start_node`, so a sequence attached there is reused instead of forked.
        """
        self._evict_until_fits(start_node, self.get_idle_sequences(), remaining_tokens, exclusive)
        return self._acquire_at_node(start_node, remaining_tokens, exclusive)

    def try_acquire(self, start_node: Node, remaining_tokens: int, *, exclusive: bool) -> KvSequence | None:
        """Like `acquire`, but never preempts a waiting prompt. Return None if no sequence or too few cells are free."""
        evictable = [(sequence, node) for sequence, node in self.get_idle_sequences() if not node.num_waiting]
        reserved_cells = sum(
            sequence.reserved_cells for sequence in self._sequences if sequence.id != start_node.sequence_id
        )
        if not self._evict_until_fits(start_node, evictable, remaining_tokens + reserved_cells, exclusive):
            return None
        return self._acquire_at_node(start_node, remaining_tokens, exclusive)

    def acquire_padding_sequences(self, count: int, num_cells: int) -> list[KvSequence] | None:
        """Acquire `count` empty sequences for padding rows. Return None if they or `num_cells` would need eviction."""
        if count > len(self._free) or num_cells > self.count_free_cells():
            return None
        return [self._free.pop() for _ in range(count)]

    def allocate_cells(self, sequence: KvSequence, num_cells: int) -> None:
        sequence.spans.append(_CellSpan(num_cells))
        sequence.reserved_cells = max(0, sequence.reserved_cells - num_cells)
        self.used_cells += num_cells

    def attach_to_node(self, sequence: KvSequence, node: Node) -> None:
        """Leave `sequence` idle at `node`, or release it if `node` already has one."""
        if node.sequence_id is None:
            sequence.node, node.sequence_id = node, sequence.id
            sequence.last_used = next(self._clock)
        else:
            self.release(sequence)
        if node.hot:
            self._retention.make_resident(node)

    def truncate_and_attach(self, sequence: KvSequence, node: Node, position: int) -> None:
        """Truncate `sequence` to `node`, which must be within its last chunk, and attach it there as resident."""
        self._runner.truncate(sequence.id, position)
        removed_cells = sum(span.size for span in sequence.spans) - node.end
        sequence.spans[-1].size -= removed_cells
        sequence.reserved_cells = 0
        self.used_cells -= removed_cells
        self.attach_to_node(sequence, node)
        self._retention.make_resident(node)

    def save(self, sequence: KvSequence, node: Node) -> None:
        """Cache a snapshot of `sequence` at `node`, unless it already has one."""
        if node.snapshot is None:
            with suppress(MemoryError):  # out of host memory; prompts then resume from an earlier node
                self._cache.set_snapshot(node, self._runner.save(sequence.id))
                self.save_count += 1

    def release(self, sequence: KvSequence) -> None:
        """Free `sequence`, first saving a snapshot if a waiting prompt needs it or a later request is likely to."""
        node = sequence.node
        if node is not None and (self._retention.should_snapshot_on_eviction(node) or is_pinned(node)):
            self.save(sequence, node)
        self._runner.clear(sequence.id)
        self._reset_sequence(sequence)

    def reset_all(self) -> None:
        """Mark all sequences as free after the runner has raised SequencesLostError."""
        for sequence in self._sequences:
            if sequence not in self._free:
                self._reset_sequence(sequence)

    def _detach_from_node(self, sequence: KvSequence, node: Node) -> None:
        self._retention.on_sequence_detached(node)
        node.sequence_id = sequence.node = None

    def _reset_sequence(self, sequence: KvSequence) -> None:
        if (node := sequence.node) is not None:
            self._detach_from_node(sequence, node)
            tree.prune_branch(node)
        for span in sequence.spans:
            span.ref_count -= 1
            if not span.ref_count:
                self.used_cells -= span.size
        sequence.spans, sequence.reserved_cells = [], 0
        self._free.append(sequence)

    def _evict_until_fits(
        self, start_node: Node, candidates: list[tuple[KvSequence, Node]], num_cells: int, exclusive: bool
    ) -> bool:
        """Evict the cheapest `candidates` until a sequence and `num_cells` are available. Return whether they are."""
        reuses_sequence = exclusive and start_node.sequence_id is not None
        if start_node.sequence_id is None:
            num_cells += start_node.end  # a restored prefix does not share KV cells

        def has_capacity() -> bool:
            return bool(reuses_sequence or self._free) and num_cells <= self.count_free_cells()

        if has_capacity():
            return True
        for sequence, node in sorted(candidates, key=_get_eviction_key):
            if node is not start_node and not has_capacity():
                self.release(sequence)
        return has_capacity()

    def _acquire_at_node(self, node: Node, remaining_tokens: int, exclusive: bool) -> KvSequence:
        if node.sequence_id is not None and (exclusive or not self._free):
            sequence = self._sequences[node.sequence_id]
            if self._retention.should_snapshot_on_eviction(node) or (not exclusive and node.num_waiting > 1):
                self.save(sequence, node)  # no sequence is free for a fork, and other prompts need this prefix
            self._detach_from_node(sequence, node)
        else:
            if node.sequence_id is None and node.resumable and not exclusive and len(self._free) > 1:
                # Restore the snapshot into an idle sequence, so that the next prompt can fork it.
                self.attach_to_node(self._load_prefix(self._free.pop(), node), node)
            sequence = self._load_prefix(self._free.pop(), node)
        sequence.reserved_cells = remaining_tokens
        return sequence

    def _load_prefix(self, sequence: KvSequence, node: Node) -> KvSequence:
        """Fork the sequence attached to `node`, or restore its snapshot, into `sequence`. A no-op for the root."""
        assert node.resumable or not node.end
        if node.sequence_id is not None:
            source = self._sequences[node.sequence_id]
            self._runner.copy(source.id, sequence.id)
            sequence.spans = list(source.spans)
            source.reserved_cells, source.last_used = 0, next(self._clock)
            for span in sequence.spans:
                span.ref_count += 1
        elif node.snapshot is not None:
            self._runner.restore(sequence.id, node.snapshot)
            self.restore_count += 1
            self.allocate_cells(sequence, node.end)
        self._cache.touch(node)
        return sequence


def _get_eviction_key(candidate: tuple[KvSequence, Node]) -> tuple[bool, bool, int]:
    """Order by eviction cost: nodes with no waiting prompt, then those with a snapshot, then the rest; each by LRU."""
    sequence, node = candidate
    has_waiters = node.num_waiting > 0
    return has_waiters, has_waiters and node.snapshot is None, sequence.last_used
