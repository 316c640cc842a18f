"""Identifies a request's sender from its headers: the credential and the browser origin."""

from collections.abc import Sequence

from starlette.datastructures import Headers

from jev_gguf.schema.cache_scope import derive_cache_scope

# `Forwarder` strips these headers after the origin check, because its upstream server allows no cross-origin request.
BROWSER_HEADERS = frozenset((b"origin", b"sec-fetch-site"))
_KEY_HEADERS = (b"authorization", b"x-api-key", b"api-key")


def get_api_key(headers: Headers) -> bytes:
    """Return the key to authenticate with: the Bearer token if there is one, or else `x-api-key`."""
    token = _parse_bearer_token(headers.get("authorization", "").encode("latin-1"))
    return headers.get("x-api-key", "").encode("latin-1") if token is None else token


def derive_credential_scope(headers: Headers) -> bytes:
    """Derive a cache scope, which isolates clients' cache entries, from every API key header, verified or not."""
    keys = set()
    for name, value in headers.raw:
        if name in _KEY_HEADERS:
            token = _parse_bearer_token(value)
            keys.add(value if token is None else token)
    return derive_cache_scope(b"", keys=sorted(keys - {b""}))


def _parse_bearer_token(header_value: bytes) -> bytes | None:
    """Return the token, or None if the scheme is not Bearer."""
    scheme, _, token = header_value.partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else None


def is_cross_origin_request(headers: Headers, origins: Sequence[str]) -> bool:
    """Whether a browser sent the request from an origin that is neither this server's nor in `origins`.

    CORS only hides the response: a POST with a form content type needs no preflight and would still be processed.
    """
    origin = headers.get("origin")
    if "*" in origins or origin in origins:
        return False
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    # Browsers send Sec-Fetch-Site only over HTTPS and to localhost.
    if origin is None or origin.partition("://")[2] in (headers.get("host"), headers.get("x-forwarded-host")):
        return False
    # A proxy may have rewritten Host. A cross-origin page can send a JSON Content-Type or X-Requested-With only after
    # a CORS preflight, which fails, so either header proves that the request is same-origin.
    is_json = headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
    return not (is_json or "x-requested-with" in headers)
