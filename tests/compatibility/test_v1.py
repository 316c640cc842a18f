"""Files that release 33b3c47 wrote. Everything in v1/ came from that commit: never edit it.

Its cache has two copies of the random-weight tiny-llama: one converted from a checkpoint, and one downloaded as GGUF.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest

from bench.harness.random_model import rewrite_gguf
from jev_gguf import Decider
from tests.helpers import get_probabilities, run_cli
from tests.models.hub import MockHub, read_files

V1 = Path(__file__).with_name("v1")
EXPECTED = json.loads((V1 / "expected.json").read_text())
CONVERTED, DOWNLOADED = "someone/checkpoint:Q4_0", "someone/tiny-GGUF"
QUESTIONS = {
    "late": {"type": "noul", "instructions": "Is it late?"},
    "team": {"type": "choice", "instructions": "Who?", "criteria": ["billing", "shipping"]},
    "mood": {"type": "score", "criteria": ["calm", "angry"]},
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = MockHub()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    yield server
    server.shut_down()


@pytest.fixture
def working_directory(tmp_path, monkeypatch, hub):
    """A working copy of v1/, with JEV_HOME set to its cache and an empty hub."""
    directory = shutil.copytree(V1, tmp_path / "v1")
    monkeypatch.setenv("JEV_HOME", str(directory / "cache"))
    monkeypatch.chdir(directory)
    return directory


def test_cached_models_load_in_place_without_hub(working_directory, hub):
    assert run_cli("models").stdout.startswith((V1 / "models.txt").read_text())
    for name in (CONVERTED, DOWNLOADED):
        with Decider(name, threads=1) as decider:
            assert decider.decide("late", QUESTIONS)["answers"].keys() == QUESTIONS.keys()
    assert hub.requests == []
    for new_directory in ("verdicts", "checksums"):
        shutil.rmtree(working_directory / "cache" / new_directory)
    assert read_files(working_directory / "cache") == read_files(V1 / "cache")


def test_pull_of_cached_model_downloads_nothing(working_directory, hub):
    [directory] = working_directory.glob("cache/downloads/huggingface/*")
    hub.publish(DOWNLOADED, {name: data for name, data in read_files(directory).items() if not name.startswith(".")})
    assert run_cli("pull", DOWNLOADED).stdout == f"{directory / 'tiny.Q4_0.gguf'}\n"
    assert hub.downloads == []


@pytest.mark.parametrize("name", ["answers.jsonl", "answers.csv"])
def test_partial_batch_resumes(working_directory, name):
    result = run_cli("batch", "tickets.csv", "--questions", "questions.json", "--model", CONVERTED, "--out", name)
    assert "3 of 6 rows are already done" in result.stderr
    assert "5 answered, 1 with an error" in result.stderr
    assert (working_directory / name).read_bytes().startswith((V1 / name).read_bytes().rpartition(b"\n")[0])
    lines = (working_directory / name).read_text().splitlines()
    rows = csv.DictReader(lines) if name.endswith(".csv") else map(json.loads, lines)
    assert [row["id"] for row in rows] == [f"t{n}" for n in range(1, 7)]


@pytest.fixture(scope="module")
def old_model(model_dir, tmp_path_factory):
    """The current conversion of the tiny random-weight model, with the `jev.*` keys that release 33b3c47 wrote."""
    directory = shutil.copytree(model_dir, tmp_path_factory.mktemp("keys") / "model")
    [model] = (path for path in directory.glob("*.gguf") if "mmproj" not in path.name)
    rewrite_gguf(model_dir / model.name, model, json.loads((V1 / "keys.json").read_text()))
    return model


@pytest.mark.parametrize(
    ("name", "setting"), [("keys.json", None), ("calibration.json", "calibration"), ("format.yaml", "format")]
)
def test_stored_file_reproduces_recorded_answers(old_model, name, setting):
    with Decider(old_model, threads=1, **{setting: V1 / name} if setting else {}) as decider:
        result = decider.decide("The parcel is late.", QUESTIONS, debug=True)
    assert result["x_jev"]["prompts"] == EXPECTED[name]["prompts"]
    assert get_probabilities(result) == pytest.approx(EXPECTED[name]["probabilities"], abs=2e-3)


def test_verify_passes_against_stored_record(old_model):
    result = run_cli("verify", old_model, "--against", V1 / "record.json", "--max-drift", 2e-3)
    assert result.returncode == 0, result.stderr
    assert "image" in result.stdout
