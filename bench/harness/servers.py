"""The servers under test: a new process for each measurement, or a server that is already running."""

import contextlib
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx2
import psutil

from bench.harness.workloads import Body

STARTUP_TIMEOUT_S = 600
_COMPUTED_TOKENS_PATTERN = re.compile(r"^(?:llamacpp:prompt_tokens|jev_tokens_computed)_total\S* (\S+)", re.MULTILINE)
_COUNTER_PATTERN = re.compile(r"^jev_(\w+)_total\S* (\S+)", re.MULTILINE)


@dataclass
class RunningServer:
    url: str
    client: httpx2.Client
    pid: int | None = None  # None if the server was already running
    startup_s: float | None = None  # from the start of the process until /health returns 200

    def post_decision(self, body: Body) -> Any:
        return self.client.post("/v1/systemone", json=body).raise_for_status().json()

    def get_tokens_computed(self) -> float | None:
        counts = _COMPUTED_TOKENS_PATTERN.findall(self.client.get("/metrics").text)
        return sum(map(float, counts)) if counts else None

    def get_counters(self) -> dict[str, float]:
        """Return jev-gguf's counters, keyed by name without `jev_` and `_total`. Empty for other servers."""
        counters = dict[str, float]()
        for name, value in _COUNTER_PATTERN.findall(self.client.get("/metrics").text):
            counters[name] = counters.get(name, 0) + float(value)
        return counters

    def get_peak_rss(self) -> int | None:
        """Return the peak RSS in bytes, including memory-mapped weights. Available on Linux only."""
        with contextlib.suppress(OSError):
            if match := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text()):
                return int(match[1]) * 1024
        return None

    def get_rss(self) -> int:
        return int(psutil.Process(self.pid).memory_info().rss)


@dataclass(frozen=True)
class ServerConfig:
    """Either a `command`, in which {port} is replaced by the port to listen on, or the `url` of a running server."""

    name: str
    command: Sequence[str] = ()
    url: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)

    @contextlib.contextmanager
    def start(self) -> Iterator[RunningServer]:
        port = find_free_port()
        url = self.url or f"http://127.0.0.1:{port}"
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
        with httpx2.Client(base_url=url, timeout=3600, limits=limits, trust_env=False) as client:
            if self.url:
                yield RunningServer(url, client)
                return
            with tempfile.TemporaryFile("w+") as log:
                start_time = time.perf_counter()
                command = [argument.replace("{port}", str(port)) for argument in self.command]
                process = subprocess.Popen(command, env={**os.environ, **self.environment}, stdout=log, stderr=log)
                try:
                    while not _is_healthy(client):
                        if process.poll() is not None or time.perf_counter() - start_time > STARTUP_TIMEOUT_S:
                            log.seek(0)
                            raise RuntimeError(f"{self.name} did not start:\n{log.read()[-2000:]}")
                        time.sleep(0.025)
                    yield RunningServer(url, client, process.pid, time.perf_counter() - start_time)
                finally:
                    process.kill()
                    process.wait()


def configure_jev_server(model: Path, *flags: str) -> ServerConfig:
    return ServerConfig("jev-gguf", [sys.executable, "-m", "jev_gguf", "serve", str(model), "--port", "{port}", *flags])


def configure_llama_server(
    program: str, model: Path, mmproj: Path | None, slot_count: int, *flags: str
) -> ServerConfig:
    command = [program, "-m", str(model), "--port", "{port}", "--metrics", "-np", str(slot_count), *flags]
    if mmproj:
        command += ["--mmproj", str(mmproj), "--image-min-tokens", "64"]
    return ServerConfig(f"llama-server -np {slot_count}", command)


def configure_baseline_servers(commands: Sequence[str], urls: Sequence[str]) -> list[ServerConfig]:
    launched_servers = [ServerConfig(f"command {i + 1}", shlex.split(command)) for i, command in enumerate(commands)]
    return launched_servers + [ServerConfig(url, url=url) for url in urls]


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _is_healthy(client: httpx2.Client) -> bool:
    try:
        return client.get("/health").status_code == 200
    except httpx2.TransportError:
        return False
