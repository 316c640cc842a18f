"""A fingerprint identifies one model, regardless of changes to its files or of sibling calibration files."""

import json
import logging
import os
import shutil

import psutil
import pytest
from click.testing import CliRunner

from jev_gguf import Decider, JevError, ModelError
from jev_gguf.cli import main
from jev_gguf.gguf_header import read_header
from jev_gguf.offline.backends.local import open_local_backend
from jev_gguf.schema.calibration import Calibration, FittedOn
from jev_gguf.schema.learned import LinearProbes
from tests.helpers import NOUL, REPOSITORY_ROOT, run_server, wait_until

COMPATIBILITY_DIRECTORY = REPOSITORY_ROOT / "tests/compatibility"


@pytest.fixture
def fine_tune_paths(llama_dir, tmp_path):
    """Two fine-tunes of equal size, in one directory."""
    first_path, second_path = (
        shutil.copy(next(llama_dir.glob("*.gguf")), tmp_path / name) for name in ("one.gguf", "other.gguf")
    )
    with second_path.open("r+b") as file:
        file.seek(read_header(second_path).tensors["output_norm.weight"].offset)
        file.write(bytes(64))
    return first_path, second_path


def test_decider_ignores_rename_over_model_file_and_touch(fine_tune_paths):
    first_path, second_path = fine_tune_paths
    with Decider(first_path, threads=1, cache_bytes=0) as decider:
        expected = decider.decide("", NOUL)
        os.utime(first_path, (0, 0))
        assert decider.decide("", NOUL) == expected
        with Decider(first_path, threads=1) as second_decider:
            second_path.replace(first_path)
            assert (decider.decide("", NOUL), decider.fingerprint) == (expected, second_decider.fingerprint)


def test_decider_fails_after_model_file_is_overwritten(fine_tune_paths):
    first_path, second_path = fine_tune_paths
    with Decider(first_path, threads=1) as decider:
        shutil.copyfile(second_path, first_path)
        with pytest.raises(JevError, match="overwritten"):
            decider.decide("", NOUL)


def test_server_exits_with_reason_after_model_file_is_overwritten(fine_tune_paths):
    first_path, second_path = fine_tune_paths
    with run_server(first_path, "--threads", 1) as server:
        server.post_decision({"state": "", "questions": NOUL})
        with first_path.open("r+b") as file:
            file.write(second_path.read_bytes())
        assert server.process.wait(60) == 1
        assert "overwritten" in server.read_log()


@pytest.mark.slow
def test_pool_rejects_worker_that_restarts_with_different_model(fine_tune_paths):
    first_path, second_path = fine_tune_paths
    with run_server(first_path, "--devices", "cpu,cpu", "--threads", 1) as server:
        second_path.replace(first_path)
        psutil.Process(server.process.pid).children()[0].kill()
        assert wait_until(server.process.poll) == 1
        assert "have changed" in server.read_log()


@pytest.fixture
def calibration_path(fine_tune_paths):
    """A calibration.json that was fitted on the first fine-tune, in the directory of both."""
    with open_local_backend(fine_tune_paths[0], threads=1, readout="letters-v1") as backend:
        fitted_on = FittedOn("one", backend.identity.model_id, 1)
    path = fine_tune_paths[0].with_name("calibration.json")
    path.write_text(Calibration({"noul": 1e6}, fitted_on=fitted_on).dumps())
    return path


def is_calibrated(decider):
    return decider.decide("", NOUL)["answers"]["q"]["noul"] == pytest.approx(0.5, abs=1e-5)


def test_sibling_calibration_applies_only_to_its_model(fine_tune_paths, calibration_path, caplog):
    caplog.set_level(logging.INFO, "jev_gguf")
    with Decider(fine_tune_paths[0], threads=1) as decider:
        assert is_calibrated(decider)
        assert f"Using the calibration in {calibration_path}" in caplog.text
        assert "fitted with debias=1" in decider.decide("", NOUL, debias="full")["x_warnings"][0]
    with Decider(fine_tune_paths[1], threads=1) as decider:
        assert not is_calibrated(decider)
        assert f"Not used: the calibration in {calibration_path} was fitted on one" in caplog.text


@pytest.mark.parametrize(
    ("model_index", "settings", "expected_message"),
    [
        (1, {}, "fitted on one"),
        (0, {"format": "plain"}, "prompt format"),
        (0, {"debias": "full"}, "with --debias 1"),
        (0, {"readout": "names"}, "with --readout letters-v1, not --readout names"),
    ],
)
def test_explicit_calibration_is_rejected_on_mismatch(
    fine_tune_paths, calibration_path, model_index, settings, expected_message
):
    with pytest.raises(ModelError, match=expected_message):
        Decider(fine_tune_paths[model_index], threads=1, calibration=calibration_path, **settings)


def test_mismatch_error_identifies_learned_file(llama_dir, tmp_path):
    path = tmp_path / "learned.json"
    path.write_text(LinearProbes("other", "0" * 16, ()).dumps())
    with pytest.raises(ModelError, match=r"^the learned file .*learned\.json was fitted on other .*`jev-gguf learn`"):
        Decider(llama_dir, threads=1, calibration=path)


@pytest.fixture
def stored_model(tmp_path):
    """A copy of the stored model, in a directory without its sibling calibration file."""
    return shutil.copy(
        COMPATIBILITY_DIRECTORY / "v1/cache/downloads/huggingface/someone--tiny-GGUF@main/tiny.Q4_0.gguf", tmp_path
    )


# Releases 33b3c47 and 14d8437 both produced these fingerprints. Never update them to match later code.
@pytest.mark.parametrize(
    ("settings", "expected_fingerprint"),
    [
        ({}, "6ef216d4513b445d"),
        ({"format": "plain"}, "dd11158fb0c35b57"),
        ({"format": COMPATIBILITY_DIRECTORY / "v1/format.yaml"}, "fe342b73df234372"),
        ({"question_first": True}, "9b1bd4bb54c7a431"),
        ({"debias": "full", "debias_margin": 0.25}, "2bdcdcd752968108"),
        ({"debias": 2, "max_image_tokens": 64}, "3b23326e725d317e"),
        ({"calibration": COMPATIBILITY_DIRECTORY / "v1/calibration.json"}, "f422774e722d54a0"),
        # The first release did not read this file's `x_fitted_on`, so the fingerprint excludes it.
        ({"calibration": COMPATIBILITY_DIRECTORY / "v2/calibration.json"}, "3a426e81d01aa7e2"),
    ],
)
def test_fingerprint_matches_previous_releases(stored_model, settings, expected_fingerprint):
    with Decider(stored_model, threads=1, readout="letters-v1", **settings) as decider:
        assert decider.fingerprint == expected_fingerprint


def test_fingerprint_with_non_ascii_calibration_matches_previous_releases(stored_model, tmp_path):
    content = {"temperatures": {"noul": 2, "choice:3": 1e-05}, "x_priors": {"k": {"Größe's": -0.5, "是": 1}}}
    (tmp_path / "c.json").write_text(json.dumps(content))
    with Decider(stored_model, threads=1, readout="letters-v1", calibration=tmp_path / "c.json") as decider:
        assert decider.fingerprint == "6eebe35fc9a54344"


def test_calibrate_records_fitted_on(decider, model_dir, tmp_path):
    rows = [{"state": f"door {index}", "questions": NOUL, "labels": {"q": index % 2 == 0}} for index in range(10)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    arguments = f"calibrate {tmp_path}/rows.jsonl --model {model_dir} --threads 1 --debias full --out {tmp_path}/c.json"
    CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert Calibration.load(tmp_path / "c.json").fitted_on == FittedOn(
        decider.name, decider.pipeline.readout_config.model_id, "full"
    )


def corrupt_tensor_middle(path):
    tensor = read_header(path).tensors["blk.0.ffn_up.weight"]
    with path.open("r+b") as file:
        file.seek(tensor.offset + tensor.nbytes // 2)
        file.write(bytes(4096))


def test_decider_fails_after_edit_outside_tensor_sample(fine_tune_paths):
    with Decider(fine_tune_paths[0], threads=1) as decider:
        corrupt_tensor_middle(fine_tune_paths[0])
        with pytest.raises(JevError, match="overwritten"):
            decider.decide("", NOUL)


@pytest.mark.parametrize(
    ("flags", "expected_output"), [([], "weights have changed"), (["--update"], "0 kept, 1 replaced")]
)
def test_batch_does_not_reuse_answers_after_tensor_edit(fine_tune_paths, tmp_path, flags, expected_output):
    model_path, input_path, output_path = fine_tune_paths[0], tmp_path / "rows.jsonl", tmp_path / "out.csv"
    input_path.write_text(json.dumps({"state": "late", "questions": NOUL}))
    arguments = ["batch", str(input_path), "--model", str(model_path), "--threads", "1", "--out", str(output_path)]
    arguments += flags
    assert CliRunner().invoke(main, arguments).exit_code == 0
    original_stat = model_path.stat()
    corrupt_tensor_middle(model_path)
    os.utime(model_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert expected_output in CliRunner().invoke(main, arguments).output
