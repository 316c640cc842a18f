"""The vision encoder's work queue. Image encoding cannot be chunked, so it runs on dedicated threads."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from cachetools import LRUCache

from jev_gguf.common.futures import resolve_future
from jev_gguf.engine.fairness import Priority, record_served_tokens
from jev_gguf.engine.prompt import Embeddings


@dataclass(eq=False)
class _EncodeTask:
    encode: Callable[[], Embeddings]
    num_tokens: int
    started: bool = False
    waiters: dict[Future[Embeddings], Priority] = field(default_factory=dict)


class EncoderQueue:
    """Deduplicates images across requests, and encodes them in the same priority order that the scheduler uses."""

    def __init__(self, cache_bytes: int, num_threads: int = 1) -> None:
        self.cache: LRUCache[bytes, Embeddings] = LRUCache(cache_bytes, lambda embeddings: embeddings.nbytes)
        self._tasks: dict[bytes, _EncodeTask] = {}
        self._lock = threading.Lock()  # guards `cache`, `_tasks` and the priorities
        self._executor = ThreadPoolExecutor(num_threads, "jev-vision")

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def submit(
        self, digest: bytes, encode: Callable[[], Embeddings], num_tokens: int, priority: Priority
    ) -> Future[Embeddings]:
        future: Future[Embeddings] = Future()
        with self._lock:
            if (cached := self.cache.get(digest)) is not None:
                future.set_result(cached)
                return future
            if digest not in self._tasks:
                self._tasks[digest] = _EncodeTask(encode, num_tokens)
                self._executor.submit(self._encode_next)
            self._tasks[digest].waiters[future] = priority
            priority.total_tokens += num_tokens
        return future

    def _encode_next(self) -> None:
        with self._lock:
            if (digest := self._select_next_digest()) is None:
                return
            task = self._tasks[digest]
            task.started = True
        embeddings = encode_error = None
        try:
            embeddings = task.encode()
        except Exception as error:
            encode_error = error
        with self._lock:
            del self._tasks[digest]
            if embeddings is not None and embeddings.nbytes <= self.cache.maxsize:
                self.cache[digest] = embeddings
        for waiter in task.waiters:
            resolve_future(waiter, embeddings, error=encode_error)

    def _select_next_digest(self) -> bytes | None:
        """Return the next image digest of the highest-priority request. Drop tasks whose waiters are all canceled."""
        next_digest_by_priority: dict[Priority, bytes] = {}
        for digest, task in list(self._tasks.items()):
            if task.started:
                continue
            active_priorities = [priority for waiter, priority in task.waiters.items() if not waiter.cancelled()]
            if not active_priorities:
                del self._tasks[digest]
            for priority in active_priorities:
                next_digest_by_priority.setdefault(priority, digest)
        if not next_digest_by_priority:
            return None
        digest = next_digest_by_priority[min(next_digest_by_priority, key=Priority.get_sort_key)]
        served = set(self._tasks[digest].waiters.values())
        for priority in served:
            record_served_tokens(priority, self._tasks[digest].num_tokens, next_digest_by_priority.keys() - served)
        return digest
