"""Processes the items of a stream concurrently, and yields the results in input order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait

from jev_gguf.common.futures import make_failed_future
from jev_gguf.errors import OverloadedError, RequestError


def iter_completed_in_order[T, R](
    items: Iterable[T], submit: Callable[[T], Future[R]], max_in_flight: int
) -> Generator[tuple[T, Future[R]]]:
    """Yield each item with its completed future, with at most `max_in_flight` pending. An early exit cancels the rest.

    A RequestError from `submit` is set on the item's future. An item that fails with OverloadedError is retried once.
    """
    pending: deque[tuple[T, Future[R]]] = deque()

    def submit_item(item: T) -> tuple[T, Future[R]]:
        try:
            return item, submit(item)
        except RequestError as error:
            return item, make_failed_future(error)

    def pop_oldest() -> tuple[T, Future[R]]:
        item, future = pending[0]
        if isinstance(future.exception(), OverloadedError):
            # The in-flight items together may have exceeded GPU memory, so let them finish and retry this one alone.
            wait([pending_future for _, pending_future in pending])
            pending[0] = submit_item(item)
            wait([pending[0][1]])
        return pending.popleft()

    try:
        for item in items:
            pending.append(submit_item(item))
            while pending and (len(pending) >= max_in_flight or pending[0][1].done()):
                yield pop_oldest()
        while pending:
            yield pop_oldest()
    finally:
        for _, future in pending:
            future.cancel()
