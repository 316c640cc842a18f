"""The pool's reverse proxy: forwards each request to a worker, and retries on another worker if it fails."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

import httpx2
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp

from jev_gguf.api.errors import build_health_response
from jev_gguf.api.http.forwarder import Forwarder, build_forwarded_response
from jev_gguf.api.http.middleware import RequestMiddleware, add_cors
from jev_gguf.api.launch import raise_file_limit
from jev_gguf.common.request_queue import RequestQueue
from jev_gguf.common.routing import RetryError, Router, Upstream
from jev_gguf.errors import UnavailableError
from jev_gguf.workers.pool_metrics import PoolMetrics
from jev_gguf.workers.worker import Worker

# Hop-by-hop and framing headers, and headers that the parent's server adds itself.
_UNFORWARDED_HEADERS = frozenset(b"connection keep-alive transfer-encoding upgrade te expect date server".split())
_RETRYABLE_STATUSES = (429, 503)


class Proxy:
    def __init__(
        self,
        workers: Sequence[Worker],
        transport: httpx2.AsyncHTTPTransport,
        get_status: Callable[[], tuple[str, str | None]],
    ) -> None:
        """`get_status` returns the pool's status and the model name."""
        self._workers = workers
        self._transport = transport
        self._get_status = get_status
        self._router = Router()
        self._metrics = PoolMetrics(workers)

    def create_app(self, api_key: str | None, origins: Sequence[str]) -> ASGIApp:
        # A forwarded request needs two sockets. The rest of RLIMIT_NOFILE is for connections that will be rejected.
        queue = RequestQueue(raise_file_limit() // 5, setting_name="`ulimit -n`")
        local_routes = {"/health": self._get_health, "/health/live": self._get_liveness, "/metrics": self._get_metrics}
        forwarder = Forwarder(self._route_request, queue, local_routes)
        # Each worker counts its own responses.
        middleware = RequestMiddleware(
            forwarder, api_key, origins, self._metrics.record_response, record_forwarded=False
        )
        return add_cors(middleware, origins)

    async def _get_health(self) -> Response:
        workers = [{"device": worker.device, "ready": worker.upstream is not None} for worker in self._workers]
        return build_health_response(*self._get_status(), x_workers=workers)

    async def _get_liveness(self) -> Response:
        return JSONResponse({"status": "ok"})

    async def _get_metrics(self) -> Response:
        worker_metrics = await asyncio.gather(*(worker.scrape_metrics() for worker in self._workers))
        return self._metrics.build_response(worker_metrics)

    async def _route_request(self, request: Request, body: bytes, routing_keys: list[bytes]) -> Response:
        """Try workers in turn. Return the first response with a non-retryable status, or else the last response."""
        response: Response | None = None

        async def try_upstream(upstream: Upstream) -> None:
            nonlocal response
            try:
                response = await self._forward_request(upstream, request, body)
            except httpx2.TransportError as error:
                raise RetryError(str(error)) from error
            if response.status_code in _RETRYABLE_STATUSES:
                raise RetryError(f"HTTP {response.status_code}")

        with suppress(RetryError):
            await self._router.send(
                lambda: [worker.upstream for worker in self._workers if worker.upstream], try_upstream, routing_keys
            )
        if response is None:
            raise UnavailableError("no worker is ready; retry shortly")
        return response

    async def _forward_request(self, upstream: Upstream, request: Request, body: bytes) -> Response:
        """Send `request` to `upstream`. The response is buffered, so that a crash mid-response can be retried."""
        scope = request.scope
        target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        headers = [
            (name, value) for name, value in scope["headers"] if name not in _UNFORWARDED_HEADERS | {b"content-length"}
        ]
        upstream_request = httpx2.Request(
            request.method, upstream.url, headers=headers, content=body, extensions={"target": target}
        )
        upstream_response = await self._transport.handle_async_request(upstream_request)
        content = await upstream_response.aread()
        headers = [
            (name.lower(), value)
            for name, value in upstream_response.headers.raw
            if name.lower() not in _UNFORWARDED_HEADERS
        ]
        return build_forwarded_response(upstream_response.status_code, headers, content)
