"""Extract and probe a candidate wheel before installing it, so the installed build stays until a new one passes."""

import csv
import importlib
import os
import re
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from jev_gguf.install import cuda
from jev_gguf.install.pip import SetupError, run_pip
from jev_gguf.install.probe import ProbeResult, probe_build

_DISTRIBUTION = "llama-cpp-python"
_CMAKE_ARGS_FILENAME = "CMAKE_ARGS"  # in llama-cpp-python's .dist-info; stores the CMAKE_ARGS that the user set


class CandidateWheel:
    def __init__(self, wheel: Path, cuda_version: str | None, scratch_directory: Path) -> None:
        self._wheel, self._cuda_version, self._scratch_directory = wheel, cuda_version, scratch_directory
        self._runtime_directory: Path | None = None

    def probe(self) -> ProbeResult:
        """Probe an extracted copy of the wheel. If a CUDA build does not load, retry with PyPI's CUDA runtime."""
        with tempfile.TemporaryDirectory(dir=self._scratch_directory) as directory:
            site_directory = Path(directory)
            try:
                with zipfile.ZipFile(self._wheel) as archive:
                    archive.extractall(site_directory)
            except zipfile.BadZipFile as error:
                return ProbeResult(f"is damaged ({error})")
            _install_dependencies(site_directory)
            probe_result = probe_build(site_directory / "llama_cpp")
            if probe_result.is_loadable or not self._cuda_version:
                return probe_result
            self._runtime_directory = self._scratch_directory / f"runtime-{self._cuda_version}"
            if not self._runtime_directory.exists():
                cuda.fetch_components(self._cuda_version, "cudart,cublas", self._runtime_directory)
            cuda.add_runtime(self._runtime_directory, site_directory)
            return probe_build(site_directory / "llama_cpp")

    def install(self, cmake_args: str = "") -> Path:
        """Install the wheel, record the user's `cmake_args` if any, and return the llama_cpp package directory."""
        error_message = f"pip cannot install {_DISTRIBUTION}"
        run_pip("install", "--force-reinstall", "--no-deps", self._wheel, error_message=error_message)
        importlib.invalidate_caches()
        files = metadata.files(_DISTRIBUTION) or []
        record_path = next((Path(file.locate()) for file in files if file.name == "RECORD"), None)
        if record_path is None:
            raise SetupError("another llama-cpp-python, which pip did not install, shadows the new one; remove it")
        site_directory = record_path.parents[1]
        runtime_paths = cuda.add_runtime(self._runtime_directory, site_directory) if self._runtime_directory else []
        cmake_args_path = record_path.with_name(_CMAKE_ARGS_FILENAME)
        cmake_args_path.write_text(cmake_args, encoding="utf-8")
        # direct_url.json names the temporary wheel, so `pip freeze` would print its path and `uv sync` would reinstall.
        record_path.with_name("direct_url.json").unlink(missing_ok=True)
        with record_path.open(newline="", encoding="utf-8") as file:
            rows = [row for row in csv.reader(file) if row and not row[0].endswith("/direct_url.json")]
        # Files listed in RECORD are removed when llama-cpp-python is uninstalled.
        for path in (*runtime_paths, cmake_args_path):
            rows.append([Path(os.path.relpath(path, site_directory)).as_posix(), "", ""])
        with record_path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
        return site_directory / "llama_cpp"


def _install_dependencies(site_directory: Path) -> None:
    """Install the missing dependencies of the wheel that is extracted in `site_directory`."""
    requirements = [
        requirement
        for distribution in metadata.distributions(path=[str(site_directory)])
        for requirement in distribution.requires or ()
    ]
    missing = [
        requirement
        for requirement in requirements
        if ";" not in requirement and not _find_distribution(re.split(r"[^\w.-]", requirement)[0])
    ]
    if missing:
        run_pip("install", *missing, error_message=f"pip cannot install the dependencies of {_DISTRIBUTION}")


def _find_distribution(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)


def read_installed_cmake_args() -> str:
    """Return the CMAKE_ARGS that the user set when the current build was installed."""
    distribution = _find_distribution(_DISTRIBUTION)
    cmake_args = distribution.read_text(_CMAKE_ARGS_FILENAME) if distribution else None
    return cmake_args or ""
