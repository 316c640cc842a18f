"""deploy/nginx.conf in real nginx, in front of two servers on loopback."""

import os
import shutil
import subprocess
from contextlib import suppress

import httpx2
import pytest

from jev_gguf.schema import limits
from tests.helpers import NOUL, REPOSITORY_ROOT, find_free_port, run_server, wait_until
from tests.workers.load import assert_no_request_is_lost, kill_with_requests_in_flight

NGINX = shutil.which("nginx", path=f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin")
CONFIG = (REPOSITORY_ROOT / "deploy/nginx.conf").read_text()


def start_nginx(directory, port, servers):
    """Run deploy/nginx.conf with its ports replaced, inside a minimal main configuration that does not need root."""
    site_config = CONFIG.replace("127.0.0.1:8080", f"127.0.0.1:{port}")
    for placeholder, server in zip(("127.0.0.1:8081", "127.0.0.1:8082"), servers, strict=True):
        site_config = site_config.replace(placeholder, server.url.removeprefix("http://"))
    temp_paths = " ".join(f"{name}_temp_path {name};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main_config = "daemon off; master_process off; pid nginx.pid; error_log error.log; events {}"
    (directory / "nginx.conf").write_text(f"{main_config}\nhttp {{ access_log off; {temp_paths}\n{site_config}\n}}")
    return subprocess.Popen([NGINX, "-p", directory, "-c", "nginx.conf", "-e", "error.log"])


def test_nginx_body_limit_matches_server_limit():
    assert f"client_max_body_size {limits.MAX_BODY_BYTES // 2**20}m;" in CONFIG


@pytest.mark.skipif(NGINX is None, reason="nginx is not installed (apt-get install nginx-light)")
@pytest.mark.slow
def test_nginx_loses_no_request_when_server_is_killed_under_load(model_dir, server, decider, tmp_path):
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"

    def is_healthy():
        assert nginx.poll() is None, (tmp_path / "error.log").read_text()
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{url}/health", trust_env=False).status_code == 200

    with (
        run_server(model_dir, "--threads", 1) as target_server,
        start_nginx(tmp_path, port, [target_server, server]) as nginx,
    ):
        try:
            wait_until(is_healthy)
            assert_no_request_is_lost(
                url, decider, lambda: kill_with_requests_in_flight(target_server.process.pid, nginx.pid)
            )
            large_body = {"state": "", "questions": NOUL, "ignored": "x" * 2**22}
            assert httpx2.post(f"{url}/v1/systemone", json=large_body, timeout=120, trust_env=False).status_code == 200
        finally:
            nginx.terminate()
    assert target_server.url.removeprefix("http://") in (tmp_path / "error.log").read_text()
