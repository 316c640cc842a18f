"""Cache-aware load balancing across servers, with failover.

Used by the worker pool and by `jev-gguf batch --url`. Decision requests are idempotent, so they can be retried.
"""

import asyncio
import hashlib
import itertools
import json
import logging
import re
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from cachetools import LRUCache

log = logging.getLogger(__name__)

_MAX_BACKOFF_S = 10.0
_PREFIX_CHARS = (65536, 16384, 4096, 1024, 256)
_ASSET_KEY = re.compile(rb"<(?:image|video):[0-9a-f]+>")  # excluded from hashes: the Jev SDK generates them randomly
_TEXT_FIELDS = ("state", "input", "messages", "instruction", "query")
_MEDIA_FIELDS = ("assets", "media", "images", "files", "videos")


@dataclass(eq=False)
class Upstream:
    """One server process. A restarted worker is a new upstream, because its prefix cache is empty."""

    url: str
    in_flight: int = 0
    last_selection: int = 0  # the router's selection counter when it last selected this upstream
    consecutive_failures: int = 0  # reset by a successful response
    retry_at: float = 0.0

    def __str__(self) -> str:
        return re.sub("//[^/]*@", "//", self.url)  # strip credentials


class RetryError(Exception):
    """A retryable upstream failure. `busy` means that the server is healthy but at capacity."""

    def __init__(self, message: str, *, busy: bool = False, retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.busy = busy
        self.retry_after_s = retry_after_s


def compute_routing_keys(body: object, uploads: Mapping[str, bytes]) -> list[bytes]:
    """Hash the request's full text, then shorter prefixes, so a text that grows is routed to the same upstream."""
    if not isinstance(body, dict):
        return []
    # Media precedes the text in a prompt, so requests share a prefix only if their media is identical.
    text, media_fields = (
        _ASSET_KEY.sub(b"", json.dumps([body.get(name) for name in names]).encode())
        for names in (_TEXT_FIELDS, _MEDIA_FIELDS)
    )
    media_digest = hashlib.sha256(b"".join(uploads.values()) or media_fields).digest()
    prefix_lengths = [len(text), *(length for length in _PREFIX_CHARS if length < len(text))]
    return [hashlib.sha256(media_digest + text[:length]).digest()[:16] for length in prefix_lengths]


class Router:
    """Routes each request to the best upstream and fails over to the others. Use it from a single event loop.

    If `retry_timeout_s` is None, each upstream is tried at most once per request. Otherwise a failed upstream is
    retried with exponential backoff, until no upstream has responded for `retry_timeout_s` seconds.
    """

    def __init__(self, retry_timeout_s: float | None = None) -> None:
        self._retry_timeout_s = retry_timeout_s
        self._last_success_time = 0.0
        self._upstreams_by_key: LRUCache[bytes, set[Upstream]] = LRUCache(16384)
        self._selection_counter = itertools.count(1)

    async def send[T](
        self,
        upstreams: Callable[[], Collection[Upstream]],
        attempt: Callable[[Upstream], Awaitable[T]],
        keys: Sequence[bytes] = (),
    ) -> T:
        """Return the result of the first `attempt` that raises no RetryError. `upstreams` returns the live servers."""
        failed_upstreams: set[Upstream] = set()
        last_error, failing_since = RetryError("no server is ready"), None
        while True:
            now = time.monotonic()
            ready_upstreams = [
                candidate
                for candidate in upstreams()
                if candidate not in failed_upstreams and candidate.retry_at <= now
            ]
            if ready_upstreams:
                upstream = self.select_upstream(ready_upstreams, keys)
                upstream.in_flight += 1
                try:
                    result = await attempt(upstream)
                except RetryError as error:
                    last_error = RetryError(f"{upstream}: {error}")
                    failing_since = failing_since or time.monotonic()
                    failed_upstreams.add(upstream)
                    self._schedule_retry(upstream, error)
                else:
                    upstream.consecutive_failures, self._last_success_time = 0, time.monotonic()
                    return result
                finally:
                    upstream.in_flight -= 1
            elif self._has_timed_out(failing_since):
                raise last_error
            else:
                failed_upstreams.clear()
                await asyncio.sleep(min(candidate.retry_at for candidate in upstreams()) - now)

    def select_upstream(self, upstreams: Collection[Upstream], keys: Sequence[bytes]) -> Upstream:
        """Return the least loaded upstream, preferring those that have served one of `keys` and are not overloaded.

        A faster GPU has fewer requests in flight, so it receives more.
        """
        min_in_flight = min(upstream.in_flight for upstream in upstreams)
        # Exclude an upstream that has requests while another is idle, or whose queue is over twice the shortest.
        candidates = [upstream for upstream in upstreams if upstream.in_flight <= 2 * min_in_flight]
        for key in keys:
            if cached := [upstream for upstream in candidates if upstream in self._upstreams_by_key.get(key, ())]:
                candidates = cached
                break
        selected = min(candidates, key=lambda upstream: (upstream.in_flight, upstream.last_selection))
        if keys:
            selected.last_selection = next(self._selection_counter)
        for key in keys:
            self._upstreams_by_key[key] = self._upstreams_by_key.pop(key, set()).intersection(upstreams) | {selected}
        return selected

    def _has_timed_out(self, failing_since: float | None) -> bool:
        if self._retry_timeout_s is None:
            return True
        if failing_since is None:
            return False
        return time.monotonic() - max(failing_since, self._last_success_time) >= self._retry_timeout_s

    def _schedule_retry(self, upstream: Upstream, error: RetryError) -> None:
        now = time.monotonic()
        # Concurrent requests fail together; count them as one failure.
        if self._retry_timeout_s is not None and now >= upstream.retry_at:
            if not upstream.consecutive_failures and not error.busy:
                log.warning("%s is not responding (%s); retrying", upstream, error)
            upstream.consecutive_failures += 1
            backoff_s = 0.1 * 2 ** min(upstream.consecutive_failures, 10)
            upstream.retry_at = now + min(max(backoff_s, error.retry_after_s), _MAX_BACKOFF_S)
