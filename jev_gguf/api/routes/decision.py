"""The handler that all decision routes share: it parses the body, awaits the decision and cancels on disconnect."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response

from jev_gguf.api.http import bodies
from jev_gguf.api.http.auth import derive_credential_scope
from jev_gguf.api.http.service import Service
from jev_gguf.api.metrics import Metrics
from jev_gguf.errors import RequestError
from jev_gguf.schema.answers import Decision
from jev_gguf.schema.cache_scope import derive_cache_scope
from jev_gguf.schema.debias import parse_debias, parse_debias_margin
from jev_gguf.schema.systemone import ParsedRequest

# A request within all three limits (`is_small`) is tokenized on the event loop, which avoids two thread wakeups.
MAX_INLINE_BYTES = 2**11  # of an uncompressed body
MAX_INLINE_QUESTIONS = 100  # a rerank body within the byte limit can contain far more documents
MAX_INLINE_CHARS = 2**13  # a schema or a question id can expand to far more text than the body contains
_TRUE_VALUES, _FALSE_VALUES = ("1", "true", "yes", "on", ""), ("0", "false", "no", "off")
_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))

type ResponseRenderer = Callable[[dict[str, Any]], Response]
type ErrorMapper = Callable[[RequestError], RequestError]  # maps `param` to the protocol's field names


def render_json(response_body: dict[str, Any]) -> Response:
    return Response(_JSON_ENCODER.encode(response_body), media_type="application/json")


def return_error_unchanged(error: RequestError) -> RequestError:
    return error


def render_event_stream(events: Iterable[str]) -> Response:
    """Render server-sent events as one body. Inference has already finished, so a stream never contains an error."""
    content = "".join(f"{event}\n\n" for event in events)
    return Response(content, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


@dataclass(frozen=True)
class DecisionRoute:
    """One POST route and its protocol adapter. `summary`, `body_model` and `example` are for the OpenAPI document."""

    path: str
    summary: str
    body_model: type[BaseModel]
    example: dict[str, Any]
    parse_request: Callable[[Any, Mapping[str, bytes]], ParsedRequest]
    # Selects the renderer from the raw body, before the body is freed.
    select_renderer: Callable[[Any], ResponseRenderer] = lambda raw_body: render_json
    aliases: tuple[str, ...] = ()  # additional paths, documented and counted under `path`
    # Selects the error mapper from the raw body, before the body is validated.
    select_error_mapper: Callable[[dict[str, Any]], ErrorMapper] = lambda raw_body: return_error_unchanged
    accepts_question_ids: bool = False  # whether a body may refer to server-side questions by id


async def handle_decision(route: DecisionRoute, http_request: Request, service: Service, metrics: Metrics) -> Response:
    pipeline = service.get_pipeline()
    query: Mapping[str, str] = http_request.query_params if http_request.scope["query_string"] else {}
    debug, readout = _parse_debug(query), query.get("readout")
    debias = parse_debias(query["debias"]) if "debias" in query else None
    debias_margin = parse_debias_margin(query["debias_margin"]) if "debias_margin" in query else None
    map_error: ErrorMapper = return_error_unchanged

    def parse_body(raw_body: Any, uploads: Mapping[str, bytes]) -> tuple[ParsedRequest, ResponseRenderer]:
        nonlocal map_error
        if isinstance(raw_body, dict):
            map_error = route.select_error_mapper(raw_body)
        if route.accepts_question_ids:
            raw_body = service.questions.resolve_question_ids(raw_body)
        return route.parse_request(raw_body, uploads), route.select_renderer(raw_body)

    def build_response(decision: Decision) -> Response:
        metrics.record_decision(decision)
        http_request.scope["jev.timings_ms"] = decision.timings_ms
        return render_response(_add_timings(parsed.build_response(decision), decision))

    try:
        async with service.admission.admit(http_request, pipeline.queue) as (data, reservation):
            parsed, render_response = await service.admission.parse(data, http_request.headers, reservation, parse_body)
            request = parsed.request
            is_small = (
                len(data) <= MAX_INLINE_BYTES
                and bodies.should_parse_inline(data, http_request.headers)
                and len(request.questions) <= MAX_INLINE_QUESTIONS
                and request.character_count <= MAX_INLINE_CHARS
            )
            service.admission.budget.reserve(reservation, max(reservation.size, request.character_count))
            del data
            if credential_scope := derive_credential_scope(http_request.headers):
                cache_scope = derive_cache_scope(request.cache_scope, credential=credential_scope)
                request = replace(request, cache_scope=cache_scope)
            with service.cancel_on_shutdown(), bodies.cancel_on_disconnect(http_request):
                return await pipeline.decide(
                    request,
                    build_response,
                    debias=debias,
                    margin=debias_margin,
                    debug=debug,
                    readout=readout,
                    is_small=is_small,
                )
    except RequestError as error:
        raise map_error(error) from None


def _add_timings(response_body: dict[str, Any], decision: Decision) -> dict[str, Any]:
    """Add llama-server's `timings`, which llama-swap's activity page reads in preference to `usage`."""
    reused_tokens, model_ms = decision.tokens_reused, decision.timings_ms["model"]
    computed_tokens = decision.input_tokens - reused_tokens
    response_body["usage"].setdefault("input_tokens_details", {"cached_tokens": reused_tokens})
    response_body["timings"] = {
        "prompt_n": computed_tokens,
        "cache_n": reused_tokens,
        "predicted_n": 0,
        "prompt_ms": round(model_ms, 2),
        "prompt_per_second": round(1000 * computed_tokens / max(model_ms, 1e-3), 1),
    }
    return response_body


def _parse_debug(query: Mapping[str, str]) -> bool:
    text = query.get("debug", "0").lower()
    if text not in _TRUE_VALUES + _FALSE_VALUES:
        raise RequestError("must be 1 or 0", param="debug")
    return text in _TRUE_VALUES
