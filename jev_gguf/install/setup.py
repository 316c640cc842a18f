"""Install llama.cpp. Try in order: the installed build, a prebuilt wheel, a source build, Vulkan (for CUDA), CPU."""

import os
import shlex
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jev_gguf.install import cuda, prebuilt, source
from jev_gguf.install.pip import SetupError, print_status
from jev_gguf.install.probe import ProbeResult, probe_build
from jev_gguf.install.warm_up import warm_up_kernels
from jev_gguf.install.wheels import CandidateWheel, read_installed_cmake_args
from jev_gguf.llama import builds


def install_llama_cpp() -> None:
    """Install the best available llama.cpp build in this environment. Raise SetupError if none is usable."""
    index_url, cmake_args = prebuilt.get_index_url(), os.environ.get("CMAKE_ARGS", "").strip()
    gpus = [] if builds.are_gpus_hidden() else builds.detect_gpus()
    backend = gpus[0][1] if gpus else None
    no_gpu_message = "no GPU, as CUDA_VISIBLE_DEVICES hides them" if builds.are_gpus_hidden() else "no GPU"
    print_status(f"Found {'; '.join(description for description, _ in gpus) or no_gpu_message}.")

    probe_result = _probe_installed()
    reason = _describe_unusable_build(probe_result, None if cmake_args else backend)
    if not reason and cmake_args and cmake_args != read_installed_cmake_args():
        reason = "was not compiled with these CMAKE_ARGS"
    if reason:
        if builds.find_llama_cpp_directory():
            print_status(f"The installed llama.cpp build {reason}.")
        try:
            _replace_build(backend, cmake_args, index_url)
        except SetupError as error:
            if cmake_args or not backend:
                raise
            print_status(f"No {backend} build of llama.cpp is available: {error}")
            if backend == "CUDA" and index_url and _install_vulkan(index_url):
                print_status(
                    f"Using the Vulkan backend. To retry CUDA later, set CMAKE_ARGS={builds.CMAKE_FLAGS['CUDA']}."
                )
            elif probe_result.error:
                _replace_build(None, "", index_url)
        probe_result = _probe_installed()
    is_gpu_expected = bool(backend or builds.detect_gpu_backend()) and not builds.are_gpus_hidden()
    _report_result(probe_result, is_gpu_expected)


def _probe_installed() -> ProbeResult:
    directory = builds.find_llama_cpp_directory()
    return probe_build(directory) if directory else ProbeResult("is missing")


def _describe_unusable_build(probe_result: ProbeResult, backend: str | None) -> str:
    """Return why the build is unusable for `backend`, as a phrase such as "is missing", or an empty string."""
    return probe_result.error or ("detects no GPU" if backend and not probe_result.gpu_names else "")


@contextmanager
def _create_scratch_directory() -> Iterator[Path]:
    # Use site-packages: /tmp may be small or noexec, and a compiled library embeds the paths of its build directories.
    package_directory = builds.find_llama_cpp_directory()
    site_directory = package_directory.parent if package_directory else sysconfig.get_path("purelib")
    with tempfile.TemporaryDirectory(prefix=".jev-gguf-", dir=site_directory, ignore_cleanup_errors=True) as directory:
        yield Path(directory)


def _replace_build(backend: str | None, cmake_args: str, index_url: str | None) -> None:
    with _create_scratch_directory() as scratch_directory:
        if cmake_args:
            print_status("CMAKE_ARGS is set, so prebuilt wheels are skipped.")
        elif not index_url:
            print_status(f"{prebuilt.INDEX_VARIABLE} is off, so prebuilt wheels are skipped.")
        elif _install_prebuilt(backend, index_url, scratch_directory):
            return
        _install_compiled(backend, cmake_args, scratch_directory)


def _install_vulkan(index_url: str) -> bool:
    """Try to install the Vulkan wheel for an NVIDIA GPU, and return whether that succeeded.

    Unlike the CUDA wheels, it runs on any CPU model.
    """
    with _create_scratch_directory() as scratch_directory:
        # On a laptop, Vulkan may detect only the integrated GPU.
        return _install_prebuilt("Vulkan", index_url, scratch_directory, require_discrete_gpu=True)


def _install_prebuilt(
    backend: str | None, index_url: str, scratch_directory: Path, *, require_discrete_gpu: bool = False
) -> bool:
    variants = prebuilt.list_variants(backend)
    if not variants:
        print_status("No prebuilt wheel supports this GPU and its driver.")
    for variant in variants:
        print_status(f"Trying the prebuilt {variant.name} wheel.")
        try:
            wheel = prebuilt.download_wheel(index_url, variant, scratch_directory / variant.name)
            candidate = CandidateWheel(wheel, variant.cuda_version, scratch_directory)
            probe_result = candidate.probe()
            if reason := _describe_unusable_build(probe_result, backend):
                raise SetupError(f"it {reason}")
            if require_discrete_gpu and not probe_result.has_discrete_gpu:
                raise SetupError(f"it detects only {', '.join(probe_result.gpu_names)}")
        except SetupError as error:
            print_status(f"Skipping the {variant.name} wheel: {error}")
            if isinstance(error, prebuilt.UnreachableIndexError):
                break
        else:
            package_directory = candidate.install()
            if prebuilt.needs_warm_up(variant):
                warm_up_kernels(package_directory)
            return True
    return False


def _install_compiled(backend: str | None, cmake_args: str, scratch_directory: Path) -> None:
    try:
        arguments = shlex.split(cmake_args) if cmake_args else source.get_cmake_arguments(backend)
    except ValueError as error:
        raise SetupError(f"CMAKE_ARGS cannot be parsed ({error}); quote it as for a shell") from None
    toolkit = source.find_required_toolkit(arguments)
    if toolkit and not cmake_args:  # CMAKE_ARGS may be meant for another machine
        toolkit = cuda.select_compatible_toolkit(toolkit, cuda.find_driver(), scratch_directory)
    wheel = source.build_wheel(arguments, toolkit, scratch_directory)
    candidate = CandidateWheel(wheel, toolkit.version if toolkit else None, scratch_directory)
    # Keep a build that detects no GPU: it runs on the CPU now, and on the GPU once the driver is fixed.
    probe_result = candidate.probe()
    if probe_result.error and not (cmake_args and _is_only_driver_missing(probe_result)):
        wheel.unlink()
        raise SetupError(f"the compiled llama.cpp build {probe_result.error}")
    candidate.install(cmake_args)


def _is_only_driver_missing(probe_result: ProbeResult) -> bool:
    """Whether the probe failed on libcuda.so, NVIDIA's driver library, as on a host that builds container images."""
    return "libcuda.so" in probe_result.error


def _report_result(probe_result: ProbeResult, is_gpu_expected: bool) -> None:
    if _is_only_driver_missing(probe_result):
        print_status("LLAMA.CPP DOES NOT LOAD ON THIS MACHINE: it needs NVIDIA's driver.")
    elif probe_result.error:
        raise SetupError(f"the installed llama.cpp build {probe_result.error}")
    elif probe_result.gpu_names:
        print_status(f"llama.cpp is ready, and detects {', '.join(probe_result.gpu_names)}.")
    elif is_gpu_expected:
        hint = builds.explain_missing_gpu() if builds.detect_gpu_backend() else "See the errors above."
        print_status(f"THE GPU IS NOT USED: models will run on the CPU. {hint}")
    else:
        print_status("llama.cpp is ready, for the CPU.")
