"""Starts a single-process server. Slow imports are deferred, because llama-swap starts it on every model swap."""

import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jev_gguf.errors import JevError
from jev_gguf.settings import Settings

_MAX_OPEN_FILES = 2**16
_MAX_OPEN_FILES_ON_MACOS = 10_240  # macOS may reject a higher soft limit regardless of the hard limit


def serve_model(
    listener: socket.socket,
    model: str | None,
    api_key: str | None,
    flags: dict[str, Any],
    questions: dict[str, Any],
    origins: Sequence[str] = (),
) -> None:
    """Serve `model` until the process exits. `flags` are the fields of `Settings`; `questions` is from --questions."""
    from jev_gguf.api.http.service import Service
    from jev_gguf.inference.pipeline import Pipeline

    raise_file_limit()
    # The loader and engine threads need the GIL between llama.cpp calls; the default interval delays them by 5 ms.
    sys.setswitchinterval(0.001)
    service = Service(lambda: Pipeline(model, Settings(**flags)), questions)

    # FastAPI is imported while llama.cpp loads the model.
    from jev_gguf.api.app import create_app
    from jev_gguf.api.http.server import run_server
    from jev_gguf.api.protocols.systemone import EXAMPLE

    example = {"state": EXAMPLE["state"], "questions": {"want": EXAMPLE["questions"]["want"]}}
    run_server(
        create_app(service, api_key, origins), service, listener, requires_api_key=bool(api_key), example_body=example
    )


def raise_file_limit() -> int:
    """Raise the soft RLIMIT_NOFILE, typically 1,024, and return its new value. Each connection uses a descriptor."""
    if sys.platform == "win32":
        return _MAX_OPEN_FILES
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    max_limit = _MAX_OPEN_FILES if hard_limit == resource.RLIM_INFINITY else min(_MAX_OPEN_FILES, hard_limit)
    for target_limit in (max_limit, _MAX_OPEN_FILES_ON_MACOS):
        with suppress(ValueError, OSError):
            if 0 <= soft_limit < target_limit:
                resource.setrlimit(resource.RLIMIT_NOFILE, (target_limit, hard_limit))
                soft_limit = target_limit
    return _MAX_OPEN_FILES if soft_limit == resource.RLIM_INFINITY else soft_limit


def bind_socket(host: str, port: int) -> socket.socket:
    """Bind the port. Call this before loading the model, so that a port in use fails immediately."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        reason = (error.strerror or "").partition(" (")[0]
        raise JevError(f"cannot listen on {host}:{port} ({reason}); choose another --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
