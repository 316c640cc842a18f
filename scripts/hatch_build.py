"""The Hatch build hook, which compiles the CPU kernels. A compilation failure only produces a warning."""

import runpy
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KERNELS_DIRECTORY = "jev_gguf/llama/kernels"


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.build_directory = Path(tempfile.mkdtemp())
        script = runpy.run_path(f"{self.root}/{KERNELS_DIRECTORY}/build.py")
        if not script["is_supported_platform"]():
            return
        if version == "editable":
            failures = script["build_libraries"](script["LIBRARY_DIRECTORY"])
        else:
            failures = script["build_libraries"](self.build_directory)
            build_data["force_include"][str(self.build_directory)] = f"{KERNELS_DIRECTORY}/lib"
            # The libraries are loaded with ctypes, so one wheel works with every Python version.
            build_data |= {"pure_python": False, "tag": "py3-none-linux_x86_64"}
        for name, reason in failures.items():
            self.app.display_warning(f"The CPU kernels' {name} library was not built: {reason}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.build_directory)
