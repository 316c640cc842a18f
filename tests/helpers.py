"""Test helpers: server and CLI subprocesses, and small generated media."""

import base64
import contextlib
import dataclasses
import io
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2
from PIL import Image

COMMAND = [sys.executable, "-m", "jev_gguf"]
REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
DATA_DIRECTORY = REPOSITORY_ROOT / "tests/data"
EDGE_CASE_DIRECTORY = DATA_DIRECTORY / "edge_cases"
NOUL = {"q": {"type": "noul", "instructions": "Is it so?"}}
# For `run_server(setup_code=...)`: pins the cost model, so padding and caching do not depend on this machine's speed.
ASSUMED_COSTS_SETUP = """
from bench.speed.forward_passes import patch_costs
from jev_gguf.inference.engine_factory import ASSUMED_COSTS
patch_costs(ASSUMED_COSTS).start()
"""
WORDS = "door open shut parcel late refund card screen blue login week order help twice".split()  # noqa: SIM905


@dataclasses.dataclass
class Server:
    url: str
    client: httpx2.Client
    process: subprocess.Popen
    log_path: Path

    def read_log(self):
        return self.log_path.read_text()

    def post_decision(self, body, **query):
        response = self.client.post("/v1/systemone", json=body, params=query)
        assert response.status_code == 200, response.text
        return strip_volatile_fields(response.json())

    def get_metric(self, name):
        lines = self.client.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.split("{")[0].split()[0] == name)


def strip_volatile_fields(result):
    """Remove the response fields that depend on the cache and the clock."""
    del result["timings"], result["usage"]["input_tokens_details"]
    return result


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def build_environment(env):
    return os.environ | {key: str(value) for key, value in (env or {}).items()}


def run_cli(*args, env=None, **options):
    command = [*COMMAND, *map(str, args)]
    return subprocess.run(command, env=build_environment(env), capture_output=True, text=True, timeout=600, **options)


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within timeout_s={timeout_s}"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def run_server(*args, env=None, wait_until_ready=True, setup_code=None):
    """Run `jev-gguf serve` on a free loopback port. `setup_code` is Python source that the process executes first."""
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.NamedTemporaryFile(suffix=".log") as log_file,
        httpx2.Client(base_url=url, timeout=300, trust_env=False) as client,
    ):
        program = [sys.executable, "-c", f"{setup_code}\nimport jev_gguf.__main__"] if setup_code else COMMAND
        command = [*program, "serve", *map(str, args), "--port", str(port)]
        process = subprocess.Popen(command, env=build_environment(env), stdout=log_file, stderr=log_file)
        server = Server(url, client, process, Path(log_file.name))

        def is_healthy():
            assert process.poll() is None, server.read_log()
            with contextlib.suppress(httpx2.TransportError):
                return client.get("/health").status_code == 200

        try:
            if wait_until_ready:
                wait_until(is_healthy, 600)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(15)
            finally:
                process.kill()


def generate_text(seed, word_count):
    return " ".join(random.Random(seed).choices(WORDS, k=word_count))


def make_test_image(seed, size=(96, 64)):
    """Return an image of smooth noise, different for each seed."""
    return Image.frombytes("RGB", (6, 4), random.Random(seed).randbytes(72)).resize(size, Image.Resampling.BICUBIC)


def encode_image(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def make_data_url(content, media_type="image/png"):
    data = content if isinstance(content, bytes) else encode_image(content)
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def get_probabilities(result):
    """Return every probability in a /v1/systemone response, in order."""
    probabilities = []
    for answer in result["answers"].values():
        if "noul" in answer:
            probabilities += [answer["noul"], 1 - answer["noul"]]
        else:
            probabilities += answer["probabilities"].values()
    return probabilities
