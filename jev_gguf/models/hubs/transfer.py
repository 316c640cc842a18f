"""Timeouts, retries and progress reporting shared by both hub clients."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import httpx2
from huggingface_hub import constants

from jev_gguf.common.progress import track_progress
from jev_gguf.models.hubs.listing import RemoteFile

TIMEOUT_S = 10
RETRY_DELAYS_S: tuple[float, ...] = (0.5, 1, 2)
_MIN_PROGRESS_BYTES = 10**7  # a smaller download finishes too quickly to need a progress display
_MAX_TIMEOUT_S = 24 * 3600

# httpcore2 passes a timeout to poll() as 32-bit milliseconds, which overflows at 25 days. huggingface_hub reads these
# constants from environment variables, and they override any `timeout` argument, so clamp the constants themselves.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_S)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_S)


@contextmanager
def track_download_progress(repo: str, name: str, file: RemoteFile) -> Iterator[Callable[[float], None]]:
    """Yield a callback that takes the number of bytes received so far."""
    if file.size <= _MIN_PROGRESS_BYTES:
        yield lambda _: None
        return
    max_byte_count = 0.0
    with track_progress(f"Downloading {name} ({file.size / 1e9:.2f} GB) from {repo}") as report_progress:

        def on_bytes_received(byte_count: float) -> None:
            nonlocal max_byte_count
            # hf_xet reports both bytes received and bytes written, so `byte_count` is not monotonic.
            max_byte_count = max(max_byte_count, byte_count)
            report_progress(min(max_byte_count / file.size, 1))

        yield on_bytes_received


def call_with_retries[T](call: Callable[[], T]) -> T:
    """Retry `call` after a transient HTTP status or a dropped connection. A failure to connect is not retried."""
    for delay_s in RETRY_DELAYS_S:
        try:
            return call()
        except Exception as error:
            is_disconnect = isinstance(error, httpx2.RemoteProtocolError | httpx2.ReadError)
            if not is_disconnect and get_http_status(error) not in (408, 429, 500, 502, 503, 504):
                raise
        time.sleep(delay_s)
    return call()


def get_http_status(error: Exception) -> int:
    """Return the status code of the response that caused `error`, or 0 if there was no response."""
    return getattr(getattr(error, "response", None), "status_code", 0)
