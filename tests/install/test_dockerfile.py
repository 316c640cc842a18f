"""The Dockerfile runs the installer on a subset of the source files, before any dependency is installed."""

import re
import shutil
import subprocess
import sys

from tests.helpers import REPOSITORY_ROOT


def test_installer_imports_only_files_copied_by_dockerfile(tmp_path):
    dockerfile = (REPOSITORY_ROOT / "Dockerfile").read_text()
    for sources in re.findall(r"^COPY (jev_gguf/.*) \S+$", dockerfile, re.MULTILINE):
        for name in sources.split():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            copy = shutil.copytree if (REPOSITORY_ROOT / name).is_dir() else shutil.copyfile
            copy(REPOSITORY_ROOT / name, tmp_path / name)
    # -S and -E exclude site-packages and PYTHONPATH.
    command = [sys.executable, "-S", "-E", "-c", "import jev_gguf.install.setup"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
