"""Compile llama-cpp-python into a wheel, cached per CPU model and set of options."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import tempfile
from pathlib import Path

from jev_gguf.install import cuda
from jev_gguf.install.pip import SetupError, get_pip_command, print_status, run_pip
from jev_gguf.llama.builds import CMAKE_FLAGS, REQUIREMENT, capture_stdout

CMAKE_INCLUDE_PATH = Path(__file__).with_name("engine.cmake")
_COMPILER_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS", "CUDAFLAGS", "CUDAARCHS", "CUDAHOSTCXX")


def get_cmake_arguments(backend: str | None) -> list[str]:
    if backend != "CUDA":
        return [CMAKE_FLAGS[backend]] if backend else []
    architectures = ";".join(f"{capability}-real" for capability in cuda.find_driver().capabilities)
    return [CMAKE_FLAGS[backend], f"-DCMAKE_CUDA_ARCHITECTURES={architectures}"]


def find_required_toolkit(arguments: list[str]) -> cuda.Toolkit | None:
    """Return the CUDA toolkit to compile with, or None if the CMake `arguments` do not enable CUDA."""
    definitions = dict(re.findall(r"^-D\n?(\w+)(?::\w+)?=(.*)", "\n".join(arguments), re.MULTILINE))
    if definitions.get("GGML_CUDA", "").upper() not in ("ON", "1", "TRUE", "YES", "Y"):
        return None
    root = definitions.get("CUDAToolkit_ROOT")
    return cuda.find_toolkit(definitions.get("CMAKE_CUDA_COMPILER") or (root and f"{root}/bin/nvcc"))


def build_wheel(arguments: list[str], toolkit: cuda.Toolkit | None, scratch_directory: Path) -> Path:
    directory = _get_cache_directory(arguments, toolkit) or scratch_directory
    if wheel := next(directory.glob("*.whl"), None):
        print_status(f"Reusing the previously compiled llama.cpp wheel in {directory}.")
        return wheel
    estimated_duration = "about an hour" if toolkit else "a few minutes"
    purpose = f"with {shlex.join(arguments)}" if arguments else "for this CPU"
    print_status(f"Compiling llama.cpp {purpose}. This happens once, and takes {estimated_duration} on two cores.")
    # This directory is deleted before the wheel is probed, so that the probe cannot pass by loading a library from it.
    with tempfile.TemporaryDirectory(dir=scratch_directory) as build_directory:
        base_arguments = [f"-DCMAKE_PROJECT_INCLUDE={CMAKE_INCLUDE_PATH.as_posix()}"]
        base_arguments += cuda.prepare_toolkit(toolkit, Path(build_directory)) if toolkit else []
        run_pip(
            *("wheel", "--verbose", "--no-deps", "--no-cache-dir", "--no-binary", "llama-cpp-python"),
            *("--wheel-dir", build_directory, REQUIREMENT),
            error_message="the compile failed; it needs PyPI, a C++17 compiler, and for a GPU its toolkit",
            environment=os.environ | {"CMAKE_ARGS": shlex.join([*base_arguments, *arguments])},
        )
        wheel = next(Path(build_directory).glob("*.whl"), None)
        if not wheel:
            raise SetupError("the compile produced no wheel")
        directory.mkdir(parents=True, exist_ok=True)
        return Path(shutil.move(wheel, directory / f"{os.getpid()}.partial")).replace(directory / wheel.name)


def _get_cache_directory(arguments: list[str], toolkit: cuda.Toolkit | None) -> Path | None:
    """Return the directory that caches this build's wheel, or None if pip's cache is disabled.

    It is inside pip's cache, so `pip cache purge` clears it. pip's own key would not distinguish CPU from GPU builds.
    """
    pip_cache_directory = capture_stdout(*get_pip_command(), "cache", "dir").strip()
    if not pip_cache_directory:
        return None
    compiler_settings = [os.environ.get(name) for name in _COMPILER_VARIABLES]
    machine = platform.system(), platform.machine(), platform.libc_ver(), _read_cpu_features()
    key = repr((REQUIREMENT, arguments, toolkit, compiler_settings, machine, CMAKE_INCLUDE_PATH.read_bytes()))
    return Path(pip_cache_directory, "wheels", "jev-gguf", hashlib.sha256(key.encode()).hexdigest()[:16])


def _read_cpu_features() -> str:
    """Return the CPU feature flags, which the build depends on. Machines with different CPUs may share a cache."""
    cpuinfo = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    features = re.search(r"^(?:flags|Features)\s*:.*", cpuinfo, re.MULTILINE)
    return features[0] if features else platform.processor()
