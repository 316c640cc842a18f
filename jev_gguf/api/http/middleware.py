"""Middleware for all responses, errors included: origin and API key checks, request id, Server-Timing and metrics."""

import hmac
import logging
import random
import re
import time
import traceback
from collections.abc import Callable, Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jev_gguf.api.errors import build_error_response
from jev_gguf.api.http.auth import get_api_key, is_cross_origin_request

log = logging.getLogger(__name__)

# Health probes and browser navigation send no API key. None of these paths exposes or changes private data.
_PUBLIC_PATH = re.compile(r"/(health(/live)?|docs/?|openapi\.json|favicon\.ico|playground/.*|)")
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")  # none of them runs the model
_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


def add_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """Wrap `app` in CORS middleware. It must be outermost: a preflight has no API key, and errors need its headers."""
    if not origins:
        return app
    exposed_headers = ("x-request-id", "x-typesafe-request-id", "server-timing", "retry-after")
    return CORSMiddleware(
        app, origins, allow_methods=("GET", "POST"), allow_headers=("*",), expose_headers=exposed_headers
    )


class RequestMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None,
        origins: Sequence[str],
        record_response: Callable[[str, int, float], None],
        *,
        record_forwarded: bool = True,
    ) -> None:
        """`record_response` is called with each response's route, status code and duration in seconds.

        A response forwarded from an upstream server keeps that server's request id and Server-Timing headers, and is
        recorded only if `record_forwarded` is true.
        """
        self._app = app
        self._api_key = api_key.encode() if api_key else None
        self._origins = origins
        self._record_response = record_response
        self._record_forwarded = record_forwarded

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time, headers = time.perf_counter(), Headers(scope=scope)
        request_id = headers.get("x-typesafe-request-id") or headers.get("x-request-id") or ""
        request_id = request_id if _REQUEST_ID.fullmatch(request_id) else f"req_{random.getrandbits(96):024x}"
        status_code = 0

        async def send_with_headers(message: Message) -> None:
            nonlocal status_code
            if message["type"] == "http.response.start":
                status_code, duration_s = message["status"], time.perf_counter() - start_time
                is_forwarded = any(name == b"x-request-id" for name, _ in message["headers"])
                if not is_forwarded:
                    timings_ms = {**scope.get("jev.timings_ms", {}), "total": duration_s * 1000}
                    message["headers"] = [*message["headers"], *_build_trace_headers(request_id, timings_ms)]
                if self._record_forwarded or not is_forwarded:
                    self._record_response(getattr(scope.get("route"), "path", "other"), status_code, duration_s)
            await send(message)

        try:
            if scope["method"] not in _SAFE_METHODS and is_cross_origin_request(headers, self._origins):
                message = "cross-origin requests are accepted only from origins listed in --allow-origin"
                await build_error_response(403, message, "origin_not_allowed")(scope, receive, send_with_headers)
            elif self._is_authorized(scope["path"], headers):
                await self._app(scope, receive, send_with_headers)
            else:
                message = "missing or invalid API key; send it as 'Authorization: Bearer KEY'"
                await build_error_response(401, message, "authentication_error")(scope, receive, send_with_headers)
        except Exception as error:
            # The exception's message is not logged, because it may contain request content.
            log.error(
                "%s in request %s:\n%s",
                type(error).__name__,
                request_id,
                "".join(traceback.format_tb(error.__traceback__)),
            )
            if not status_code:
                message = f"internal error; search the server log for request id {request_id}"
                await build_error_response(500, message, "internal_error")(scope, receive, send_with_headers)
        return None

    def _is_authorized(self, path: str, headers: Headers) -> bool:
        if self._api_key is None or _PUBLIC_PATH.fullmatch(path):
            return True
        return hmac.compare_digest(get_api_key(headers), self._api_key)


def _build_trace_headers(request_id: str, timings_ms: dict[str, float]) -> list[tuple[bytes, bytes]]:
    timing = ", ".join(f"{name};dur={duration_ms:.2f}" for name, duration_ms in timings_ms.items())
    return [
        (b"x-request-id", request_id.encode()),
        (b"x-typesafe-request-id", request_id.encode()),
        (b"server-timing", timing.encode()),
    ]
