import json

import numpy as np
import pytest

from jev_gguf import Decider, ModelError
from jev_gguf.schema import request
from jev_gguf.schema.answers import Answer
from jev_gguf.schema.calibration import Calibration, compute_question_key
from jev_gguf.schema.request import Option
from tests.helpers import NOUL


def make_answer(type, probabilities):
    options = tuple(Option(str(index)) for index in range(len(probabilities)))
    return Answer(request.Question("q", type, None, options), np.array(probabilities, dtype=float))


@pytest.mark.parametrize(
    ("type", "probabilities", "confidence"),
    [
        ("choice", [0.7, 0.2, 0.1], 0.55),
        ("choice", [0.1, 0.3, 0.6], 0.4),
        ("score", [0.7, 0.2, 0.1], 0.4),
        ("score", [0.1, 0.3, 0.6], 0.25),
        ("score", [0.5, 0, 0.5], 0),
        ("choice", [1], 1),
        ("score", [1], 1),
    ],
)
def test_confidence_matches_typesafe_formula(type, probabilities, confidence):
    assert make_answer(type, probabilities).confidence == confidence


def test_score_is_expected_level_and_tie_selects_first_option():
    assert make_answer("score", [0.1, 0.3, 0.6]).score == 1.5
    assert make_answer("choice", [0.2, 0.4, 0.4]).best_index == 1


@pytest.mark.parametrize("count", [3, 7, 150, 255])
@pytest.mark.parametrize("spread", [0, 1e-7, 1e-3, 5])
def test_rounded_probabilities_sum_to_one(count, spread):
    weights = np.exp(np.random.default_rng(count).normal(size=count) * spread)
    answer = make_answer("choice", weights / weights.sum())
    assert abs(sum(answer.probabilities) - 1) <= 1e-6
    assert answer.probabilities == pytest.approx(answer.exact_probabilities, abs=1e-6)
    assert answer.probabilities[answer.best_index] == max(answer.probabilities)


def test_calibration_prefers_per_count_temperature():
    calibration = Calibration({"choice": 2, "choice:3": 4})
    assert [
        calibration.get_temperature(make_answer(question_type, [1] * option_count).question)
        for question_type, option_count in (("choice", 3), ("choice", 2), ("score", 3))
    ] == [4, 2, 1]


def test_calibration_prior_is_invariant_to_option_order():
    question, reordered_question = (
        request.make_choice_question(id, "Which?", list(map(Option, names)), "")
        for id, names in (("a", "xy"), ("b", "yx"))
    )
    calibration = Calibration.loads(Calibration({}, {compute_question_key(question): {"x": np.log(3)}}).dumps(), "file")
    assert calibration.compute_probabilities(reordered_question, [0, 0]) == pytest.approx([0.25, 0.75])


def test_calibration_file_is_applied_and_changes_fingerprint(model_dir, decider, tmp_path):
    (path := tmp_path / "calibration.json").write_text(json.dumps({"temperatures": {"noul": 2}}), encoding="utf-8-sig")
    with Decider(model_dir, threads=1, calibration=path) as calibrated:
        result = calibrated.decide("late", NOUL, debug=True)
        assert calibrated.fingerprint != decider.fingerprint
    yes, no = result["x_jev"]["label_logits"]["q"]
    assert result["answers"]["q"]["noul"] == pytest.approx(1 / (1 + np.exp((no - yes) / 2)), abs=1e-6)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("{", "not valid JSON"),
        ("[]", "temperatures"),
        ('{"temperatures": {"noul": 0}}', "positive"),
        ('{"temperatures": {"noul": NaN}}', "positive"),
        ('{"temperatures": {}, "x_version": 3}', "upgrade"),
        ('{"temperatures": {}, "x_priors": {"a": 1}}', "x_priors"),
    ],
)
def test_calibration_rejects_invalid_file(text, expected_message):
    with pytest.raises(ModelError, match=expected_message):
        Calibration.loads(text, "file")


def test_calibration_warns_about_unused_temperature(caplog):
    Calibration.loads('{"temperatures": {"noul": 2, "choice:12": 2}}', "file")
    assert not caplog.text
    Calibration.loads('{"temperatures": {"noul": 2, "Choice": 2, "score: 3": 2}}', "file")
    assert "['Choice', 'score: 3'] are not used" in caplog.text
