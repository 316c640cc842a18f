"""The Ray Serve HTTP ingress. Clients send no session header, so Ray's `session_id` is a hash of the request's state.

The gateway handles every request that needs no model, so that a health check, a metrics scrape or an unauthenticated
request never starts a replica.
"""

import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jev_gguf.api.app import ROUTE_LABEL_BY_PATH, create_app
from jev_gguf.api.http.forwarder import Forwarder
from jev_gguf.api.http.middleware import RequestMiddleware, add_cors
from jev_gguf.api.http.service import Service
from jev_gguf.api.metrics import RequestMetrics
from jev_gguf.cluster.replica_client import ReplicaClient
from jev_gguf.common.request_queue import RequestQueue
from jev_gguf.errors import UnavailableError


class Gateway:
    def __init__(self, handle: Any, max_queue: int, origins: Sequence[str]) -> None:
        """`handle` is the replica deployment's `DeploymentHandle`, and `origins` are the origins that CORS allows."""
        replica_client, queue = ReplicaClient(handle), RequestQueue(max_queue)
        self._origins = origins
        self._metrics = RequestMetrics(lambda: queue.in_flight_count)
        self._local_routes = {"/health": replica_client.get_health, "/metrics": self._metrics.render_metrics}
        self._forwarder = Forwarder(replica_client.forward_request, queue, self._local_routes)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        api_key = os.environ.get("JEV_API_KEY")
        pages_app = create_app(Service(_raise_model_unavailable), api_key)  # the playground, /docs and /health/live
        api_app = RequestMiddleware(self._forward_request, api_key, self._origins, self._metrics.record_response)

        async def dispatch_request(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_without_request_id(message: Message) -> None:
                if "headers" in message:  # Ray's proxy adds its own x-request-id
                    message["headers"] = [header for header in message["headers"] if header[0] != b"x-request-id"]
                await send(message)

            path = scope.get("path", "")
            is_api_path = path.startswith("/v1/") or path in ROUTE_LABEL_BY_PATH or path in self._local_routes
            await (api_app if is_api_path else pages_app)(scope, receive, send_without_request_id)

        return add_cors(dispatch_request, self._origins)

    async def _forward_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        # `scope["route"].path` becomes the `route` label of the metrics.
        scope["route"] = SimpleNamespace(path=ROUTE_LABEL_BY_PATH.get(scope["path"], "other"))
        await self._forwarder(scope, receive, send)


def _raise_model_unavailable() -> NoReturn:
    raise UnavailableError("the gateway does not load a model")
