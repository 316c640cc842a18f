"""Parses and runs llama-swap.yaml the way llama-swap v277 does. llama-swap itself is not run."""

import json
import os
import re
import shlex
import signal
import subprocess
import sysconfig
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urljoin

import httpx2
import jsonschema
import pytest
import yaml
from typesafe_sdk import Noul, TypeSafeClient

from jev_gguf.cli import serve
from jev_gguf.conversion import parse_quant_name
from jev_gguf.models import catalog, names
from tests.helpers import NOUL, REPOSITORY_ROOT, find_free_port, generate_text, wait_until
from tests.models.hub import MockHub

CONFIG = yaml.safe_load((REPOSITORY_ROOT / "llama-swap.yaml").read_text())
MODELS = CONFIG["models"]


def expand_macros(text, port):
    for name, value in [*reversed(CONFIG["macros"].items()), ("PORT", port)]:
        text = text.replace(f"${{{name}}}", str(value))
    assert "${" not in text
    return text


def test_config_matches_llama_swap_schema(shared_directory):
    schema = json.loads((shared_directory / "spec/llama-swap.schema.json").read_text())
    # The published schema accepts misspelled options.
    schema["additionalProperties"] = False
    schema["properties"]["models"]["additionalProperties"]["additionalProperties"] = False
    jsonschema.Draft7Validator(schema).validate(CONFIG)


def test_config_has_valid_commands_and_unique_names():
    served_variants = set()
    for entry in MODELS.values():
        program, *arguments = shlex.split(expand_macros(entry["cmd"], 5800))
        if program == "jev-gguf":
            assert arguments[0] == "serve"
            flags = serve.command.make_context("serve", arguments[1:]).params
            assert expand_macros(entry["proxy"], 5800) == f"http://{flags['host']}:{flags['port']}"
            if not (flags["model_flag"] or "").endswith(".gguf"):
                parse_quant_name(flags["quant"])
                served_variants.add(names.parse_name(flags["model"]))
    assert served_variants == set(catalog.VARIANTS)
    all_names = [*MODELS, *(alias for entry in MODELS.values() for alias in entry["aliases"])]
    assert len(all_names) == len(set(all_names))
    assert set(CONFIG["routing"]["router"]["settings"]["groups"]["two-cards"]["members"]) <= set(MODELS)


@contextmanager
def emulate_llama_swap(model, upstream_url):
    """Emulate llama-swap's proxy: route /upstream/NAME by path, and /v1/systemone by the JSON body's `model`."""
    prefix = f"/upstream/{model}"

    class Handler(BaseHTTPRequestHandler):
        def forward_request(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            model_names = (model, *MODELS[model]["aliases"])
            matches_model = self.path == "/v1/systemone" and json.loads(body)["model"] in model_names
            if not matches_model and not self.path.startswith(f"{prefix}/"):
                return self.send_error(404)
            response = client.request(
                self.command, self.path.removeprefix(prefix), headers=self.headers.items(), content=body
            )
            self.send_response_only(response.status_code)
            for name, value in response.headers.items():
                self.send_header(name, value)
            self.end_headers()
            return self.wfile.write(response.content)

        do_GET = do_POST = forward_request

    with (
        httpx2.Client(base_url=upstream_url, timeout=120, trust_env=False) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy,
    ):
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


@pytest.fixture
def hub(model_dir):
    hub = MockHub()
    model, projector = sorted(model_dir.glob("*.gguf"), key=lambda path: "mmproj" in path.name)
    files = {"OneJev1.6-0.8B.Q8_0.gguf": model.read_bytes(), "OneJev1.6-0.8B.mmproj-f16.gguf": projector.read_bytes()}
    # llama.cpp ignores data after the last tensor. The padding makes the download long enough to report progress.
    files["OneJev1.6-0.8B.Q8_0.gguf"] += bytes(24 * 2**20)
    hub.pause_offset, hub.should_finish_after_pause = 12 * 2**20, True
    hub.publish(catalog.DEFAULT_VARIANT.gguf_repo, files)
    yield hub
    hub.shut_down()


@pytest.mark.skipif(os.name == "nt", reason="uses process groups")
@pytest.mark.slow
def test_config_entry_reports_download_serves_by_name_and_prefix_and_stops(hub, decider, tmp_path):
    entry, port = MODELS["onejev-cpu"], find_free_port()
    upstream_url = expand_macros(entry["proxy"], port)
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "JEV_HOME": str(tmp_path / "home")}
    environment |= {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"], "JEV_THREADS": "1"}
    environment |= {"HF_TOKEN": "", "HF_HUB_OFFLINE": "0"} | dict(line.split("=", 1) for line in entry.get("env", []))
    process = subprocess.Popen(shlex.split(expand_macros(entry["cmd"], port)), env=environment, start_new_session=True)

    def get_health():
        assert process.poll() is None
        with suppress(httpx2.TransportError):
            return httpx2.get(upstream_url + entry["checkEndpoint"], trust_env=False).json()
        return {}

    try:
        loading_health = wait_until(lambda: 0 < (body := get_health()).get("progress", 0) < 1 and body)
        assert loading_health["message"].startswith("Downloading OneJev1.6-0.8B.Q8_0.gguf")
        hub.resume_event.set()
        wait_until(lambda: get_health().get("status") == "ok", CONFIG["healthCheckTimeout"])
        with emulate_llama_swap("onejev-cpu", upstream_url) as proxy_url, httpx2.Client(trust_env=False) as http_client:
            body = {"model": "jev-cpu", "state": generate_text(1, 100), "questions": NOUL}
            uncached, cached = (http_client.post(f"{proxy_url}/v1/systemone", json=body).json() for _ in range(2))
            # The fields that llama-swap's activity page displays.
            num_tokens = uncached["usage"]["input_tokens"]
            assert uncached["timings"]["prompt_n"] + uncached["timings"]["cache_n"] == num_tokens
            assert uncached["timings"]["prompt_n"] >= 100
            assert uncached["timings"]["prompt_per_second"] > 0 == uncached["timings"]["predicted_n"]
            assert cached["usage"]["input_tokens_details"]["cached_tokens"] == num_tokens
            assert cached["timings"]["cache_n"] == num_tokens

            base_url = f"{proxy_url}/upstream/onejev-cpu"
            with TypeSafeClient(base_url=base_url, api_key="any", timeout=120) as client:
                result = client.system_one(
                    state="A swatch.", questions={"q": Noul(instructions=NOUL["q"]["instructions"])}
                )
            assert result.answers["q"].noul == pytest.approx(decider.decide("A swatch.", NOUL)["answers"]["q"]["noul"])
            assert http_client.get(f"{base_url}/v1/models").json()["data"][0]["id"] == "OneJev1.6-0.8B"
            for page_url in (f"{base_url}/", f"{base_url}/docs"):
                links = re.findall(r"""(?:href=|src=|url: )["']([^"'#]+)""", http_client.get(page_url).text)
                local_urls = [urljoin(page_url, link) for link in links if not link.startswith(("https:", "data:"))]
                assert local_urls
                assert {url: http_client.get(url).status_code for url in local_urls} == dict.fromkeys(local_urls, 200)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
