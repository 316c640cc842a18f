"""Cross-origin requests, and the llama-server flag aliases."""

import json

import click
import pytest

from jev_gguf.cli import serve as serve_command
from tests.helpers import NOUL, run_server

PAGE_ORIGIN = "http://localhost:5173"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-typesafe-sdk"}


def test_cors_allows_no_origin_by_default(server):
    response = server.client.options("/v1/systemone", headers={"Origin": PAGE_ORIGIN, **PREFLIGHT})
    assert "access-control-allow-origin" not in response.headers


def post_from_browser(server, headers, path="/v1/systemone"):
    body = json.dumps({"state": "", "questions": NOUL})
    return server.client.post(path, content=body, headers={"Host": "jev:8080"} | headers)


@pytest.mark.parametrize("path", ["/v1/systemone", "/rerank", "/tokenize"])
@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": PAGE_ORIGIN, "Sec-Fetch-Site": "cross-site", "Content-Type": "text/plain"},
        {"Origin": PAGE_ORIGIN, "Sec-Fetch-Site": "same-site", "Content-Type": "text/plain"},  # another port
        # A proxy allowed the preflight.
        {"Origin": PAGE_ORIGIN, "Sec-Fetch-Site": "cross-site", "Content-Type": "application/json"},
        {"Origin": PAGE_ORIGIN, "Content-Type": "text/plain; application/json"},
        {"Origin": PAGE_ORIGIN, "Content-Type": "application/x-www-form-urlencoded"},
        {"Origin": PAGE_ORIGIN, "Content-Type": "multipart/form-data; boundary=a"},
        {"Origin": "http://jev:8081"},
        {"Origin": "null"},
    ],
)
def test_origin_check_rejects_cross_origin_post(server, headers, path):
    response = post_from_browser(server, headers, path)
    assert (response.status_code, response.json()["error"]["code"]) == (403, "origin_not_allowed")


@pytest.mark.parametrize(
    "headers",
    [
        {"Content-Type": "application/x-www-form-urlencoded"},  # curl's default
        {"Origin": "http://jev:8080"},
        {"Origin": "https://proxy", "Sec-Fetch-Site": "same-origin"},
        {"Origin": "chrome-extension://a", "Sec-Fetch-Site": "none"},
        {"Origin": "http://proxy", "X-Forwarded-Host": "proxy"},
        {"Origin": "http://proxy", "Content-Type": "application/json"},
        {"Origin": "http://proxy", "X-Requested-With": "playground"},
    ],
)
def test_origin_check_accepts_non_browser_same_origin_and_proxied_posts(server, headers):
    assert post_from_browser(server, headers).status_code == 200


def test_origin_check_accepts_cross_site_playground_navigation(server):
    assert server.client.get("/", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 200


@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu"])
def test_allowed_origin_can_post_and_read_errors(llama_dir, devices):
    flags = ("-m", llama_dir, "-c", 1024, "-ngl", 0, "--threads", 1, "--devices", devices, "--api-key", "k")
    with run_server(*flags, "--allow-origin", f"{PAGE_ORIGIN}/") as server:
        client, browser_headers = server.client, {"Origin": PAGE_ORIGIN, "Sec-Fetch-Site": "cross-site"}
        assert client.options("/v1/systemone", headers=browser_headers | PREFLIGHT).status_code == 200
        assert client.options("/v1/systemone", headers={"Origin": "http://other"} | PREFLIGHT).status_code == 400
        for key, status in (("k", 200), ("wrong", 401)):
            response = client.post(
                "/v1/systemone", json={"state": "", "questions": NOUL}, headers=browser_headers | {"x-api-key": key}
            )
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, PAGE_ORIGIN)
            assert "x-typesafe-request-id" in response.headers["access-control-expose-headers"]
        assert post_from_browser(server, {"Origin": "http://other", "x-api-key": "k"}).status_code == 403
        assert client.get("/v1/limits", headers={"x-api-key": "k"}).json()["max_input_tokens"] == 1024


def parse_serve_flags(*arguments):
    return serve_command.command.make_context("serve", list(arguments)).params


@pytest.mark.parametrize(
    ("arguments", "name", "value"),
    [
        (("-ngl", "99"), "gpu_layers", 99),
        (("--n-gpu-layers", "all"), "gpu_layers", 999),
        (("-ngl", "-1"), "gpu_layers", None),
        (("--ctx-size", "4096"), "context", 4096),
        (("-c", "0"), "context", None),
        (("--allow-origin", "HTTPS://Example.com:443/"), "origins", ("https://example.com",)),
    ],
)
def test_serve_parses_flag_aliases_and_normalizes_values(arguments, name, value):
    assert parse_serve_flags(*arguments)[name] == value


@pytest.mark.parametrize(
    "origin", ["example.com", "localhost:5173", "https://example.com/app", "https://*.example.com"]
)
def test_allow_origin_rejects_invalid_origin(origin):
    with pytest.raises(click.BadParameter, match="not an origin"):
        parse_serve_flags("--allow-origin", origin)
