"""`jev-gguf doctor`."""

import ctypes
import os
import platform
import re

import click

from jev_gguf.cli.flags.model import kernels_option
from jev_gguf.errors import JevError
from jev_gguf.version import __version__

_FIX_HINT = "`jev-gguf doctor --fix` installs the correct build."


@click.command("doctor")
@kernels_option
@click.option("--fix", is_flag=True, help="First install the llama.cpp build that suits this machine's GPU or CPU.")
def command(kernels: str | None, fix: bool) -> None:
    """Report the llama.cpp build, the CPU kernels, the GPUs and the cache, and diagnose problems."""
    from importlib import metadata

    from jev_gguf.cli.tables import format_table
    from jev_gguf.common.files import get_free_disk_bytes
    from jev_gguf.llama import builds
    from jev_gguf.models import cache, manifests, readout_check_cache
    from jev_gguf.placement.capacity import GIB, get_host_memory_bytes

    if fix:
        from jev_gguf.install.setup import install_llama_cpp

        # Install before llama.cpp loads: a process cannot reload it, and Windows cannot replace a loaded DLL.
        install_llama_cpp()
        click.echo()
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # the device order of --devices and nvidia-smi
    try:
        from jev_gguf.llama import backend, devices
        from jev_gguf.llama.kernels.dispatch import choose_kernels
    except (ImportError, OSError, RuntimeError) as error:
        raise JevError(
            f"llama.cpp failed to load ({error}); `jev-gguf doctor --fix` installs a compatible build"
        ) from error

    backends, gpus = backend.list_backends(), list(devices.iter_gpus())
    cpu_features = " ".join(re.findall(r"(\w+) = 1\b", backend.get_system_info().partition("CPU :")[2]))
    host_memory_gib = get_host_memory_bytes() / GIB
    installed_requirement = f"llama-cpp-python=={metadata.version('llama-cpp-python')}"
    rows = [
        ("jev-gguf", f"{__version__} on Python {platform.python_version()}, {platform.system()} {platform.machine()}"),
        ("llama.cpp", installed_requirement),
        ("backends", ", ".join(backends)),
        ("CPU", f"{backend.count_physical_cores()} cores, {host_memory_gib:.1f} GiB; built for {cpu_features}"),
        ("kernels", str(choose_kernels(kernels))),
    ]
    for gpu in gpus:
        vram_summary = f"{gpu.free_bytes / GIB:.1f} of {gpu.total_bytes / GIB:.1f} GiB free"
        rows.append((gpu.name, f"{gpu.description}, {vram_summary}"))
    if not gpus:
        rows.append(("GPU", "none in use"))
    rows += [(name, repr(value)) for name, value in sorted(os.environ.items()) if name.endswith("_VISIBLE_DEVICES")]

    problems = []
    if not gpus and (builds.detect_gpu_backend() or builds.detect_gpus()):
        problems.append(builds.explain_missing_gpu())
    if installed_requirement != builds.REQUIREMENT:
        problems.append(
            f"jev-gguf needs {builds.REQUIREMENT}: other releases have different struct layouts. {_FIX_HINT}"
        )
    else:
        version, commit = (
            backend.bind_ggml_function(name, ctypes.c_char_p)().decode() for name in ("ggml_version", "ggml_commit")
        )
        if mismatch := builds.describe_ggml_mismatch(version, commit):
            problems.append(f"The llama.cpp build {mismatch}. {_FIX_HINT}")
    try:
        model_count = len({files.model for _, files in manifests.list_cached_models()})
        sizes = f"{cache.measure_size() / 1e9:.1f} GB used, {get_free_disk_bytes(cache.get_root()) / 1e9:.1f} GB free"
        rows.append(("cache", f"{cache.get_root()}: {model_count} model{'' if model_count == 1 else 's'}, {sizes}"))
        problems += [
            f"{readout_check_cache.format_failure_message(model)}."
            for model in readout_check_cache.list_failed_models()
        ]
    except JevError as error:
        problems.append(f"The cache cannot be used: {error}.")
    click.echo(format_table(rows))
    click.echo("\n" + ("\n".join(problems) or "No problem found."))
