"""GPU detection that is independent of llama.cpp, and the llama.cpp build that each GPU needs.

The installer imports this module before any dependency is installed, so it uses only the standard library.
"""

import os
import platform
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

REQUIREMENT = "llama-cpp-python==0.3.38"
# The ggml version of that release. A fork publishes a different llama.cpp under the same release number.
GGML_VERSION, GGML_COMMIT = "1.0.0", "f5e6915"
CMAKE_FLAGS = {"CUDA": "-DGGML_CUDA=on", "Metal": "-DGGML_METAL=on", "Vulkan": "-DGGML_VULKAN=on"}
VISIBLE_DEVICES_VARIABLES = ("CUDA_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES")
_GPU_LIBRARIES = {"cuda": "CUDA", "hip": "ROCm", "metal": "Metal", "sycl": "SYCL", "vulkan": "Vulkan"}
# Intel is omitted: nearly all its GPUs are integrated and no faster than the CPU. vulkaninfo finds the discrete ones.
_PCI_VENDORS = {"0x10de": ("an NVIDIA GPU", "CUDA"), "0x1002": ("an AMD GPU", "Vulkan")}
# PCI device ids and driver-reported names of a desktop Ryzen's display GPU, which has only two compute units.
_DISPLAY_GPU_IDS = ("0x164e", "0x13c0", "0x1506")
_DISPLAY_GPU_NAME = re.compile(r"raphael|mendocino|gfx103[67]|radeon\S* 610M", re.IGNORECASE)
_WSL_NVIDIA_SMI = "/usr/lib/wsl/lib/nvidia-smi"  # not on PATH under sudo or systemd
_DRM_SYSFS_DIRECTORY = Path("/sys/class/drm")
_DRM_DEVICE_DIRECTORY = Path("/dev/dri")


def capture_stdout(*command: str) -> str:
    """Return the stdout of `command`, or "" if it is missing, fails or times out, as with a broken driver's tools."""
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20, check=True).stdout
    except OSError, subprocess.SubprocessError:
        return ""


def _find_nvidia_smi() -> str | None:
    return shutil.which("nvidia-smi") or shutil.which(_WSL_NVIDIA_SMI)


def query_nvidia_smi(*fields: str) -> list[str]:
    """Query `fields` from nvidia-smi, and return one CSV line per GPU."""
    program = _find_nvidia_smi()
    if not program:
        return []
    lines = capture_stdout(program, f"--query-gpu={','.join(fields)}", "--format=csv,noheader").splitlines()
    return [line.strip() for line in lines if line.count(",") >= len(fields) - 1 and line.strip()]


def detect_gpus() -> list[tuple[str, str]]:
    """Return (description, ggml backend) for each GPU."""
    if _is_apple_silicon():
        return [("Apple silicon", "Metal")]
    nvidia = [(f"GPU {line}", "CUDA") for line in query_nvidia_smi("index", "name", "memory.total")]
    return nvidia or _detect_pci_gpus() or _detect_vulkan_gpus()


def _is_apple_silicon() -> bool:
    return platform.system() == "Darwin" and platform.machine() == "arm64"


def _read_pci_ids() -> list[tuple[str, str]]:
    """Return (vendor id, device id) for each GPU on the PCI bus."""
    # A container's sysfs lists the host's GPUs even if they are not passed through.
    if not _DRM_DEVICE_DIRECTORY.exists():
        return []
    vendors = sorted(_DRM_SYSFS_DIRECTORY.glob("card?/device/vendor"))
    return [(path.read_text().strip(), path.with_name("device").read_text().strip()) for path in vendors]


def _detect_pci_gpus() -> list[tuple[str, str]]:
    return [
        _PCI_VENDORS[vendor]
        for vendor, device in _read_pci_ids()
        if vendor in _PCI_VENDORS and (_has_vulkan_device_selection() or not _is_display_gpu(vendor, device))
    ]


def _is_display_gpu(vendor: str, device: str) -> bool:
    return vendor == "0x1002" and device in _DISPLAY_GPU_IDS


def _has_vulkan_device_selection() -> bool:
    """Return whether GGML_VK_VISIBLE_DEVICES is set, by the user or by --devices."""
    return bool(os.environ.get("GGML_VK_VISIBLE_DEVICES"))


def should_use_gpu(description: str) -> bool:
    """Return False if `description` names a Ryzen's display GPU and GGML_VK_VISIBLE_DEVICES is unset."""
    return _has_vulkan_device_selection() or not _DISPLAY_GPU_NAME.search(description)


def _detect_vulkan_gpus() -> list[tuple[str, str]]:
    names = re.findall(r"_DISCRETE_GPU\s+deviceName\s*= (.*)", capture_stdout("vulkaninfo", "--summary"))
    return [(name.strip(), "Vulkan") for name in names]


def find_llama_cpp_directory() -> Path | None:
    """Return the directory of the installed llama_cpp package, without importing it."""
    origin = getattr(find_spec("llama_cpp"), "origin", None)
    return Path(origin).parent if origin else None


def detect_gpu_backend() -> str | None:
    """Return the llama.cpp build's GPU backend. Uses file names, since a backend without a driver may not register."""
    directory = find_llama_cpp_directory()
    names = " ".join(path.name for path in directory.glob("lib/*")) if directory else ""
    return next((backend for library, backend in _GPU_LIBRARIES.items() if f"ggml-{library}" in names), None)


def describe_ggml_mismatch(version: str, commit: str) -> str:
    """Describe how this ggml differs from the pinned one, or return "". A build without git has commit "unknown"."""
    if version == GGML_VERSION and commit.startswith((GGML_COMMIT, "unknown")):
        return ""
    return f"contains a different llama.cpp (ggml {version} at {commit}, expected {GGML_VERSION} at {GGML_COMMIT})"


def are_gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def is_gpu_expected() -> bool:
    """Return whether CUDA_VISIBLE_DEVICES selects a GPU, one is present, or llama.cpp was built for one.

    It runs no subprocess, so it is fast enough for every startup.
    """
    selected = "CUDA_VISIBLE_DEVICES" in os.environ
    return not are_gpus_hidden() and bool(selected or _find_nvidia_smi() or detect_gpu_backend() or _detect_pci_gpus())


def explain_missing_gpu() -> str:
    """Return the likely reason that llama.cpp detects no GPU, and a hint for fixing it."""
    backend, gpus = detect_gpu_backend(), detect_gpus()
    gpu_summary = f"A GPU is present ({'; '.join(description for description, _ in gpus)})"
    if not gpus and any(_is_display_gpu(*ids) for ids in _read_pci_ids()):
        return (
            "The only GPU is the processor's small display GPU. To use it, set GGML_VK_VISIBLE_DEVICES=0, "
            "also when running `jev-gguf doctor --fix`."
        )
    if not backend:
        reason = (
            f"{gpu_summary}, but this build of llama.cpp cannot use it" if gpus else "This llama.cpp is a CPU build"
        )
        return f"{reason}. With the GPU driver installed, `jev-gguf doctor --fix` installs a GPU build."
    if not gpus:
        return (
            f"llama.cpp is built for {backend}, but no GPU was detected. Install or repair the GPU driver, "
            "and in a container pass the GPU through (docker run --gpus all)."
        )
    if variables := [name for name in VISIBLE_DEVICES_VARIABLES if name in os.environ]:
        return f"{gpu_summary}, but {' or '.join(variables)} may be hiding it. Unset it and try again."
    return (
        f"{gpu_summary}, but this {backend} build does not detect it. "
        "Update the driver, or run `jev-gguf doctor --fix`."
    )
