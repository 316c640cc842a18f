"""Host buffers for sequence snapshots. They are reused or prefaulted, as a page fault costs more than the copy."""

import math
import mmap
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jev_gguf.engine.prefixes.tree import Snapshot

_HEADROOM_FACTOR = 1.0625  # so that the buffer can be reused for a slightly longer sequence
_MAX_REUSED_BUFFER_BYTES = 256 * 2**20
_MIN_PREFAULT_BYTES = 4 * 2**20


class SnapshotAllocator:
    """Reuses the most recently freed buffer, since a full prefix cache frees one snapshot for each that it stores."""

    def __init__(self, num_threads: int) -> None:
        self._free_buffers: deque[Snapshot] = deque(maxlen=1)
        self._num_threads = num_threads
        self._pool = ThreadPoolExecutor(num_threads, "jev-pages")

    def close(self) -> None:
        self._pool.shutdown()

    def allocate(self, size: int) -> Snapshot:
        buffer = self._free_buffers.pop() if self._free_buffers else None
        if buffer is None or not size <= len(buffer) <= size * _HEADROOM_FACTOR**2:
            buffer = np.empty(math.ceil(size * _HEADROOM_FACTOR), dtype=np.uint8)
            if size >= _MIN_PREFAULT_BYTES:  # prefault in parallel; llama.cpp would fault the pages in on one core
                parts = np.array_split(buffer[: size : mmap.PAGESIZE], self._num_threads)
                list(self._pool.map(lambda part: part.fill(0), parts))
        snapshot = buffer[:size]
        if size <= _MAX_REUSED_BUFFER_BYTES:
            weakref.finalize(snapshot, self._free_buffers.append, buffer).atexit = False
        return snapshot
