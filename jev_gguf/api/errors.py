"""Error and /health responses. In an error body, client SDKs read `error`, and clients of hosted Jev read `detail`."""

import json
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from jev_gguf.common.progress import get_loading_progress
from jev_gguf.errors import JevError, OverloadedError, RequestError, UnavailableError
from jev_gguf.version import __version__

_STATUS_BY_ERROR_CODE = {
    "max_tokens_exceeded": 400,  # clients of hosted Jev split their input when they receive this code with status 400
    "corrupt_body": 400,
    "authentication_error": 401,
    "model_not_found": 404,
    "request_timeout": 408,
    "body_too_large": 413,
    "unsupported_encoding": 415,
}
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def build_error_body(
    status_code: int, message: str, code: str, param: str | None = None, reason: str = ""
) -> dict[str, Any]:
    """`param` is the dotted path of the invalid field, and `reason` is `message` without its `param` prefix."""
    error_type = {401: "authentication_error", 429: "rate_limit_error"}.get(status_code, "invalid_request_error")
    detail: Any = {"error_type": code, "message": message}
    if status_code == 422:
        location = ["body", *param.split(".")] if param and param != "body" else ["body"]
        detail = [{"loc": location, "msg": reason or message, "type": code}]
    error = {
        "message": message,
        "type": "server_error" if status_code >= 500 else error_type,
        "param": param,
        "code": code,
    }
    return {"error": error, "detail": detail}


def build_error_response(
    status_code: int, message: str, code: str, param: str | None = None, reason: str = ""
) -> Response:
    body = json.dumps(build_error_body(status_code, message, code, param, reason))
    return Response(body, status_code, _HEADERS_BY_STATUS.get(status_code), "application/json")


def build_health_response(status: str, model: str | None, **extra_fields: Any) -> Response:
    body = {"status": status, "version": __version__, "model": model, **extra_fields}
    if status == "ok":
        return JSONResponse(body)
    if status == "loading":
        body |= get_loading_progress()
    error = build_error_body(503, f"the server is not ready: status={status}", "unavailable")
    return JSONResponse(body | error, 503, {"Retry-After": "1"})


def convert_exception_to_response(error: JevError | ClientDisconnect, path: str) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)  # nginx's status for a client disconnect; it appears only in the metrics
    if isinstance(error, RequestError):
        status_code = _STATUS_BY_ERROR_CODE.get(
            error.code, 422 if path.endswith(("/v1/systemone", "/api/alpha/decisions")) else 400
        )
        return build_error_response(status_code, str(error), error.code, error.param, error.reason)
    if isinstance(error, OverloadedError):
        return build_error_response(429, str(error), "overloaded")
    if isinstance(error, UnavailableError):
        return build_error_response(503, str(error), "unavailable")
    return build_error_response(500, str(error), "model_error")
