"""Files that release 14d8437 wrote, before there was a choice of readout. Never edit v2/.

Their states are conversations, and their model is the random-weight tiny-llama in v1/'s cache, with format `chat`.
"""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from jev_gguf import Decider
from jev_gguf.cli import main
from jev_gguf.inference import readout_check
from tests.helpers import get_probabilities, run_server
from tests.offline.inputs.helpers import read_output_rows

V2 = Path(__file__).with_name("v2")
MODEL = V2.with_name("v1") / "cache/downloads/huggingface/someone--tiny-GGUF@main/tiny.Q4_0.gguf"
EXPECTED = json.loads((V2 / "expected.json").read_text())
QUESTIONS = json.loads((V2 / "questions.json").read_text())
LAST_STATE = json.loads((V2 / "chats.jsonl").read_text().splitlines()[-1])["state"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A working copy of v2/, and a model whose default readout is `names`."""
    directory = shutil.copytree(V2, tmp_path / "v2")
    shutil.copy(MODEL, tmp_path)
    monkeypatch.chdir(directory)
    monkeypatch.setattr(readout_check, "find_passing_readout", lambda runtime: "names")
    return directory


@pytest.fixture
def model(tmp_path):
    return tmp_path / MODEL.name


def invoke_batch(*flags):
    return CliRunner().invoke(main, ["batch", "chats.jsonl", "--questions", "questions.json", *map(str, flags)])


def assert_matches_release(result, name):
    # Quantized matrix products round differently on different CPUs.
    assert get_probabilities(result) == pytest.approx(EXPECTED[name]["probabilities"], abs=0.02)


@pytest.mark.parametrize("name", ["calibration.json", "learned.json"])
def test_fitted_file_selects_its_original_prompts(model, name):
    with Decider(model, threads=1, calibration=name) as decider:
        result = decider.decide(LAST_STATE, QUESTIONS, debug=True)
        assert (decider.readout, decider.fingerprint) == ("letters-v1", EXPECTED[name]["fingerprint"])
    assert result["x_jev"]["prompts"] == EXPECTED[name]["prompts"]
    assert_matches_release(result, name)


def test_sibling_calibration_selects_its_original_prompts(model):
    with Decider(model, threads=1) as decider:
        assert decider.readout == "names"
    shutil.copy("calibration.json", model.parent)
    with Decider(model, threads=1) as decider:
        assert decider.fingerprint == EXPECTED["calibration.json"]["fingerprint"]


@pytest.mark.parametrize(
    "flags",
    [
        ("--out", "answers.jsonl"),
        ("--out", "answers.jsonl", "--update"),
        ("--out", "answers.jsonl", "--update", "--thresholds", "thresholds.json"),
        ("--out", "new.jsonl", "--thresholds", "thresholds.json"),
    ],
)
def test_batch_and_thresholds_select_their_original_readout(model, working_directory, flags):
    result = invoke_batch("--model", model, "--threads", 1, *flags)
    assert result.exit_code == 0, result.output
    assert_matches_release(read_output_rows(working_directory / flags[1])[-1], "none")
    record = json.loads((working_directory / f"{flags[1]}.run.json").read_text())
    assert record["fingerprint"] == EXPECTED["none"]["fingerprint"]


def test_batch_resumes_on_server_with_names_readout(model, working_directory):
    with run_server(model, "--threads", 1, "--readout", "names") as server:
        result = invoke_batch("--url", server.url, "--out", "answers.jsonl")
    assert result.exit_code == 0, result.output
    assert (working_directory / "answers.jsonl").read_bytes().startswith((V2 / "answers.jsonl").read_bytes())
    assert_matches_release(read_output_rows(working_directory / "answers.jsonl")[-1], "none")


def test_resume_rejects_conflicting_explicit_readout(model):
    result = invoke_batch("--model", model, "--threads", 1, "--readout", "names", "--out", "answers.jsonl")
    assert result.exit_code == 1
    assert "the model or its settings have changed" in result.output
