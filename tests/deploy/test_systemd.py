"""The systemd unit."""

import shutil
import subprocess

import pytest

from tests.helpers import REPOSITORY_ROOT

UNIT_PATH = REPOSITORY_ROOT / "deploy" / "jev-gguf.service"


def test_unit_runs_nvidia_modprobe_as_root_and_ignores_failure():
    assert "ExecStartPre=-+nvidia-modprobe -u -c 0" in UNIT_PATH.read_text().splitlines()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not on PATH")
def test_unit_passes_systemd_verify_regardless_of_gpu(tmp_path):
    unit_path = tmp_path / UNIT_PATH.name
    unit_path.write_text(UNIT_PATH.read_text().replace("/opt/jev-gguf/.venv/bin/jev-gguf", "/bin/true"))
    result = subprocess.run(["systemd-analyze", "verify", unit_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert UNIT_PATH.name not in result.stderr
