"""URLs and paths in requests, tested against a temporary directory and loopback servers."""

import contextlib
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from jev_gguf import Decider, JevError, RequestError
from jev_gguf.media.sources import MediaAllowlist, MediaReader
from jev_gguf.schema import limits
from jev_gguf.schema.request import Location, MediaSource
from jev_gguf.settings import Settings
from tests.helpers import NOUL, encode_image, make_test_image

PNG = encode_image(make_test_image(1))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        route, _, target = self.path.partition("?")
        self.send_response({"/to": 302, "/loop": 302, "/missing": 404}.get(route, 200))
        self.send_header("Location", target or "/loop")
        self.end_headers()
        with contextlib.suppress(OSError):
            for _ in range(100 if route == "/slow" else 0):
                self.wfile.write(b"x")
                time.sleep(0.05)
            self.wfile.write(PNG)

    def log_message(self, *_):
        pass


@pytest.fixture
def http_servers():
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for server in servers:
        server.request_count, server.host = 0, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root-sibling").mkdir()
    for name in ("root/a.png", "outside.png", "root-sibling/a.png"):
        (tmp_path / name).write_bytes(PNG)
    (tmp_path / "root/link.png").symlink_to(tmp_path / "outside.png")
    os.mkfifo(tmp_path / "root/pipe.png")
    return tmp_path / "root"


def read_source(kind, value, **settings):
    allowlist = MediaAllowlist.from_settings(Settings(**settings))
    return MediaReader(allowlist).read(MediaSource("image", Location(kind, value)))


def test_urls_and_paths_are_disabled_by_default(decider, http_servers, root):
    url, path = f"http://{http_servers[0].host}/a.png", str(root / "a.png")
    for image, flag in ((url, "--media-host"), (path, "--media-root"), (f"file://{path}", "--media-root")):
        with pytest.raises(RequestError, match=flag):
            decider.decide("", NOUL, images=[image])
    assert http_servers[0].request_count == 0


def test_allowed_urls_and_paths_match_inline_bytes(model_dir, http_servers, root):
    site = f"http://{http_servers[0].host}"
    images = [
        PNG,
        "a.png",
        {"path": str(root / "a.png")},
        f"file://{root}/a.png",
        f"{site}/a",
        {"url": f"{site}/to?/a"},
    ]
    with Decider(model_dir, threads=1, media_root=root, media_hosts=(http_servers[0].host,)) as decider:
        assert len({decider.decide("", NOUL, images=[image])["answers"]["q"]["noul"] for image in images}) == 1


@pytest.mark.parametrize("name", ["../outside.png", "link.png", "../root-sibling/a.png", "{root}/../outside.png"])
def test_path_outside_media_root_is_rejected(root, name):
    with pytest.raises(RequestError, match="outside the server's media root"):
        read_source("path", name.format(root=root), media_root=root)


@pytest.mark.parametrize("name", ["pipe.png", "absent.png", ".", "a\0.png", "a" * 5000])
def test_path_must_be_regular_file(root, name):
    with pytest.raises(RequestError):
        read_source("path", name, media_root=root)


@pytest.mark.parametrize(
    "url",
    [
        "http://{disallowed}/a",
        "http://{allowed}/to?http://{disallowed}/a",
        "http://{allowed}@{disallowed}/a",
        "ftp://{allowed}/a",
    ],
)
def test_url_outside_host_allowlist_is_rejected(http_servers, url):
    with pytest.raises(RequestError, match="does not allow"):
        read_source(
            "url",
            url.format(allowed=http_servers[0].host, disallowed=http_servers[1].host),
            media_hosts=(http_servers[0].host,),
        )
    assert http_servers[1].request_count == 0


def test_host_without_port_allows_only_default_port(http_servers):
    with pytest.raises(RequestError, match="does not allow"):
        read_source("url", f"http://{http_servers[0].host}/a", media_hosts=("127.0.0.1",))


@pytest.mark.parametrize(
    ("route", "limit_overrides", "message"),
    [
        ("/missing", {}, "HTTP 404"),
        ("/loop", {}, "redirects more than"),
        ("/slow", {"MAX_FETCH_S": 0.3}, "within"),
        ("/a", {"MAX_FILE_BYTES": 100}, "over 100 bytes"),
    ],
)
def test_download_enforces_limits(http_servers, monkeypatch, route, limit_overrides, message):
    for name, value in limit_overrides.items():
        monkeypatch.setattr(limits, name, value)
    with pytest.raises(RequestError, match=message):
        read_source("url", f"http://{http_servers[0].host}{route}", media_hosts=(http_servers[0].host,))


@pytest.mark.parametrize("host", ["*", "https://files.test", "files.test/path", "files.test:port"])
def test_allowlist_rejects_invalid_host(host):
    with pytest.raises(JevError, match="one exact name"):
        MediaAllowlist.from_settings(Settings(media_hosts=(host,)))
