"""Run pip for this environment, and print the progress of downloads and compiles."""

import os
import re
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from jev_gguf.errors import JevError


class SetupError(JevError):
    """One method of installing llama.cpp has failed."""


def print_status(text: str) -> None:
    print(text, flush=True)


def get_pip_command() -> list[str]:
    if find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    # uv's environments have no pip, and uv itself cannot download or build a wheel without installing it.
    if uv := os.environ.get("UV") or shutil.which("uv"):
        return [uv, "tool", "run", "--quiet", "pip", "--python", sys.executable]
    raise SetupError(f"this environment has no pip, and uv is not on PATH; run: {sys.executable} -m ensurepip")


def run_pip(*arguments: str | Path, error_message: str, environment: Mapping[str, str] | None = None) -> None:
    """Run pip. If it fails, raise SetupError with `error_message` and the last lines of pip's output."""
    last_lines: deque[str] = deque(maxlen=40)
    command = [*get_pip_command(), "--disable-pip-version-check", *map(str, arguments)]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            last_lines.append(f"  {line.rstrip()[:300]}")  # a compiler command line can have thousands of characters
            if step := re.match(r"\s*\[\s*(\d+/\d+|\d+%)\]", line):
                print(f"  compiled {step[1]}", end="\r" if sys.stdout.isatty() else "\n", flush=True)
            elif download := re.match(r"\s*Downloading (?:\S*/)?(\S+ \((?:\d{2,}\.\d MB|[\d.]+ GB)\))", line):
                print_status(f"  downloading {download[1]}")
    if process.returncode:
        raise SetupError("\n".join([f"{error_message}. Last lines of pip's output:", *last_lines]))
