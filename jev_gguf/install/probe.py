"""Probe a llama.cpp build in a child process, so that a crash is reported and does not abort setup.

The child calls the libraries through ctypes, since jev_gguf.llama needs packages that may not be installed yet.
"""

import ctypes
import importlib
import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jev_gguf.llama.builds import REQUIREMENT, VISIBLE_DEVICES_VARIABLES, describe_ggml_mismatch, should_use_gpu

DISCRETE_GPU, INTEGRATED_GPU = 1, 2  # enum ggml_backend_dev_type
_TIMEOUT_S = 120  # a driver can take many seconds to initialize each GPU


@dataclass(frozen=True)
class ProbeResult:
    error: str = ""  # completes the sentence "the build ...", such as "is missing"; empty if the build is usable
    gpu_names: tuple[str, ...] = ()
    is_loadable: bool = True
    has_discrete_gpu: bool = False


def probe_build(package_directory: Path) -> ProbeResult:
    """Load and run the build in `package_directory`, a llama_cpp directory that is installed or only extracted."""
    init_path = package_directory / "__init__.py"
    release = re.findall(r"__version__ = ['\"](.*)['\"]", init_path.read_text("utf-8") if init_path.exists() else "")
    if release != [REQUIREMENT.partition("==")[2]]:
        return ProbeResult(f"is release {release[0] if release else 'unknown'}, and jev-gguf needs {REQUIREMENT}")
    try:
        child = run_module_subprocess(__name__, package_directory, _TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return ProbeResult(f"does not load within {_TIMEOUT_S} s")
    if child.returncode < 0:
        return ProbeResult(f"crashes ({signal.strsignal(-child.returncode)})")
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode:#x}"
        reason = re.sub(r"^\w+Error: (Failed to load shared library '.*?': )?", "", last_line)
        return ProbeResult(f"does not load ({reason})", is_loadable=False)
    version, commit, discrete_names, integrated_names = json.loads(child.stdout.splitlines()[-1])
    gpu_names = (*discrete_names, *filter(should_use_gpu, integrated_names))
    return ProbeResult(describe_ggml_mismatch(version, commit), gpu_names, has_discrete_gpu=bool(discrete_names))


def run_module_subprocess(module: str, package_directory: Path, timeout_s: float) -> subprocess.CompletedProcess[str]:
    # These variables select GPUs or libraries for the current shell, and must not affect the result for this build.
    ignored_variables = (*VISIBLE_DEVICES_VARIABLES, "LLAMA_CPP_LIB_PATH")
    return subprocess.run(
        [sys.executable, "-m", module, package_directory.absolute()],
        cwd=Path(__file__).parents[2],
        env={name: value for name, value in os.environ.items() if name not in ignored_variables},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout_s,
    )


class GgmlParams(ctypes.Structure):
    """ggml.h's ggml_init_params."""

    _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class NativeLibraries:
    def __init__(self, package_directory: Path) -> None:
        sys.path.insert(0, str(package_directory.parent))
        importlib.import_module("llama_cpp.mtmd_cpp")  # binds every function, and registers Windows DLL directories
        # Load each DLL separately, since Windows does not search a library's dependencies for a symbol.
        patterns = ["libllama.so", "libllama.dylib", "*llama.dll", "*ggml.dll", "*ggml-base.dll", "*ggml-cpu.dll"]
        self._libraries = [
            ctypes.CDLL(str(path)) for pattern in patterns for path in package_directory.glob(f"lib/{pattern}")
        ]
        if not self._libraries:
            raise OSError("it has no libllama")

    def call(self, name: str, result_type: Any, *arguments: Any) -> Any:
        """Call a C function. Integers are passed as 64 bits, which works for pointers, sizes and enums."""
        library = next((library for library in self._libraries if hasattr(library, name)), self._libraries[0])
        function = getattr(library, name)
        function.restype = result_type
        return function(*(ctypes.c_int64(value) if isinstance(value, int) else value for value in arguments))

    def list_devices(self, device_type: int) -> list[int]:
        device_count = self.call("ggml_backend_dev_count", ctypes.c_size_t)
        devices = [self.call("ggml_backend_dev_get", ctypes.c_void_p, index) for index in range(device_count)]
        return [device for device in devices if self.call("ggml_backend_dev_type", ctypes.c_int, device) == device_type]

    def list_device_names(self, device_type: int) -> list[str]:
        devices = self.list_devices(device_type)
        return [self.call("ggml_backend_dev_description", ctypes.c_char_p, device).decode() for device in devices]


def _inspect_build(package_directory: Path) -> tuple[str, str, list[str], list[str]]:
    libraries = NativeLibraries(package_directory)
    call, pointer = libraries.call, ctypes.c_void_p
    version, commit = (call(name, ctypes.c_char_p).decode() for name in ("ggml_version", "ggml_commit"))
    call("llama_backend_init", None)
    discrete_names = libraries.list_device_names(DISCRETE_GPU)
    integrated_names = libraries.list_device_names(INTEGRATED_GPU)
    # Run one matmul, so that a build for a newer CPU raises SIGILL during the probe.
    context = call("ggml_init", pointer, GgmlParams(2**20))
    matrix = call("ggml_set_zero", pointer, call("ggml_new_tensor_2d", pointer, context, 0, 64, 64))
    graph = call("ggml_new_graph", pointer, context)
    call("ggml_build_forward_expand", None, graph, call("ggml_mul_mat", pointer, context, matrix, matrix))
    call("ggml_graph_compute_with_ctx", ctypes.c_int, context, graph, 1)
    return version, commit, discrete_names, integrated_names


if __name__ == "__main__":
    print("\n" + json.dumps(_inspect_build(Path(sys.argv[1]))))
