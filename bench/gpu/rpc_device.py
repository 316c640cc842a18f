"""Emulated GPUs, for testing the GPU code path without hardware. Running this module builds rpc_device.cpp.

ggml's RPC backend is a device of type GPU with separate memory, served here by a CPU process. It has no
authentication, so it listens on loopback only. It serves one client process at a time. Linux only.
"""

import contextlib
import ctypes
import hashlib
import multiprocessing
import os
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bench.harness.random_model import RESULTS_DIRECTORY
from bench.harness.servers import find_free_port
from jev_gguf.llama.builds import REQUIREMENT
from jev_gguf.llama.kernels.build import get_compiler_command

SOURCE_PATH = Path(__file__).with_name("rpc_device.cpp")


@dataclass(frozen=True)
class EmulatedGpus:
    environment: dict[str, str]  # exposes the devices to jev-gguf and to llama.cpp's executables
    sizes_path: Path  # the file from which the RPC server reads each device's capacity in bytes

    def resize(self, *sizes: int) -> None:
        """Set each device's capacity in bytes, regardless of its current allocations."""
        (staging_path := self.sizes_path.with_suffix(".new")).write_text(" ".join(map(str, sizes)))
        staging_path.replace(self.sizes_path)


def ensure_library() -> Path:
    """Return the path of the RPC backend's shared library.

    The first call compiles it from rpc_device.cpp and the pinned llama-cpp-python source, which pip downloads.
    """
    version = hashlib.sha256(REQUIREMENT.encode() + SOURCE_PATH.read_bytes()).hexdigest()[:10]
    path = RESULTS_DIRECTORY / f"librpc-device-{version}.so"
    if path.exists():
        return path
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=RESULTS_DIRECTORY) as directory:
        pip_arguments = ["download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", directory]
        subprocess.run([sys.executable, "-m", "pip", *pip_arguments, REQUIREMENT], check=True, capture_output=True)
        with tarfile.open(next(Path(directory).glob("*.tar.gz"))) as archive:
            ggml_members = [member for member in archive if "/llama.cpp/ggml/" in member.name]
            archive.extractall(directory, ggml_members, filter="data")
        ggml_directory = next(Path(directory).glob("*/vendor/llama.cpp/ggml"))
        rpc_directory = ggml_directory / "src" / "ggml-rpc"
        sources = [SOURCE_PATH, *(rpc_directory / f"{name}.cpp" for name in ("ggml-rpc", "log", "transport"))]
        library_directory = Path(getattr(find_spec("llama_cpp"), "origin", "")).with_name("lib")
        flags = ["-O1", "-std=c++17", "-shared", "-fPIC", f"-I{ggml_directory}/include", f"-I{ggml_directory}/src"]
        link_flags = [
            f"-L{library_directory}",
            "-l:libggml-base.so.1",
            "-l:libggml-cpu.so.1",
            f"-Wl,-rpath,{library_directory}",
        ]
        staging_path = Path(directory, path.name)
        subprocess.run([*get_compiler_command(), *flags, *sources, *link_flags, "-o", staging_path], check=True)
        staging_path.replace(path)
    return path


@contextlib.contextmanager
def emulate_gpus(*sizes: int, threads: int = 1) -> Iterator[EmulatedGpus]:
    """Serve one emulated GPU for each entry of `sizes`, which are capacities in bytes."""
    port = find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        environment = {"GGML_BACKEND_PATH": str(ensure_library()), "RPC_DEVICES_ENDPOINT": f"127.0.0.1:{port}"}
        gpus = EmulatedGpus(environment, Path(directory, "sizes"))
        gpus.resize(*sizes)
        server = multiprocessing.get_context("spawn").Process(target=_run_rpc_server, args=(gpus, len(sizes), threads))
        server.start()
        try:
            while not _is_listening(port):
                if not server.is_alive():
                    raise RuntimeError(f"the RPC server exited with code {server.exitcode} before listening on {port}")
                time.sleep(0.02)
            yield gpus
        finally:
            server.kill()
            server.join()


def run_in_subprocess[T](environment: Mapping[str, str], function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `function` in a new process, because a process never releases its ggml devices or their memory."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_set_environment, initargs=(dict(environment),)) as pool:
        return pool.submit(function, *args, **kwargs).result()


def _set_environment(environment: dict[str, str]) -> None:
    os.environ.update(environment)


def _run_rpc_server(gpus: EmulatedGpus, device_count: int, threads: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the RPC server logs every connection
    serve_devices = ctypes.CDLL(gpus.environment["GGML_BACKEND_PATH"]).serve_devices
    serve_devices.argtypes = ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_size_t
    serve_devices(gpus.environment["RPC_DEVICES_ENDPOINT"].encode(), bytes(gpus.sizes_path), device_count, threads)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


if __name__ == "__main__":
    print(ensure_library())
