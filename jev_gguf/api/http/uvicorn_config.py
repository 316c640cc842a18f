"""The uvicorn configuration, shutdown timeouts and base URL, for a single-process server or a worker pool's parent."""

from socket import socket

import uvicorn
from starlette.types import ASGIApp

DRAIN_TIMEOUT_S = 6.0  # requests still in flight this long after SIGTERM or SIGINT get 503
EXIT_TIMEOUT_S = 7.0  # the process exits this long after the signal, because image encoding cannot be interrupted
KEEP_ALIVE_TIMEOUT_S = 75  # exceeds the idle timeouts of clients and proxies, so that they close the connection first


def create_config(app: ASGIApp) -> uvicorn.Config:
    # The access log is disabled because a request line may contain user content.
    return uvicorn.Config(
        app, access_log=False, log_level="warning", lifespan="off", ws="none", timeout_keep_alive=KEEP_ALIVE_TIMEOUT_S
    )


def get_base_url(listener: socket) -> str:
    """Return a URL at which a local client can reach `listener`."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"
