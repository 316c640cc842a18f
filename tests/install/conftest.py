import os

import pytest


@pytest.fixture
def mock_program(tmp_path, monkeypatch):
    """Puts a shell script first on PATH. nvidia-smi and vulkaninfo fail by default, to hide this machine's GPUs."""
    if os.name == "nt":
        pytest.skip("the mock programs are shell scripts")
    (directory := tmp_path / "programs").mkdir()
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    for name in ("CUDA_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES", "CMAKE_ARGS", "CUDACXX"):
        monkeypatch.delenv(name, raising=False)

    def write_program(name, script):
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)

    write_program("nvidia-smi", "echo 'NVIDIA-SMI has failed: no driver is loaded'; exit 9")
    write_program("vulkaninfo", "exit 1")
    return write_program


@pytest.fixture
def mock_nvidia(mock_program):
    def write_nvidia_smi(driver, *capabilities):
        gpu_lines = "".join(f"{index}, NVIDIA GeForce, 12288 MiB\n" for index, _ in enumerate(capabilities))
        details = "".join(f"{driver}, {capability}\n" for capability in capabilities)
        mock_program("nvidia-smi", f"case $1 in *compute_cap*) printf '{details}';; *) printf '{gpu_lines}';; esac")

    return write_nvidia_smi
