"""A load generator that can saturate a GPU, by writing HTTP/1.1 directly to asyncio streams.

A threaded httpx2 client takes longer per request than a fast GPU does, so it would be the bottleneck.
"""

import asyncio
import json
import time
from collections.abc import Callable
from urllib.parse import urlsplit

import httptools
import uvloop

from bench.harness.workloads import Body


class RequestFailedError(Exception):
    """The server returned a status other than 200, or closed the connection."""


class _Connection:
    """A keep-alive connection with one request in flight at a time."""

    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._complete = self._keep_alive = False

    def on_message_complete(self) -> None:
        """Callback of `httptools.HttpResponseParser`, invoked at the end of each response."""
        self._complete, self._keep_alive = True, self._parser.should_keep_alive()

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None

    async def post(self, body: bytes) -> None:
        url, use_tls = self._url, self._url.scheme == "https"
        if self._streams is None:
            port = url.port or (443 if use_tls else 80)
            self._streams = await asyncio.open_connection(url.hostname, port, ssl=use_tls)
            self._parser = httptools.HttpResponseParser(self)
        reader, writer = self._streams
        headers = f"POST {url.path.rstrip('/')}/v1/systemone HTTP/1.1\r\nHost: {url.netloc}\r\n"
        headers += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write(headers.encode() + body)
        self._complete = False
        while not self._complete:
            data = await reader.read(2**16)
            if not data:
                raise RequestFailedError("the server closed the connection")
            self._parser.feed_data(data)
        if (status := self._parser.get_status_code()) != 200:
            raise RequestFailedError(f"status {status}")
        if not self._keep_alive:
            self.close()


def run_clients(url: str, make_body: Callable[[], Body], client_count: int, duration_s: float) -> list[float]:
    """Run closed-loop clients, and return the latency in seconds of each request that completes within `duration_s`.

    Raises RequestFailedError or OSError.
    """
    latencies: list[float] = []

    async def run_client() -> None:
        connection = _Connection(url)
        try:
            while True:
                body = json.dumps(make_body()).encode()
                start_time = time.perf_counter()
                await connection.post(body)
                latencies.append(time.perf_counter() - start_time)
        finally:
            connection.close()

    async def run_all_clients() -> None:
        tasks = [asyncio.create_task(run_client()) for _ in range(client_count)]
        failed_tasks, _ = await asyncio.wait(tasks, timeout=duration_s, return_when=asyncio.FIRST_EXCEPTION)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for task in failed_tasks:
            task.result()

    uvloop.run(run_all_clients())
    return latencies
