"""The state of the output directory when a conversion is repeated, is killed or runs out of disk space."""

import shutil
import signal
import subprocess
import sys

import pytest
from filelock import FileLock

from convert.standin import write_checkpoint
from jev_gguf.conversion import convert_checkpoint
from jev_gguf.errors import ModelError
from jev_gguf.llama.quantizer import quantize_model
from jev_gguf.models import resolve_model
from jev_gguf.settings import Settings
from tests.helpers import run_cli

OUTPUT_NAMES = ["tiny.Q8_0.gguf", "tiny.mmproj-F16.gguf"]

# Runs a conversion, and sends itself SIGKILL just before the `count`th audit event `kill_event` on a .part file.
SELF_KILLING_SCRIPT = """
import os, signal, sys
from pathlib import Path
from jev_gguf.conversion import convert_checkpoint

source, output_directory, kill_event, count = sys.argv[1:]
matched_events = []
def on_audit_event(event, arguments):
    if event == kill_event and str(arguments[0]).endswith(".part"):
        matched_events.append(event)
        if len(matched_events) == int(count):
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(on_audit_event)
convert_checkpoint(Path(source), Path(output_directory))
"""


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_convert_command_prints_both_paths_and_never_overwrites(get_checkpoint, tmp_path):
    first_run = run_cli("convert", str(get_checkpoint("tiny")), "--out", str(tmp_path))
    assert first_run.stdout.splitlines() == [str(tmp_path / name) for name in OUTPUT_NAMES]
    assert "Writing tiny.Q8_0.gguf" in first_run.stderr
    assert list_names(tmp_path) == OUTPUT_NAMES

    model_path = tmp_path / OUTPUT_NAMES[0]
    model_path.write_bytes(b"existing")
    second_run = run_cli("convert", str(get_checkpoint("tiny")), "--out", str(tmp_path), "--quant", "q8_0")
    assert second_run.returncode == 1
    assert second_run.stderr == f"Error: {model_path} already exists; delete it or choose another --out\n"
    assert model_path.read_bytes() == b"existing"


def test_projector_is_shared_between_quants_but_not_between_checkpoints(get_checkpoint, tmp_path):
    output_directory = tmp_path / "out"
    _, q8_projector = convert_checkpoint(get_checkpoint("tiny"), output_directory, "q8_0")
    _, f16_projector = convert_checkpoint(get_checkpoint("tiny"), output_directory, "f16")
    assert q8_projector == f16_projector
    with pytest.raises(ModelError, match=r"mmproj-F16\.gguf already exists"):
        convert_checkpoint(write_checkpoint(tmp_path / "tiny", seed=1), output_directory, "q4_0")
    assert list_names(output_directory) == ["tiny.F16.gguf", *OUTPUT_NAMES]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize(("event", "count"), [("open", 2), ("open", 4), ("os.rename", 1), ("os.rename", 2)])
def test_killed_conversion_leaves_no_model_and_retry_succeeds(get_checkpoint, tmp_path, event, count):
    command = [sys.executable, "-c", SELF_KILLING_SCRIPT, get_checkpoint("tiny"), tmp_path, event, str(count)]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("*.part"))
    with pytest.raises(ModelError):
        resolve_model(tmp_path, Settings())

    model, projector = convert_checkpoint(get_checkpoint("tiny"), tmp_path)
    assert list_names(tmp_path) == OUTPUT_NAMES
    files = resolve_model(tmp_path, Settings())
    assert (files.model, files.mmproj) == (model, projector)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a file size limit")
def test_failed_write_leaves_no_files(get_checkpoint, tmp_path):
    script = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4_500_000,) * 2); import jev_gguf.__main__"
    command = [sys.executable, "-c", script, "convert", get_checkpoint("tiny"), "--out", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-2] == "Writing tiny.Q8_0.gguf"
    assert result.stderr.splitlines()[-1].startswith(f"Error: cannot write to {tmp_path}")
    assert list_names(tmp_path) == []


def test_convert_checks_free_space_before_writing(get_checkpoint, tmp_path, monkeypatch):
    disk_usage = shutil.disk_usage(tmp_path)._replace(free=3_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk_usage)
    with pytest.raises(ModelError, match=r"needs \d+ MB .* 3 MB is free"):
        convert_checkpoint(get_checkpoint("tiny"), tmp_path)
    assert list_names(tmp_path) == []


def test_concurrent_conversion_fails_and_keeps_active_staging_directory(get_checkpoint, tmp_path):
    (tmp_path / ".converting-first").mkdir()
    with FileLock(tmp_path / ".converting.lock"), pytest.raises(ModelError, match="another conversion"):
        convert_checkpoint(get_checkpoint("tiny"), tmp_path)
    assert (tmp_path / ".converting-first").exists()


def test_quantizer_error_includes_reason(tmp_path):
    (tmp_path / "source").write_bytes(b"not a model")
    with pytest.raises(ModelError, match=r"quantizer stopped.*failed to"):
        quantize_model(tmp_path / "source", tmp_path / "target", 15, lambda fraction: None)
