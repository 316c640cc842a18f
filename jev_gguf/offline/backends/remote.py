"""The HTTP backend. Classifies each server response as an answer, a row error, a retry or a fatal error."""

import base64
import json
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import httpx2
import numpy as np
from PIL import Image

from jev_gguf.common.auth import build_auth_headers
from jev_gguf.common.futures import BackgroundLoop
from jev_gguf.common.routing import RetryError, Router, Upstream
from jev_gguf.errors import JevError, RequestError, UnavailableError
from jev_gguf.media.sources import MediaAllowlist, MediaReader
from jev_gguf.offline.backends.base import MAX_COUNTED_TOKENS, PROBE_REQUEST, RowAnswer, RowAnswers
from jev_gguf.offline.inputs.files.pages import encode_png
from jev_gguf.offline.inputs.rows import Body
from jev_gguf.schema.identity import ModelIdentity
from jev_gguf.schema.limits import MAX_BODY_BYTES
from jev_gguf.schema.request import FrameSampling, MediaSource, parse_questions
from jev_gguf.settings import Debias

_DECISION_TIMEOUT = httpx2.Timeout(600, connect=5)  # a long video can take minutes on a CPU
_LIMITS_TIMEOUT = httpx2.Timeout(10, connect=5)
_JSON_HEADERS = {b"Content-Type": b"application/json"}
_MAX_VIDEO_BYTES = MAX_BODY_BYTES * 3 // 4 - 2**20  # allows for base64 expansion, and 1 MiB for the questions
_MAX_ROW_ATTEMPTS = 3  # a row fails after this many HTTP 500 responses from servers that pass the health check


class _InternalServerError(RetryError):
    """An HTTP 500 response, which either the row or the server may have caused."""


class RemoteBackend:
    """Backend for one or more servers.

    All state is confined to one event loop on a background thread, so Ctrl-C can cancel in-flight requests.
    """

    def __init__(self, urls: Sequence[str], *, api_key: str | None = None, retry_timeout_s: float = 120) -> None:
        self._identity: ModelIdentity | None = None
        self._servers = [Upstream(str(_parse_base_url(url))) for url in urls]
        # Servers verified to serve this run's model. A server that fails is removed, as it may restart with another.
        self._verified_servers: set[Upstream] = set()
        self._router = Router(retry_timeout_s)
        self._retry_timeout_s = retry_timeout_s
        self._client = httpx2.AsyncClient(
            headers=build_auth_headers(api_key),
            limits=httpx2.Limits(max_connections=None),
        )
        self._loop = BackgroundLoop("jev-servers", on_close=self._client.aclose)

    @property
    def identity(self) -> ModelIdentity:
        """The identity of the first server that responded. Available after `__enter__`."""
        assert self._identity is not None
        return self._identity

    def __enter__(self) -> Self:
        try:
            self._loop.submit(self._connect()).result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.close()

    def submit(
        self, body: Body, *, debias: Debias | None = None, readout: str | None = None, logits: bool = False
    ) -> Future[RowAnswers]:
        query_values = {"debias": debias, "debug": int(logits), "readout": readout}
        params = {name: str(value) for name, value in query_values.items() if value}
        content = json.dumps(_embed_videos(body), default=_encode_data_url).encode()
        return self._loop.submit(self._request_answers(content, params, body["questions"]))

    def count_tokens(self, text: str) -> int:
        content = json.dumps({"content": text}).encode()
        try:
            return len(self._loop.submit(self._route_request(partial(self._tokenize, content))).result()["tokens"])
        except RequestError as error:
            if error.code != "max_tokens_exceeded":
                raise
            return MAX_COUNTED_TOKENS

    async def _tokenize(self, content: bytes, server: Upstream) -> Body:
        if server not in self._verified_servers:
            await self._verify_identity(server)
        response = await self._send_request(
            server, "POST", "tokenize", content=content, headers=_JSON_HEADERS, timeout=_DECISION_TIMEOUT
        )
        body = _parse_json_body(response)
        if isinstance(body.get("tokens"), list):
            return body
        _raise_for_request_error(response, content)
        raise JevError(f"{server} cannot count tokens for --every: /tokenize returned {_describe_response(response)}")

    async def _connect(self) -> None:
        """Wait until one server is ready, then verify that the others serve the same model."""
        await self._route_request(self._verify_identity)
        for server in [upstream for upstream in self._servers if upstream not in self._verified_servers]:
            with suppress(RetryError):
                await self._verify_identity(server)

    async def _request_answers(self, content: bytes, params: dict[str, str], questions: object) -> RowAnswers:
        failure_count = 0

        async def post_with_retries(server: Upstream) -> Body:
            nonlocal failure_count
            while True:
                try:
                    return await self._post_decision(server, content, params)
                except _InternalServerError as error:
                    # If this health check also fails, its RetryError propagates, and the router retries the row.
                    await self._post_decision(server, json.dumps(PROBE_REQUEST).encode(), {"debias": "1"})
                    failure_count += 1
                    if failure_count == _MAX_ROW_ATTEMPTS:
                        raise RequestError(f"the server fails only on this row: {error}", code="model_error") from None

        return _parse_answers(questions, await self._route_request(post_with_retries))

    async def _route_request(self, call_server: Callable[[Upstream], Awaitable[Body]]) -> Body:
        try:
            return await self._router.send(lambda: self._servers, call_server)
        except RetryError as error:
            raise UnavailableError(
                f"no server responded within --retry-timeout={self._retry_timeout_s:g} s ({error}); "
                "run the command again when a server is available"
            ) from None

    async def _post_decision(self, server: Upstream, content: bytes, params: dict[str, str]) -> Body:
        if server not in self._verified_servers:
            await self._verify_identity(server)
        response = await self._send_request(
            server,
            "POST",
            "v1/systemone",
            content=content,
            params=params,
            headers=_JSON_HEADERS,
            timeout=_DECISION_TIMEOUT,
        )
        body = _parse_json_body(response)
        if response.status_code == 200 and isinstance(body.get("answers"), dict):
            if body.get("model") != self.identity.name:
                await self._verify_identity(server)
            return body
        _raise_for_request_error(response, content)
        raise JevError(f"{server} returned {_describe_response(response)} instead of a decision; check --url")

    async def _verify_identity(self, server: Upstream) -> Body:
        """Fetch /v1/limits, and raise JevError if the model differs from that of the first server that responded."""
        response = await self._send_request(server, "GET", "v1/limits", timeout=_LIMITS_TIMEOUT)
        limits = _parse_json_body(response)
        try:
            actual = ModelIdentity.from_limits(limits)
        except KeyError:
            raise JevError(
                f"{server} is not a jev-gguf server of this release: /v1/limits returned "
                f"{_describe_response(response)}. Behind llama-swap, end the URL with /upstream/MODEL"
            ) from None
        self._identity = expected = self._identity or actual
        if (actual.fingerprint, actual.checksum) != (expected.fingerprint, expected.checksum):
            raise JevError(
                f"{server} serves {actual.name}, whose weights or settings differ from this run's {expected.name}; "
                "start every server with the same model and flags"
            )
        self._verified_servers.add(server)
        return limits

    async def _send_request(self, server: Upstream, method: str, path: str, **arguments: Any) -> httpx2.Response:
        """Send one HTTP request. Raise RetryError for a transport error, or for status 408, 429 or 5xx."""
        try:
            response = await self._client.request(method, server.url + path, **arguments)
        except httpx2.RequestError as error:
            self._verified_servers.discard(server)
            raise RetryError(str(error) or type(error).__name__) from error
        status = response.status_code
        if status in (401, 403):
            raise _make_auth_error(server)
        if status == 408 or status >= 500:
            self._verified_servers.discard(server)
        if status == 500:
            raise _InternalServerError(_describe_response(response))
        if status in (408, 429) or status >= 500:
            retry_after = response.headers.get("Retry-After", "")
            raise RetryError(
                _describe_response(response),
                busy=status == 429,
                retry_after_s=int(retry_after) if retry_after.isdecimal() else 0,
            )
        return response


def post_decision(url: str, api_key: str | None, body: Body, params: dict[str, str]) -> Body:
    """POST `body` to /v1/systemone on one server, without retries, and return the response body."""
    server = Upstream(str(_parse_base_url(url)))
    headers = _JSON_HEADERS | build_auth_headers(api_key)
    content = json.dumps(_embed_videos(body), default=_encode_data_url).encode()
    try:
        response = httpx2.post(
            f"{server.url}v1/systemone", content=content, params=params, headers=headers, timeout=_DECISION_TIMEOUT
        )
    except httpx2.RequestError as error:
        raise UnavailableError(f"{server} is unreachable ({error}); start `jev-gguf serve`, or check --url") from None
    if response.status_code in (401, 403):
        raise _make_auth_error(server)
    _raise_for_request_error(response, content)
    decision = _parse_json_body(response)
    if "answers" not in decision:
        raise JevError(f"{server} returned {_describe_response(response)} instead of a decision")
    return decision


def _make_auth_error(server: Upstream) -> JevError:
    return JevError(f"the API key for {server} is missing or invalid; set --api-key or JEV_API_KEY")


def _parse_answers(questions: object, response: Body) -> RowAnswers:
    logits = response.get("x_jev", {}).get("logits")
    learned_ids = response.get("x_learned", ())
    by_id = {
        question.id: RowAnswer(
            question,
            response["answers"][question.id],
            logits=np.array(logits[question.id]) if logits else None,
            is_learned=question.id in learned_ids,
        )
        for question in parse_questions(questions)
    }
    return RowAnswers(by_id, response.get("x_warnings", ()), response.get("x_media", ()))


def _parse_base_url(text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text if "://" in text else f"http://{text}")
    except httpx2.InvalidURL as error:
        raise JevError(f"--url {text!r} is not a URL: {error}") from error
    if url.scheme not in ("http", "https") or not url.host or url.query or (url.port or 0) > 65535:
        raise JevError(f"--url {text!r} is not a server URL; expected a value like http://127.0.0.1:8080")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/systemone").removesuffix("/v1") + "/")


def _raise_for_request_error(response: httpx2.Response, content: bytes) -> None:
    """Raise RequestError if the response attributes the error to the request."""
    error = _parse_json_body(response).get("error")
    if response.status_code in (400, 413, 415, 422) and isinstance(error, dict):
        message, param = str(error.get("message")), error.get("param")
        raise RequestError(message.removeprefix(f"{param}: "), param=param, code=str(error.get("code")))
    if response.status_code == 413:  # from a proxy
        raise RequestError(f"the request body of {len(content)} bytes is too large for the server", code="too_large")


def _embed_videos(body: Body) -> Body:
    """Return `body` with each local video path replaced by the file's content."""
    videos = body.get("videos")
    if not isinstance(videos, list):
        return body
    return body | {"videos": [_embed_video(video, f"videos.{index}") for index, video in enumerate(videos)]}


def _embed_video(video: object, param: str) -> object:
    """Embed one video. For a file over _MAX_VIDEO_BYTES, send only the frames that the server would sample."""
    if not isinstance(video, dict) or not isinstance(video.get("data"), Path):
        return video
    from jev_gguf.media.video.sampler import FrameSampler  # PyAV is slow to import

    path, source = video["data"], MediaSource(param, video["data"])
    if path.is_file() and path.stat().st_size > _MAX_VIDEO_BYTES:
        return video | {"data": FrameSampler(path, FrameSampling(video["num_frames"]), param).encode_excerpt()}
    return video | {"data": MediaReader(MediaAllowlist()).read(source)}


def _encode_data_url(content: bytes | Image.Image) -> str:
    data = content if isinstance(content, bytes) else encode_png(content)
    # The server detects the format from the content.
    return "data:application/octet-stream;base64," + base64.b64encode(data).decode()


def _parse_json_body(response: httpx2.Response) -> Body:
    try:
        body = response.json()
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}


def _describe_response(response: httpx2.Response) -> str:
    error = _parse_json_body(response).get("error")
    return f"HTTP {response.status_code}" + (f", {error.get('message')}" if isinstance(error, dict) else "")
