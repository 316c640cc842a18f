"""A memory budget shared by in-flight requests. Each request reserves bytes before it allocates them."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from jev_gguf.errors import OverloadedError


@dataclass(eq=False, slots=True)
class Reservation:
    """The bytes that one request has reserved."""

    size: int = 0


@dataclass(eq=False)
class _Waiter:
    reservation: Reservation
    size: int
    granted: asyncio.Future[None]
    overtaken_bytes: int = 0  # granted to later requests while this one waits


class MemoryBudget:
    """Grants `size` bytes only if `size` bytes remain free afterwards, so large requests cannot starve small ones.

    A size above `total / 2` is clamped to `total / 2`, and so is granted only if nothing else is reserved.
    Not thread-safe: use it from one event loop.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.used = 0
        self._waiters: list[_Waiter] = []

    def reserve(self, reservation: Reservation, size: int) -> None:
        """Resize `reservation` to `size` bytes, or raise OverloadedError."""
        if not self._try_grant(reservation, size):
            raise OverloadedError(f"waiting requests hold {self.used >> 20} MiB of memory; try again shortly")

    async def wait_and_reserve(self, reservation: Reservation, size: int) -> None:
        """Resize `reservation` to `size` bytes, waiting until enough are free."""
        waiter = _Waiter(reservation, size, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        self._grant_waiters()
        try:
            await waiter.granted
        finally:
            with suppress(ValueError):
                self._waiters.remove(waiter)

    def release(self, reservation: Reservation) -> None:
        self.used -= reservation.size
        reservation.size = 0
        if self._waiters:
            self._grant_waiters()

    def _try_grant(self, reservation: Reservation, size: int) -> bool:
        size, used_by_others = min(size, self.total // 2), self.used - reservation.size
        if size > reservation.size and used_by_others + 2 * size > self.total:
            return False
        self.used, reservation.size = used_by_others + size, size
        return True

    def _grant_waiters(self) -> None:
        """Grant waiters in FIFO order. Later ones may overtake a blocked one until its `overtaken_bytes > total`."""
        first_blocked_waiter = None
        pending_waiters = [waiter for waiter in self._waiters if not waiter.granted.done()]
        for waiter in pending_waiters:
            if first_blocked_waiter and first_blocked_waiter.overtaken_bytes > self.total:
                return
            if not self._try_grant(waiter.reservation, waiter.size):
                first_blocked_waiter = first_blocked_waiter or waiter
                continue
            waiter.granted.set_result(None)
            if first_blocked_waiter:
                first_blocked_waiter.overtaken_bytes += waiter.size
