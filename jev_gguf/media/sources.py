"""Read the bytes of a media source. Client-supplied URLs and paths are disabled unless the operator allows them."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from PIL import Image

from jev_gguf.errors import JevError, MediaError
from jev_gguf.schema import limits
from jev_gguf.schema.request import Location, MediaSource
from jev_gguf.settings import Settings

if TYPE_CHECKING:
    import httpx2

MAX_REDIRECTS = 5


@dataclass(frozen=True)
class MediaAllowlist:
    """The paths and hosts that a request's media may be read from."""

    root: Path | None = None  # --media-root; None disables paths
    hosts: tuple[tuple[str, int | None], ...] = ()  # (name, port); a port of None means the scheme's default port

    @classmethod
    def from_settings(cls, settings: Settings) -> MediaAllowlist:
        root = None if settings.media_root is None else Path(settings.media_root).expanduser().resolve()
        if root is not None and not root.is_dir():
            raise JevError(f"--media-root {root} is not a directory")
        hosts = []
        for host in settings.media_hosts:
            try:
                parts = urlsplit(f"//{host}")
                if not parts.hostname or parts.netloc != host or "*" in host:
                    raise ValueError
                hosts.append((parts.hostname, parts.port))
            except ValueError:
                raise JevError(f"--media-host takes one exact name or name:port, not {host!r}") from None
        return cls(root, tuple(hosts))


class MediaReader:
    """Reads one request's media sources. Its URLs share one timeout and one download size limit."""

    def __init__(self, allowlist: MediaAllowlist) -> None:
        self._allowlist = allowlist
        self._remaining_s = limits.MAX_FETCH_S
        self._remaining_bytes = limits.MAX_FILE_BYTES
        self._content_by_url: dict[str, bytes] = {}  # each source is read twice: for its header, then for its pixels

    def read(self, source: MediaSource) -> bytes | Image.Image:
        content = self.locate(source)
        try:
            return content.read_bytes() if isinstance(content, Path) else content
        except OSError as error:
            raise MediaError(f"cannot be read ({error.strerror})", source.param) from None

    def locate(self, source: MediaSource) -> bytes | Path | Image.Image:
        """Like `read`, but return the path of a local file instead of its bytes."""
        content, param = source.content, source.param
        if isinstance(content, Path):
            return _validate_file(content, param, None)
        if not isinstance(content, Location):
            return content
        if content.kind == "path":
            return self._resolve_allowed_path(content.value, param)
        if content.value.lower().startswith("file://"):
            return self._resolve_allowed_path(unquote(content.value[len("file://") :]), param)
        if content.value not in self._content_by_url:
            self._content_by_url[content.value] = self._fetch(content.value, param)
        return self._content_by_url[content.value]

    def _resolve_allowed_path(self, name: str, param: str) -> Path:
        if (root := self._allowlist.root) is None:
            raise MediaError(
                "paths are disabled; send the file as a data URL, or start the server with --media-root", param
            )
        try:
            path = (root / name).resolve()
        except OSError, ValueError, RuntimeError:
            raise MediaError("is not a valid path", param) from None
        if not path.is_relative_to(root):
            raise MediaError("resolves to a path outside the server's media root", param)
        return _validate_file(path, param, limits.MAX_FILE_BYTES)

    def _fetch(self, url: str, param: str) -> bytes:
        if not self._allowlist.hosts:
            raise MediaError(
                "URLs are disabled; send the file as a data URL, or start the server with --media-host", param
            )
        import httpx2

        start_time = time.monotonic()
        try:
            # asyncio provides an overall timeout. With only a read timeout, a slow server could send bytes forever.
            return asyncio.run(asyncio.wait_for(self._download(httpx2.URL(url), param), self._remaining_s))
        except TimeoutError:
            raise MediaError(f"could not be fetched within {limits.MAX_FETCH_S:.0f} s", param) from None
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            raise MediaError(f"could not be fetched ({type(error).__name__})", param) from None
        finally:
            self._remaining_s -= time.monotonic() - start_time

    async def _download(self, url: httpx2.URL, param: str) -> bytes:
        import httpx2

        async with httpx2.AsyncClient(headers={"Accept-Encoding": "identity"}, timeout=None) as client:
            for _ in range(MAX_REDIRECTS + 1):
                if not self._is_allowed_url(url):
                    raise MediaError("points or redirects to a host that --media-host does not allow", param)
                async with client.stream("GET", url) as response:
                    if response.next_request is not None:
                        url = response.next_request.url
                        continue
                    if response.status_code != 200:
                        raise MediaError(f"could not be fetched (HTTP {response.status_code})", param)
                    chunks = []
                    async for chunk in response.aiter_raw():
                        self._remaining_bytes -= len(chunk)
                        if self._remaining_bytes < 0:
                            message = f"brings the request's downloads to over {limits.MAX_FILE_BYTES} bytes"
                            raise MediaError(message, param)
                        chunks.append(chunk)
                    return b"".join(chunks)
        raise MediaError(f"redirects more than {MAX_REDIRECTS} times", param)

    def _is_allowed_url(self, url: httpx2.URL) -> bool:
        default_port = {"http": 80, "https": 443}.get(url.scheme)
        if default_port is None:
            return False
        target = url.host, url.port or default_port
        return any((name, port or default_port) == target for name, port in self._allowlist.hosts)


def _validate_file(path: Path, param: str, max_bytes: int | None) -> Path:
    try:
        if not path.is_file():  # reading a pipe or a device could block forever
            raise MediaError(f"there is no file named {path.name}", param)
        if max_bytes is not None and path.stat().st_size > max_bytes:
            raise MediaError(f"is larger than {max_bytes} bytes", param)
        return path
    except OSError as error:
        raise MediaError(f"cannot be read ({error.strerror})", param) from None
