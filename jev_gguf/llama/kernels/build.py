"""Compile the kernels. The wheel build runs this before anything is installed, so it does not import jev_gguf.

The hook, which redirects ggml's ops to the kernels, is one library for baseline x86-64. The kernels are compiled into
one library per instruction set, so the linker cannot use an inline function's AVX-512 instantiation in AVX2 code, and
an old compiler fails only for the instruction sets that it does not support.
"""

import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).parent
LIBRARY_DIRECTORY = SOURCE_DIRECTORY / "lib"
HOOK_LIBRARY = "hook"
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
# In order of preference.
INSTRUCTION_SETS = {
    "avx512-vnni": [*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mavx512vnni"],
    "avx-vnni": [*_AVX2, "-mavxvnni"],
    "avx2": _AVX2,
}
_HOOK_SOURCES = ("hook.cpp", "cpu.cpp")
_FLAGS = [
    *("-std=c++17", "-O2", "-march=x86-64", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"),
    "-ffp-contract=off",  # see fma() in isa.h
    "-fno-strict-aliasing",  # packed matmul panels are written as bytes and read as vectors
    "-fno-math-errno",
]


class BuildError(Exception):
    pass


def is_supported_platform() -> bool:
    return sys.platform == "linux" and platform.machine() == "x86_64"


def get_compiler_command() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def get_library_path(directory: Path, name: str) -> Path:
    return directory / f"libjev-{name}.so"


def get_failure_path(directory: Path, name: str) -> Path:
    """Return the path of the file that records why library `name` failed to build."""
    return directory / f"libjev-{name}.failed"


def compile_library(directory: Path, name: str, flags: Sequence[str]) -> Path:
    is_hook = name == HOOK_LIBRARY
    sources = [path for path in sorted(SOURCE_DIRECTORY.glob("*.cpp")) if (path.name in _HOOK_SOURCES) == is_hook]
    library_path = get_library_path(directory, name)
    # Compile to a temporary path, so that a server that starts meanwhile loads the previous library.
    temporary_path = library_path.with_suffix(f".{os.getpid()}.partial")
    command = [*get_compiler_command(), *_FLAGS, *flags, *map(str, sources), "-o", str(temporary_path)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"the C++ compiler {command[0]} could not be run ({error.strerror})") from error
    if result.returncode:
        raise BuildError(f"{command[0]} failed\n{result.stderr}")
    return temporary_path.replace(library_path)


def build_libraries(directory: Path, flags: Sequence[str] = ()) -> dict[str, str]:
    """Compile all libraries into `directory`. Return the errors by library name.

    Each error is also written to `get_failure_path`, so that it can be reported when the library is loaded.
    """
    directory.mkdir(parents=True, exist_ok=True)
    for failure_path in directory.glob("libjev-*.failed"):
        failure_path.unlink()
    with ThreadPoolExecutor() as pool:  # all concurrently; with two workers, the last one would leave a core idle
        builds = {
            name: pool.submit(compile_library, directory, name, [*INSTRUCTION_SETS.get(name, ()), *flags])
            for name in (*INSTRUCTION_SETS, HOOK_LIBRARY)
        }
    failures = {name: str(future.exception()) for name, future in builds.items() if future.exception()}
    for name, reason in failures.items():
        get_library_path(directory, name).unlink(missing_ok=True)
        get_failure_path(directory, name).write_text(reason, encoding="utf-8")
    return failures


if __name__ == "__main__":
    # Rebuild in place, with the arguments as extra compiler flags. Exit with an error if any library fails.
    build_errors = build_libraries(LIBRARY_DIRECTORY, sys.argv[1:]) if is_supported_platform() else {}
    sys.exit("\n".join(f"{name}: {reason}" for name, reason in build_errors.items()) or None)
