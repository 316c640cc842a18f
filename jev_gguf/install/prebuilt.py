"""Select and download the official prebuilt llama-cpp-python wheels for this machine."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from jev_gguf.install import cuda
from jev_gguf.install.pip import SetupError, run_pip
from jev_gguf.llama.builds import REQUIREMENT

INDEX_VARIABLE = "JEV_ENGINE_INDEX"
DEFAULT_INDEX_URL = "https://abetlen.github.io/llama-cpp-python/whl"
# Toolkit version, the minimum driver that can compile its PTX, and the compute capabilities that its wheel supports.
_CUDA_WHEELS = (
    ("13.0", 580, range(75, 1000)),
    ("12.4", 550, range(60, 1000)),
    ("12.1", 530, range(60, 1000)),
    ("11.8", 520, range(60, 90)),
)
_NEWEST_COMPILED_CAPABILITY = 90  # the newest with machine code in the wheels; newer GPUs need a JIT compile of PTX


class UnreachableIndexError(SetupError):
    """The wheel index does not respond, so the remaining wheels are skipped."""


@dataclass(frozen=True)
class WheelVariant:
    name: str  # its directory in the wheel index
    cuda_version: str | None = None


def list_variants(backend: str | None) -> list[WheelVariant]:
    """Return the wheels to try, best first. A CUDA wheel is a 1 GB download, so list only one per major version."""
    if backend != "CUDA":
        return [WheelVariant((backend or "cpu").lower())]
    driver, newest_by_major = cuda.find_driver(), dict[str, WheelVariant]()
    for version, min_driver, supported_capabilities in _CUDA_WHEELS:
        is_gpu_supported = all(capability in supported_capabilities for capability in driver.capabilities)
        if driver.release >= min_driver and is_gpu_supported:
            major, _, minor = version.partition(".")
            newest_by_major.setdefault(major, WheelVariant(f"cu{major}{minor}", version))
    return list(newest_by_major.values())


def needs_warm_up(variant: WheelVariant) -> bool:
    return bool(variant.cuda_version) and cuda.find_driver().capabilities[-1] > _NEWEST_COMPILED_CAPABILITY


def get_index_url() -> str | None:
    """Return the URL of the wheel index, or None if prebuilt wheels are disabled."""
    value = os.environ.get(INDEX_VARIABLE, "").strip() or DEFAULT_INDEX_URL
    if value.lower() in ("off", "0", "false", "no", "none"):
        return None
    if not value.startswith(("https://", "http://", "file:")):
        raise SetupError(f"{INDEX_VARIABLE} must be a URL or `off`, not {value!r}")
    return value.rstrip("/")


def download_wheel(index_url: str, variant: WheelVariant, directory: Path) -> Path:
    directory.mkdir(exist_ok=True)
    log_path = directory / "pip.log"  # pip reports why it skipped an index only in its log
    options = "--index-url", f"{index_url}/{variant.name}", "--only-binary", ":all:", "--log", str(log_path)
    # Fail fast if a firewall drops packets to the index, but tolerate stalls during a 1 GB download.
    short_timeout_options, long_timeout_options = ("--retries", "1", "--timeout", "5"), ("--timeout", "60")
    list_arguments = "index", "versions", *options, *short_timeout_options, REQUIREMENT.partition("==")[0]
    download_arguments = "download", *options, *long_timeout_options, "--no-deps", "--dest", directory, REQUIREMENT
    try:
        run_pip(*list_arguments, error_message="`pip index versions` failed")
        run_pip(*download_arguments, error_message="`pip download` failed")
    except SetupError as error:
        if "No matching distribution" not in str(error):
            raise
        raise _diagnose_missing_wheel(variant, log_path.read_text("utf-8", errors="replace")) from None
    return next(directory.glob("*.whl"))


def _diagnose_missing_wheel(variant: WheelVariant, log: str) -> SetupError:
    match = re.search(rf"Could not fetch URL \S*/{variant.name}/\S* (.*) - skipping", log)
    if not match or match[1].startswith("404 "):
        return SetupError("the index has no wheel of this release for this platform")
    skip_reason = match[1]
    if status := re.search(r"\b(\d{3}) (?:Client Error|Server Error|error responses)", skip_reason):
        return SetupError(f"the index returned HTTP {status[1]}; try again later, or set {INDEX_VARIABLE} to a mirror")
    return UnreachableIndexError(f"the index cannot be reached ({skip_reason})")
