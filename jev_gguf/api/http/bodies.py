"""Request bodies: JSON or multipart; identity, gzip or zstd; size-limited before and after decompression."""

import asyncio
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager, suppress
from typing import Any

from python_multipart.multipart import Field, File, FormParser, parse_options_header
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request

from jev_gguf.errors import RequestError
from jev_gguf.schema import limits
from jev_gguf.schema.validation import make_depth_error, make_text_length_error, make_value_count_error

MAX_PARTS = limits.MAX_MEDIA + limits.MAX_FRAMES
MAX_INLINE_PARSE_BYTES = 2**15
_SLICE_CHARS = 2**18  # `count_json_values` scans slices of this length, so other threads can take the GIL between them
DISCONNECT_WATCH_DELAY_S = 0.05  # a request that finishes sooner avoids the cost of the disconnect watcher task


async def read_body(request: Request, reserve: Callable[[int], None]) -> bytes:
    """Read the body. `reserve` is called with each size before the buffer grows to that size, and may raise."""
    length_header = request.headers.get("content-length", "")
    content_length = int(length_header) if length_header.isdecimal() else 0
    _check_size(content_length, "size")
    reserve(content_length)
    body, clock = io.BytesIO(), asyncio.get_running_loop().time
    deadline = clock() + limits.BODY_READ_TIMEOUT_S
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                message = await request.receive()
        except TimeoutError:
            error_message = (
                f"upload timed out after {body.tell()} bytes (timeout: {limits.BODY_READ_TIMEOUT_S:.0f} s); retry it"
            )
            raise RequestError(error_message, param="body", code="request_timeout") from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunk: bytes = message.get("body", b"")
        size = body.tell() + len(chunk)
        if size > content_length:
            _check_size(size, "size")
            reserve(size)
        body.write(chunk)
        if not message.get("more_body"):
            return body.getvalue()
        # Extend `deadline` in proportion to `len(chunk)`, so a slow upload cannot hold a queue slot indefinitely.
        deadline = min(clock() + limits.BODY_READ_TIMEOUT_S, deadline + len(chunk) / limits.MIN_UPLOAD_BYTES_PER_SECOND)


@contextmanager
def cancel_on_disconnect(request: Request) -> Iterator[None]:
    """Cancel the `with` block and raise ClientDisconnect if the client disconnects.

    The body must already be read, so that the only ASGI message left to receive is `http.disconnect`.
    """
    task = asyncio.current_task()
    assert task is not None

    watchers: list[asyncio.Task[None]] = []

    async def wait_for_disconnect() -> None:
        await request.receive()
        task.cancel()

    start_timer = task.get_loop().call_later(
        DISCONNECT_WATCH_DELAY_S, lambda: watchers.append(asyncio.create_task(wait_for_disconnect()))
    )
    try:
        yield
    except asyncio.CancelledError:
        if not any(watcher.done() for watcher in watchers):
            raise
        task.uncancel()
        raise ClientDisconnect from None
    finally:
        start_timer.cancel()
        for watcher in watchers:
            watcher.cancel()


def should_parse_inline(data: bytes, headers: Headers) -> bool:
    """Whether parsing this body on the event loop is faster than dispatching it to a thread."""
    return len(data) <= MAX_INLINE_PARSE_BYTES and "content-encoding" not in headers


def is_decompressed_size_over(data: bytes, headers: Headers, max_bytes: int) -> bool:
    return len(_decompress_body(data, headers, max_bytes)) > max_bytes


def decode_body(data: bytes, headers: Headers) -> tuple[str, dict[str, bytes]]:
    """Return the JSON text, and the uploaded files by part name."""
    data = _decompress_body(data, headers, limits.MAX_BODY_BYTES)
    _check_size(len(data), "decompressed size")
    content_type, uploads = headers.get("content-type", ""), {}
    if content_type.partition(";")[0].strip().lower() == "multipart/form-data":
        uploads = _parse_multipart(data, parse_options_header(content_type)[1].get(b"boundary", b""))
        if "request" not in uploads:
            raise RequestError('a multipart body needs a part named "request" that contains the JSON', param="body")
        data = uploads.pop("request")
    try:
        return data.decode(json.detect_encoding(data), "surrogatepass"), uploads
    except UnicodeDecodeError:
        raise RequestError("is not valid UTF-8; encode the JSON as UTF-8", param="body", code="json_invalid") from None


def count_json_values(text: str) -> int:
    """Estimate the number of JSON keys and values. Raises if `json.loads(text)` would hold the GIL for too long."""
    if len(text) <= MAX_INLINE_PARSE_BYTES:
        return text.count(",")
    delimiter_count = quote_count = ends_in_escape = unquoted_char_count = 0
    for start in range(0, len(text), _SLICE_CHARS):
        chunk = text[start + ends_in_escape : start + _SLICE_CHARS]
        if "\\" in chunk:
            chunk = chunk.replace("\\\\", "").replace('\\"', "")
        ends_in_escape = chunk.endswith("\\")
        segments = chunk.split('"') if '"' in chunk else [chunk]
        unquoted_text = "".join(segments[quote_count % 2 :: 2])
        quote_count += len(segments) - 1
        delimiter_count += sum(map(unquoted_text.count, ",:[{"))
        if max(delimiter_count, quote_count // 2) > limits.MAX_VALUES:
            raise make_value_count_error("body")
        unquoted_char_count += len("".join(unquoted_text.split()))  # parsing a number is quadratic in its length
        if unquoted_char_count > 2 * limits.MAX_TEXT_CHARS:
            raise make_text_length_error("body")
    return delimiter_count


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise make_depth_error("body") from None
    except ValueError as error:
        raise RequestError(f"is not valid JSON ({error})", param="body", code="json_invalid") from None


def _check_size(size: int, size_label: str) -> None:
    if size > limits.MAX_BODY_BYTES:
        message = f"{size_label} exceeds max_body_bytes={limits.MAX_BODY_BYTES}; send less data or downscale the media"
        raise RequestError(message, param="body", code="body_too_large")


def _decompress_body(data: bytes, headers: Headers, max_bytes: int) -> bytes:
    """Decompress `data` according to Content-Encoding. Decompression stops after `max_bytes + 1` bytes."""
    encoding = ",".join(headers.getlist("content-encoding")).strip().lower()
    if encoding in ("", "identity"):
        return data
    if encoding not in ("gzip", "x-gzip", "zstd"):
        raise RequestError(
            "must be one of identity, gzip and zstd", param="Content-Encoding", code="unsupported_encoding"
        )
    try:
        with zstd.ZstdFile(io.BytesIO(data)) if encoding == "zstd" else gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            return file.read(max_bytes + 1)
    except OSError, EOFError, zlib.error, zstd.ZstdError:
        raise RequestError(f"is not valid {encoding} data", param="body", code="corrupt_body") from None


def _parse_multipart(data: bytes, boundary: bytes) -> dict[str, bytes]:
    """Return the parts by name. Starlette's form parser reads the raw stream, so it cannot take decompressed data."""
    parts: dict[str, bytes] = {}
    end_events = []

    def store_part(part: Field | File) -> None:
        name = (part.field_name or b"").decode(errors="replace")
        if not name or name in parts or len(parts) > MAX_PARTS:
            raise RequestError(f"must have at most {MAX_PARTS} parts, each with a unique name", param="body")
        if isinstance(part, File):
            part.file_object.seek(0)
            parts[name] = part.file_object.read()
        else:
            parts[name] = part.value or b""

    parser_config = {"MAX_MEMORY_FILE_SIZE": limits.MAX_BODY_BYTES}
    with suppress(ValueError):
        parser = FormParser(
            "multipart/form-data",
            store_part,
            store_part,
            lambda: end_events.append(True),
            boundary,
            config=parser_config,
        )
        parser.write(data)
    if not end_events:
        raise RequestError("is truncated multipart data, or does not use the boundary in Content-Type", param="body")
    return parts
