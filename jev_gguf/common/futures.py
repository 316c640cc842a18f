"""Helpers for futures that may be cancelled at any time, and an event loop for running coroutines from sync code."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from typing import Any

from jev_gguf.errors import UnavailableError


def resolve_future(future: Future[Any], result: object = None, *, error: BaseException | None = None) -> None:
    """Complete `future`, unless it was cancelled or completed first."""
    with suppress(InvalidStateError):
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)


def make_failed_future(error: BaseException) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


class CancellationToken:
    """A cancellation flag for work that is running on a thread. The work calls `raise_if_cancelled` between steps."""

    def __init__(self) -> None:
        self._cancelled = False

    def cancel(self) -> None:
        self._cancelled = True

    def raise_if_cancelled(self) -> None:
        if self._cancelled:
            raise CancelledError


class BackgroundLoop:
    """An event loop on a dedicated thread. Cancelling a future from `submit` cancels its coroutine."""

    def __init__(self, name: str, *, on_close: Callable[[], Coroutine[Any, Any, None]] | None = None) -> None:
        """`on_close` is awaited on the loop during shutdown."""
        self._on_close = on_close
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._lock = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._closed:
                coroutine.close()
                raise UnavailableError("the model has been closed")
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self) -> None:
        """Cancel the running tasks, and wait for them to finish."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._run_until_closed())

    async def _run_until_closed(self) -> None:
        await self._closing.wait()
        pending_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in pending_tasks:
            task.cancel()
        await asyncio.gather(*pending_tasks, return_exceptions=True)
        if self._on_close:
            await self._on_close()
