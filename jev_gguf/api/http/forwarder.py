"""A reverse proxy that forwards requests to a pool's workers or a cluster's replicas."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jev_gguf.api.errors import convert_exception_to_response
from jev_gguf.api.http import bodies
from jev_gguf.api.http.admission import AdmissionController
from jev_gguf.api.http.auth import BROWSER_HEADERS, derive_credential_scope
from jev_gguf.common.request_queue import RequestQueue
from jev_gguf.common.routing import compute_routing_keys
from jev_gguf.errors import JevError, RequestError
from jev_gguf.schema.cache_scope import SALT_FIELDS, derive_cache_scope
from jev_gguf.schema.request import SYSTEM_ROLES

# Sends a request upstream, given the request, its unmodified body and its routing keys (hashes of its state, which is
# the input that the questions are about). Canceling the call also cancels the upstream server's inference.
type UpstreamSender = Callable[[Request, bytes, list[bytes]], Awaitable[Response]]
# If a body has one of these fields, its system messages are part of the state. Otherwise they are instructions.
_EXPLICIT_QUESTION_FIELDS = ("questions", "options", "levels", "claim")


class Forwarder:
    """An ASGI application. The paths in `local_routes` are handled in this process and use no queue slot."""

    def __init__(
        self,
        send_upstream: UpstreamSender,
        queue: RequestQueue,
        local_routes: Mapping[str, Callable[[], Awaitable[Response]]],
    ) -> None:
        self._send_upstream = send_upstream
        self._queue = queue
        self._local_routes = local_routes
        self._admission = AdmissionController()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        local_route = self._local_routes.get(scope["path"])
        scope["headers"] = [(name, value) for name, value in scope["headers"] if name not in BROWSER_HEADERS]
        try:
            response = await (local_route() if local_route else self._forward(Request(scope, receive)))
        except JevError as error:
            response = convert_exception_to_response(error, scope["path"])
        except ClientDisconnect:
            return
        await response(scope, receive, send)

    async def _forward(self, request: Request) -> Response:
        compute_keys = partial(_compute_routing_keys, derive_credential_scope(request.headers))
        async with self._admission.admit(request, self._queue) as (body, reservation):
            with bodies.cancel_on_disconnect(request):
                try:
                    routing_keys = await self._admission.parse(body, request.headers, reservation, compute_keys)
                except RequestError, RecursionError:
                    routing_keys = []  # the upstream server reports the error
                return await self._send_upstream(request, body, routing_keys)


def _compute_routing_keys(credential_scope: bytes, body: object, uploads: Mapping[str, bytes]) -> list[bytes]:
    """Return routing keys salted with the request's cache scope, so routing does not leak other clients' states."""
    salts = {name: body.get(name) for name in SALT_FIELDS} if isinstance(body, dict) else {}
    cache_scope = derive_cache_scope(credential_scope, **salts)
    return [
        derive_cache_scope(key, cache_scope=cache_scope)
        for key in compute_routing_keys(_drop_instruction_messages(body), uploads)
    ]


def _drop_instruction_messages(body: object) -> object:
    """Drop system messages that are instructions. A long shared one would route all its requests to one server."""
    if not isinstance(body, dict) or not body.keys().isdisjoint(_EXPLICIT_QUESTION_FIELDS):
        return body
    message_lists = {name: body[name] for name in ("messages", "input") if isinstance(body.get(name), list)}
    return body | {
        name: [message for message in messages if not _is_system_message(message)]
        for name, messages in message_lists.items()
    }


def _is_system_message(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") in SYSTEM_ROLES


def build_forwarded_response(status_code: int, headers: Iterable[tuple[bytes, bytes]], body: bytes) -> Response:
    """Wrap an upstream response without adding any header."""
    response = Response(body, status_code)
    response.raw_headers = list(headers)
    return response
