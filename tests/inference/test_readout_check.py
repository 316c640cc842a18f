"""The readout check: selection, caching and reporting. The random-weight model fails with both readouts."""

import json
import logging

import numpy as np
import pytest
from click.testing import CliRunner

from jev_gguf import Decider, ModelError
from jev_gguf.cli import main
from jev_gguf.inference import readout_check
from jev_gguf.offline.backends.local import open_local_backend
from jev_gguf.schema.learned import LinearProbe, LinearProbes
from jev_gguf.schema.request import parse_questions
from tests.helpers import NOUL, run_cli, run_server


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("JEV_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def load_decider(llama_dir, caplog):
    """Loads the model, and returns its readout and whether the readout check ran."""
    caplog.set_level(logging.INFO, "jev_gguf")

    def load_and_inspect(**settings):
        caplog.clear()
        with Decider(llama_dir, threads=1, **settings) as decider:
            assert f"Readout: {decider.readout}." in caplog.messages
            return decider.readout, "Checking which readout" in caplog.text

    return load_and_inspect


@pytest.fixture
def set_correct_probabilities(monkeypatch):
    """Sets the probability that each readout assigns to the correct answers."""

    def patch_probabilities(**by_readout):
        monkeypatch.setattr(
            readout_check,
            "compute_correct_probability",
            lambda runtime, readout_config, *case: by_readout[readout_config.readout],
        )

    return patch_probabilities


@pytest.mark.parametrize(("letters", "names", "readout"), [(0.9, 1, "letters"), (0.5, 0.9, "names")])
def test_readout_check_runs_once_and_flag_overrides_it(
    load_decider, set_correct_probabilities, letters, names, readout
):
    set_correct_probabilities(letters=letters, names=names)
    assert [load_decider(), load_decider()] == [(readout, True), (readout, False)]
    assert load_decider(readout="letters-v1") == ("letters-v1", False)
    assert load_decider(format="plain") == (readout, True)


@pytest.mark.parametrize("change", [{"version": 2}, {"readout": "runes"}, None])
def test_readout_check_reruns_if_cached_result_is_unreadable(load_decider, set_correct_probabilities, home, change):
    set_correct_probabilities(letters=0, names=1)
    load_decider()
    (path,) = home.glob("verdicts/*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change) if change else "{")
    assert [load_decider(), load_decider()] == [("names", True), ("names", False)]


def test_readout_check_tolerates_unwritable_cache(load_decider, set_correct_probabilities, home):
    set_correct_probabilities(letters=0, names=1)
    home.write_text("a file, where the directory should be")
    assert [load_decider(), load_decider()] == [("names", True), ("names", True)]


def test_readout_check_caches_nothing_if_context_is_too_small(load_decider, home, caplog):
    load_decider(context=96)
    assert "letters readout cannot be checked" in caplog.text
    assert not list(home.glob("verdicts/*"))


def test_readout_check_failure_is_reported_by_load_smoke_and_doctor(load_decider, llama_dir, caplog):
    warning = "failed the readout check with every readout"
    with run_server(llama_dir, "--threads", 1) as server:
        limits, smoke = server.client.get("/v1/limits").json(), run_cli("smoke", server.url)
        body = {"state": "late", "questions": NOUL}
        assert (
            server.post_decision(body)
            == server.post_decision(body, readout="letters")
            != server.post_decision(body, readout="names")
        )
        assert warning in server.read_log()
    assert (limits["readout"], limits["passed_check"]) == ("letters", False)
    assert limits["readout_fingerprints"]["letters"] == limits["fingerprint"]
    assert len(set(limits["readout_fingerprints"].values())) == 3
    assert (smoke.returncode, warning in smoke.stdout) == (1, True)
    assert load_decider() == ("letters", False)
    assert warning in caplog.text
    assert warning in CliRunner().invoke(main, ["doctor"]).output


@pytest.mark.parametrize("command", ["calibrate", "learn"])
def test_fitted_file_selects_names_readout(load_decider, llama_dir, tmp_path, command):
    texts = ["parcel late, parcel lost", "REFUND MY CARD NOW!"]
    rows = [
        {"state": f"{index} {texts[index % 2]}", "questions": NOUL, "labels": {"q": index % 2 == 0}}
        for index in range(24)
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    output_path = tmp_path / "fitted.json"
    arguments = f"{command} {tmp_path}/rows.jsonl --model {llama_dir} --threads 1 --readout names --out {output_path}"
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    assert load_decider(calibration=output_path) == ("names", False)
    with (
        Decider(llama_dir, threads=1, calibration=output_path) as fitted,
        Decider(llama_dir, readout="names", threads=1) as unfitted,
    ):
        assert fitted.decide(texts[0], NOUL)["answers"] != unfitted.decide(texts[0], NOUL)["answers"]
    with pytest.raises(ModelError, match="prompt format"):
        load_decider(calibration=output_path, question_first=True)


def test_hidden_state_probe_uses_same_prompt_as_training(llama_dir, tmp_path):
    state = "parcel late"
    with open_local_backend(llama_dir, threads=1, readout="names", hidden_states=True) as training_backend:
        hidden_state = training_backend.submit({"state": state, "questions": NOUL}).result().by_id["q"].hidden_state
    weights = np.random.default_rng(0).normal(size=(2, len(hidden_state)))
    probe = LinearProbe(*parse_questions(NOUL), "random", "hidden", weights, np.zeros(2))
    (tmp_path / "learned.json").write_text(LinearProbes("tiny", training_backend.identity.model_id, (probe,)).dumps())
    with Decider(llama_dir, threads=1, calibration=tmp_path / "learned.json") as decider:
        answer = decider.decide(state, NOUL)["answers"]["q"]["noul"]
        assert decider.readout == "names"
    assert answer == pytest.approx(probe.compute_probabilities(hidden_state)[0], abs=1e-5)
