"""Admission control. Each request body reserves its memory first, and large bodies are parsed one at a time."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import Request

from jev_gguf.api.http import bodies
from jev_gguf.common.memory_budget import MemoryBudget, Reservation
from jev_gguf.common.request_queue import RequestQueue
from jev_gguf.schema import limits

LARGE_BODY_BYTES = 2**20
BYTES_PER_JSON_VALUE = 100  # estimated memory for one parsed JSON value and its counterpart in the validated request


class AdmissionController:
    def __init__(self) -> None:
        self.budget = MemoryBudget(limits.MAX_WAITING_BODY_BYTES)
        # Parsing holds the GIL and several copies of the body, so more threads would only use more memory.
        self._default_executor = ThreadPoolExecutor(2, "jev-body")
        self._large_body_executor = ThreadPoolExecutor(1, "jev-large-body")

    @asynccontextmanager
    async def admit(self, request: Request, queue: RequestQueue) -> AsyncIterator[tuple[bytes, Reservation]]:
        """Hold a `queue` slot, and yield the body and its memory reservation. If `queue` is full, raise first."""
        async with queue.acquire_slot():
            reservation = Reservation()
            try:
                yield await bodies.read_body(request, lambda size: self.budget.reserve(reservation, size)), reservation
            finally:
                self.budget.release(reservation)

    async def parse[T](
        self, data: bytes, headers: Headers, reservation: Reservation, parse_body: Callable[[Any, dict[str, bytes]], T]
    ) -> T:
        """Decode `data`, return `parse_body(json_value, uploads)`, and resize `reservation` to the parsed size."""

        def decode_and_parse() -> tuple[T, int]:
            text, uploads = bodies.decode_body(data, headers)
            size = len(text) + sum(map(len, uploads.values())) + BYTES_PER_JSON_VALUE * bodies.count_json_values(text)
            value = bodies.parse_json(text)
            del text
            return parse_body(value, uploads), size

        if bodies.should_parse_inline(data, headers):
            result, size = decode_and_parse()
        else:
            loop = asyncio.get_running_loop()
            is_large = len(data) > LARGE_BODY_BYTES
            if not is_large and "content-encoding" in headers:
                is_large = await loop.run_in_executor(
                    self._default_executor, bodies.is_decompressed_size_over, data, headers, LARGE_BODY_BYTES
                )
            result, size = await loop.run_in_executor(
                self._large_body_executor if is_large else self._default_executor, decode_and_parse
            )
        self.budget.reserve(reservation, max(size, len(data)))
        return result
