import os
import tomllib

import pytest

from jev_gguf.llama import backend, builds
from tests.helpers import REPOSITORY_ROOT, run_cli


def test_installer_requirement_matches_pinned_dependency():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    assert builds.REQUIREMENT in project["dependencies"]


def test_doctor_reports_build_and_cache(tmp_path):
    result = run_cli("doctor", env={"JEV_HOME": str(tmp_path / "cache")})
    rows = {line[:9].strip(): line[9:] for line in result.stdout.splitlines()}
    assert result.returncode == 0
    assert "CPU" in rows["backends"]
    assert "another llama.cpp" not in result.stdout
    assert f"{backend.count_physical_cores()} cores" in rows["CPU"]
    assert f"{tmp_path / 'cache'}: 0 models" in rows["cache"]


@pytest.mark.skipif(os.name == "nt", reason="the fake nvidia-smi is a shell script")
def test_doctor_reports_gpu_unsupported_by_build(tmp_path):
    if backend.list_backends() != ["CPU"]:
        pytest.skip("needs a CPU-only build")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, NVIDIA GeForce RTX 3060, 12288 MiB'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    report = run_cli("doctor", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}).stdout
    assert "RTX 3060, 12288 MiB), but this build of llama.cpp cannot use it" in report
    assert "`jev-gguf doctor --fix`" in report
