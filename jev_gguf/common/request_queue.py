"""The limit on in-flight requests, used by `Decider`, the server, the worker pool's parent and the cluster gateway."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from jev_gguf.errors import OverloadedError


class RequestQueue:
    """A semaphore of `limit` request slots. Not thread-safe: use it from one event loop.

    `setting_name` names the source of `limit` in error messages.
    """

    def __init__(self, limit: int, setting_name: str = "max_queue") -> None:
        self.in_flight_count = 0
        self._slots = asyncio.Semaphore(limit)
        self._full_message = f"{limit} requests are waiting, the maximum that {setting_name} allows; try again shortly"

    @asynccontextmanager
    async def acquire_slot(self, *, wait: bool = False) -> AsyncIterator[None]:
        """Hold a slot until the block exits. If the queue is full, wait if `wait`, or else raise OverloadedError."""
        if self._slots.locked() and not wait:
            raise OverloadedError(self._full_message)
        async with self._slots:
            self.in_flight_count += 1
            try:
                yield
            finally:
                self.in_flight_count -= 1
