"""The FastAPI application."""

import functools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from jev_gguf.api import openapi, playground
from jev_gguf.api.errors import build_error_response, convert_exception_to_response
from jev_gguf.api.http.middleware import RequestMiddleware, add_cors
from jev_gguf.api.http.service import Service
from jev_gguf.api.metrics import Metrics
from jev_gguf.api.protocols import chat, decisions, rerank, responses, single_question, systemone
from jev_gguf.api.routes import tokenize
from jev_gguf.api.routes.decision import DecisionRoute, handle_decision
from jev_gguf.api.routes.status import create_status_router
from jev_gguf.errors import JevError

DECISION_ROUTES = (
    systemone.ROUTE,
    decisions.ROUTE,
    *single_question.ROUTES,
    chat.ROUTE,
    responses.ROUTE,
    rerank.ROUTE,
    systemone.OPENROUTER_ROUTE,
)
# Maps every POST path, aliases included, to its `route` label in the metrics.
ROUTE_LABEL_BY_PATH = {path: route.path for route in DECISION_ROUTES for path in (route.path, *route.aliases)}
ROUTE_LABEL_BY_PATH[tokenize.PATH] = tokenize.PATH

type Endpoint = Callable[[Request], Coroutine[Any, Any, Response]]


class _RawRequestRoute(APIRoute):
    """Calls an endpoint that takes only the `Request`, without FastAPI's per-request dependency resolution."""

    def get_route_handler(self) -> Endpoint:
        return self.endpoint


def create_app(service: Service, api_key: str | None = None, origins: Sequence[str] = ()) -> ASGIApp:
    """Create the application for `service`'s model. `origins` are the origins that CORS allows."""
    app = FastAPI(
        # Page URLs are relative and nothing redirects, so the application works under a proxy's path prefix.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        # By default, FastAPI looks up the global OpenTelemetry providers on every request. Metrics are at /metrics.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    metrics = Metrics(service)
    app.add_middleware(RequestMiddleware, api_key=api_key, origins=origins, record_response=metrics.record_response)

    add_post_route = functools.partial(
        app.router.add_api_route, methods=["POST"], route_class_override=_RawRequestRoute
    )
    for route in DECISION_ROUTES:
        endpoint = _create_decision_endpoint(route, service, metrics)
        operation_id = route.path.split("/")[2]
        add_post_route(route.path, endpoint, summary=route.summary, operation_id=operation_id, tags=["Decisions"])
        for alias in route.aliases:
            add_post_route(alias, endpoint, include_in_schema=False)

    async def tokenize_text(http_request: Request) -> Response:
        return await tokenize.handle_tokenize(http_request, service)

    add_post_route(tokenize.PATH, tokenize_text, summary="Tokenize a text", operation_id="tokenize", tags=["Server"])
    app.include_router(create_status_router(service, metrics))
    app.include_router(playground.router)

    @app.exception_handler(JevError)
    @app.exception_handler(ClientDisconnect)
    async def handle_request_error(http_request: Request, error: JevError | ClientDisconnect) -> Response:
        return convert_exception_to_response(error, http_request.scope["path"])

    @app.exception_handler(HTTPException)
    async def handle_routing_error(http_request: Request, error: HTTPException) -> Response:
        code = "not_found" if error.status_code == 404 else "invalid_request"
        response = build_error_response(error.status_code, f"{error.detail}; /docs lists the routes", code)
        response.headers.update(error.headers or {})
        return response

    app.openapi = functools.cache(lambda: openapi.build_document(app, DECISION_ROUTES, api_key))  # type: ignore[method-assign]
    return add_cors(app, origins)


def _create_decision_endpoint(route: DecisionRoute, service: Service, metrics: Metrics) -> Endpoint:
    async def handle_request(http_request: Request) -> Response:
        http_request.scope["route"] = route  # so that the metrics count an alias under `route.path`
        return await handle_decision(route, http_request, service, metrics)

    return handle_request
