"""Detect NVIDIA GPUs, their driver and nvcc, and fetch CUDA toolkit components from PyPI."""

import itertools
import os
import platform
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from jev_gguf.install.pip import SetupError, print_status, run_pip
from jev_gguf.llama.builds import capture_stdout, query_nvidia_smi

# CUDA major version -> its minimum driver release and minimum compute capability.
_MIN_DRIVER_AND_CAPABILITY = {"12": (525, 50), "13": (580, 75)}
# Compute capability -> the minimum toolkit version that compiles for it.
_MIN_TOOLKIT_VERSIONS = {
    80: "11.0", 86: "11.1", 87: "11.4", 89: "11.8", 90: "11.8",
    100: "12.8", 103: "12.9", 110: "13.0", 120: "12.8", 121: "12.9",
}  # fmt: skip


@dataclass(frozen=True)
class Driver:
    release: int  # such as 580
    capabilities: tuple[int, ...]  # the GPUs' compute capabilities, ascending: 86 means 8.6


def find_driver() -> Driver:
    output = "\n".join(query_nvidia_smi("driver_version", "compute_cap"))
    matches = re.findall(r"^(\d+)\.[\d.]+, (\d+)\.(\d)$", output, re.MULTILINE)
    if not matches:
        raise SetupError("nvidia-smi reports no GPU; install NVIDIA's driver, release 520 or later")
    return Driver(int(matches[0][0]), tuple(sorted({int(major + minor) for _, major, minor in matches})))


@dataclass(frozen=True)
class Toolkit:
    """A CUDA toolkit. Its repr is hashed into the wheel cache key, so renaming it or a field forces a recompile."""

    nvcc: Path | None  # None means PyPI's nvcc
    version: str  # such as "13.0"


def find_toolkit(compiler_path: str | None = None) -> Toolkit:
    """Return the installed CUDA toolkit, or else PyPI's. `compiler_path` is the user's CMAKE_CUDA_COMPILER."""
    default_path = Path(os.environ.get("CUDA_PATH") or "/usr/local/cuda", "bin", "nvcc")
    configured_path = compiler_path or os.environ.get("CUDACXX")
    for name in [configured_path] if configured_path else ["nvcc", str(default_path)]:
        nvcc = shutil.which(name)
        if not nvcc:
            continue
        if version := re.search(r"release (\d+\.\d+)", capture_stdout(nvcc, "--version")):
            return Toolkit(Path(nvcc), version[1])
    if configured_path or platform.system() != "Linux":
        raise SetupError(
            f"{configured_path or 'nvcc'} was not found; install the CUDA toolkit, or set CUDACXX to its nvcc"
        )
    return _select_pypi_toolkit()


def _select_pypi_toolkit() -> Toolkit:
    """Return the oldest PyPI toolkit that supports this glibc. Before CUDA 13.2, rsqrt conflicts with glibc 2.42."""
    _, glibc = platform.libc_ver()
    return Toolkit(None, "13.2" if _parse_version(glibc) >= (2, 42) else "13.0")


def _parse_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def select_compatible_toolkit(toolkit: Toolkit, driver: Driver, scratch_directory: Path) -> Toolkit:
    """Return `toolkit` if it is compatible, or else PyPI's toolkit, or raise SetupError before a one-hour compile."""
    reason = _describe_incompatibility(toolkit, driver) or _describe_compile_failure(toolkit, scratch_directory)
    if not reason:
        return toolkit
    if not toolkit.nvcc:
        raise SetupError(f"no nvcc was found, and PyPI's is CUDA {toolkit.version}, which {reason}")
    error_message = f"{toolkit.nvcc} is CUDA {toolkit.version}, which {reason}"
    replacement = _select_pypi_toolkit()
    if os.environ.get("CUDACXX") or platform.system() != "Linux" or _describe_incompatibility(replacement, driver):
        raise SetupError(error_message)
    print_status(f"Using CUDA {replacement.version} from PyPI: {error_message.rpartition(';')[0]}.")
    return replacement


def _describe_incompatibility(toolkit: Toolkit, driver: Driver) -> str:
    """Return why `toolkit` is incompatible with `driver` or a GPU, with a hint, or an empty string if compatible."""
    min_driver, min_capability = _MIN_DRIVER_AND_CAPABILITY.get(toolkit.version.partition(".")[0], (0, 0))
    if driver.capabilities[0] < min_capability:
        return "no longer supports this GPU; install CUDA 12's toolkit"
    min_toolkit = max(
        (_MIN_TOOLKIT_VERSIONS.get(capability, "0") for capability in driver.capabilities), key=_parse_version
    )
    if _parse_version(toolkit.version) < _parse_version(min_toolkit):
        return f"is older than the {min_toolkit} that this GPU needs; install a newer toolkit"
    if driver.release < min_driver:
        return f"needs driver {min_driver}, not {driver.release}; update the driver, or install an older toolkit"
    return ""


def _describe_compile_failure(toolkit: Toolkit, scratch_directory: Path) -> str:
    """Return why nvcc fails to compile an empty file with this GCC and glibc, or an empty string if it succeeds.

    The nvcc version alone does not determine this, since Linux distributions patch the toolkit.
    """
    if not toolkit.nvcc or platform.system() != "Linux":
        return ""
    source = scratch_directory / "empty.cu"
    source.touch()
    flags = shlex.split(os.environ.get("CUDAFLAGS", ""))
    if host_compiler := os.environ.get("CUDAHOSTCXX"):
        flags += ["-ccbin", host_compiler]
    command = [str(toolkit.nvcc), *flags, "-c", str(source), "-o", str(source.with_suffix(".o"))]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode == 0:
        return ""
    error_match = re.search(r"(?:error|fatal)\s*: (.*)", result.stderr)
    reason = error_match[1] if error_match else result.stderr.strip()
    return f"cannot compile an empty file ({reason}); install a newer toolkit"


def fetch_components(version: str, components: str, directory: Path) -> None:
    """Install CUDA `components` into `directory`, not site-packages, where they could replace PyTorch's pinned ones."""
    print_status(f"Fetching {components.replace(',', ', ')} for CUDA {version} from PyPI.")
    requirement = f"cuda-toolkit[{components}]=={version}.*"
    options = "--only-binary", ":all:", "--no-compile", "--target", directory
    run_pip("install", *options, requirement, error_message=f"pip cannot fetch {requirement}")


def prepare_toolkit(toolkit: Toolkit, scratch_directory: Path) -> list[str]:
    """Fetch the components that `toolkit` lacks, so the build does not fail midway, and return its CMake arguments."""
    nvcc = toolkit.nvcc or _fetch_compiler(toolkit.version, scratch_directory / "compiler")
    arguments = [f"-DCMAKE_CUDA_COMPILER={nvcc.as_posix()}"]
    if not toolkit.nvcc:
        arguments.append(f"-DCUDAToolkit_ROOT={nvcc.parents[1]}")
    headers = {"cublas": "cublas_v2.h", "nvml": "nvml.h"}
    missing_components = [
        component for component, header in headers.items() if _is_header_missing(nvcc, header, scratch_directory)
    ]
    if not missing_components:
        return arguments
    if "cublas" in missing_components and os.name == "nt":  # PyPI has its DLLs, but no import library to link with
        raise SetupError("the CUDA toolkit lacks cuBLAS; add it with NVIDIA's installer")
    components_directory = scratch_directory / "toolkit"
    fetch_components(toolkit.version, ",".join(missing_components), components_directory)
    include_directories = {
        next(components_directory.rglob(headers[component])).parent.as_posix() for component in missing_components
    }
    arguments.append(f"-DJEV_CUDA_INCLUDES={';'.join(sorted(include_directories))}")
    if "cublas" in missing_components:
        for name in ("cublas", "cublasLt"):
            library_path = next(components_directory.rglob(f"lib{name}.so.*"))
            arguments.append(f"-DCUDA_{name}_LIBRARY={library_path}")
    return arguments


def _fetch_compiler(version: str, directory: Path) -> Path:
    fetch_components(version, "nvcc,cccl,crt,nvvm,cudart,culibos", directory)
    nvcc = next(directory.rglob("bin/nvcc"))
    # Wheels cannot contain symlinks, but nvcc and CMake need these two.
    library_directory = nvcc.parents[1] / "lib"
    library_directory.with_name("lib64").symlink_to(library_directory)
    (library_directory / "libcudart.so").symlink_to(next(library_directory.glob("libcudart.so.*")))
    return nvcc


def _is_header_missing(nvcc: Path, header: str, scratch_directory: Path) -> bool:
    source = scratch_directory / "header.cu"
    source.write_text(f"#include <{header}>\n")
    result = subprocess.run([nvcc, "-M", source], capture_output=True, text=True, errors="replace")
    return result.returncode != 0 and header in result.stderr


def add_runtime(runtime_directory: Path, site_directory: Path) -> list[Path]:
    """Hard-link or copy the CUDA libraries in `runtime_directory` next to llama.cpp's. Return the new paths.

    The dynamic loader finds them there. auditwheel may have moved the CUDA backend to llama_cpp_python.libs.
    """
    libraries = [*runtime_directory.rglob("*.so.*"), *runtime_directory.rglob("*.dll")]
    directories = {
        path.parent for name in ("llama_cpp/lib", "llama_cpp_python.libs") for path in site_directory.glob(f"{name}/*")
    }
    added_paths = []
    for directory, library in itertools.product(sorted(directories), libraries):
        target = directory / library.name
        if not target.exists():
            try:
                target.hardlink_to(library)
            except OSError:  # exFAT and some network shares have no hard links
                shutil.copy(library, target)
            added_paths.append(target)
    return added_paths
