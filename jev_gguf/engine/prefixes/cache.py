"""Host-memory LRU cache of sequence snapshots and prompt outputs, with one shared byte budget.

A snapshot that a waiting prompt would resume from is pinned, even if that exceeds the budget. Lookups compare every
token of a prefix, so there are no hash collisions.

With capacity for two snapshots, storing A, B and C evicts A, or B if a waiting prompt pins A. The data is stored on the
prefix tree's nodes. The cache tracks their LRU order and sizes, and alone writes `Node.snapshot` and `Node.output`.
"""

from collections import OrderedDict

from jev_gguf.engine.prefixes import tree
from jev_gguf.engine.prefixes.retention import is_pinned
from jev_gguf.engine.prefixes.tree import Node, Snapshot
from jev_gguf.engine.prompt import PromptOutput

# Bytes counted per cached output. It far exceeds the real size, to bound the number of outputs and so the tree's size.
OUTPUT_ENTRY_BYTES = 64 * 2**10


class PrefixCache:
    """Not thread-safe; used only by the engine thread."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.used_bytes = 0
        self._sizes: OrderedDict[Node, int] = OrderedDict()

    def set_snapshot(self, node: Node, snapshot: Snapshot | None) -> None:
        node.snapshot = snapshot
        self._update_size(node)

    def set_output(self, node: Node, output: PromptOutput) -> None:
        node.output = output
        self._update_size(node)

    def touch(self, node: Node) -> None:
        if node in self._sizes:
            self._sizes.move_to_end(node)

    def evict(self) -> None:
        """Evict entries in LRU order until `used_bytes` <= `max_bytes`, skipping pinned snapshots."""
        excess_bytes = self.used_bytes - self.max_bytes
        evicted = []
        for node, size in self._sizes.items():
            if excess_bytes <= 0:
                break
            if node.snapshot is None or not is_pinned(node):
                evicted.append(node)
                excess_bytes -= size
                node.snapshot = None  # cleared immediately, because is_pinned() of its ancestors depends on it
        for node in evicted:
            node.output = None
            self._update_size(node)
            tree.prune_branch(node)

    def _update_size(self, node: Node) -> None:
        self.used_bytes -= self._sizes.pop(node, 0)
        size = 0 if node.snapshot is None else node.snapshot.nbytes
        if node.output is not None:
            size += OUTPUT_ENTRY_BYTES + node.end * node.token_ids.itemsize
        if size:
            self._sizes[node] = size
            self.used_bytes += size
            if size > self.max_bytes:  # it can never fit, so evict it first rather than flush the other entries
                self._sizes.move_to_end(node, last=False)
