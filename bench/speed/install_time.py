"""Installation time: `python -m bench.speed.install_time`. It clones HEAD, so commit first. Linux and macOS.

It compiles llama-cpp-python with no cache, serves that wheel from a loopback package index, and then measures the time
from a fresh clone to the first response.
"""

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import click

from bench.harness.servers import ServerConfig, find_free_port
from bench.harness.workloads import WARM_UP_REQUEST
from jev_gguf.models.catalog import FALLBACK_MODEL

REPOSITORY_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class BuildResult:
    wheel: Path
    seconds: float
    cpu_seconds: float


def clone_repository(directory: Path) -> Path:
    subprocess.run(["git", "clone", "--quiet", REPOSITORY_ROOT, directory], check=True)
    return directory


def build_llama_wheel(directory: Path) -> BuildResult:
    """Run the llama.cpp step of `make install`, including downloads. An unreachable wheel index forces a compile."""
    checkout, pip_cache = clone_repository(directory / "checkout"), directory / "cache"
    subprocess.run(["make", "--silent", ".venv/bin/pip"], cwd=checkout, check=True)
    make_commands = subprocess.check_output(
        ["make", "--dry-run", "--no-print-directory", "install"], cwd=checkout, text=True
    )
    environment = os.environ | {
        "PIP_CACHE_DIR": str(pip_cache),
        "CCACHE_DISABLE": "1",
        "JEV_ENGINE_INDEX": f"http://127.0.0.1:{find_free_port()}",
    }
    start_time, cpu_s_before = time.perf_counter(), _get_children_cpu_seconds()
    subprocess.run(
        make_commands.splitlines()[0], shell=True, cwd=checkout, env=environment, check=True, stdout=subprocess.DEVNULL
    )
    return BuildResult(
        next(pip_cache.glob("wheels/**/*.whl")),
        time.perf_counter() - start_time,
        _get_children_cpu_seconds() - cpu_s_before,
    )


def _get_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@contextlib.contextmanager
def serve_wheel_index(wheel: Path, directory: Path) -> Iterator[str]:
    (project := directory / "cpu" / "llama-cpp-python").mkdir(parents=True)
    (project / wheel.name).symlink_to(wheel)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=str(directory))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def time_first_response(wheel: Path, directory: Path) -> float:
    """Return the seconds from `git clone` to the first response, with a warm pip cache and `FALLBACK_MODEL` cached."""
    # Run the two steps of `make serve` directly, so that the server is a child process and can be killed.
    checkout = directory / "checkout"
    serve_command = f"{checkout}/.venv/bin/jev-gguf serve {FALLBACK_MODEL} --port {{port}}"
    command = ["sh", "-c", f"make -C {checkout} install && exec {serve_command}"]
    with serve_wheel_index(wheel, directory / "index") as index_url:
        start_time = time.perf_counter()
        clone_repository(checkout)
        with ServerConfig("a fresh clone", command, environment={"JEV_ENGINE_INDEX": index_url}).start() as server:
            server.post_decision(WARM_UP_REQUEST)
            return time.perf_counter() - start_time


@click.command(help=__doc__)
def main() -> None:
    subprocess.run([sys.executable, "-m", "jev_gguf", "pull", FALLBACK_MODEL], check=True, stdout=subprocess.DEVNULL)
    with tempfile.TemporaryDirectory() as directory:
        build_result = build_llama_wheel(Path(directory, "compile"))
        click.echo(f"Compile: {build_result.seconds:.0f} s, {build_result.cpu_seconds:.0f} s of CPU")
        first_response_s = time_first_response(build_result.wheel, Path(directory, "fresh"))
        click.echo(f"Fresh clone to first answer: {first_response_s:.0f} s")


if __name__ == "__main__":
    main()
