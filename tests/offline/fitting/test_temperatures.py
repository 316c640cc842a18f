from dataclasses import replace

import numpy as np
import pytest

from jev_gguf.errors import JevError
from jev_gguf.offline.evaluation.metrics import Example, compute_metrics
from jev_gguf.offline.fitting.temperatures import cross_validate, fit_calibration
from jev_gguf.schema.answers import log_softmax
from jev_gguf.schema.calibration import compute_question_key
from jev_gguf.schema.request import parse_questions


def simulate_examples(count, temperature, bias=(0, 0, 0), seed=0):
    """Simulate a model whose logits are the true logits, offset by `bias` and multiplied by `temperature`."""
    rng = np.random.default_rng(seed)
    examples = []
    for row in range(count):
        order = rng.permutation(len(bias))
        [question] = parse_questions({"q": {"type": "choice", "criteria": [f"o{i}" for i in order]}})
        true_log_probabilities = log_softmax(rng.normal(0, 1.5, len(bias)))
        logits = (true_log_probabilities + np.array(bias)[order]) * temperature + 20
        label_index = int(rng.choice(len(bias), p=np.exp(true_log_probabilities)))
        examples.append(Example(row, str(row), "", question, label_index, np.exp(log_softmax(logits)), logits))
    return examples


@pytest.mark.parametrize("temperature", [0.3, 1, 8])
def test_fit_recovers_true_temperature(temperature):
    calibration = fit_calibration(simulate_examples(2000, temperature), priors=False)
    assert calibration.temperatures == {"choice": pytest.approx(temperature, rel=0.1)}
    assert not calibration.priors


def test_fit_prior_cancels_bias_in_any_option_order():
    examples = simulate_examples(2000, 2, bias=(2, -2, 0))
    calibration = fit_calibration(examples, priors=True)
    assert calibration.priors == {
        compute_question_key(examples[0].question): pytest.approx({"o0": -2, "o1": 2, "o2": 0}, abs=0.25)
    }
    assert calibration.temperatures["choice"] == pytest.approx(2, rel=0.1)
    assert compute_metrics(cross_validate(examples, priors=True)).accuracy > compute_metrics(examples).accuracy + 0.1


def test_fit_adds_temperature_per_option_count_with_enough_rows():
    examples = simulate_examples(1000, 4, (0, 0)) + simulate_examples(1000, 0.5, (0,) * 4) + simulate_examples(20, 1)
    temperatures = fit_calibration(examples, priors=False).temperatures
    assert list(temperatures) == ["choice", "choice:2", "choice:4"]
    assert [temperatures["choice:2"], temperatures["choice:4"]] == pytest.approx([4, 0.5], rel=0.15)


@pytest.mark.parametrize("select_label", [np.argmax, np.argmin])
def test_fit_temperature_is_bounded_if_all_correct_or_all_incorrect(select_label):
    examples = [replace(example, label_index=int(select_label(example.logits))) for example in simulate_examples(50, 1)]
    temperature = fit_calibration(examples, priors=True).temperatures["choice"]
    assert 0.01 < temperature < 1000
    assert (temperature < 1) == (select_label is np.argmax)


def test_cross_validation_excludes_row_label_and_duplicates():
    examples = simulate_examples(30, 3)
    examples += [examples[0]] * 10
    relabeled = [
        replace(example, label_index=(example.label_index + 1) % 3) if example is examples[0] else example
        for example in examples
    ]
    before, after = (cross_validate(dataset, priors=True) for dataset in (examples, relabeled))
    assert before[0].probabilities.tolist() == after[0].probabilities.tolist()
    assert any(a.max_probability != b.max_probability for a, b in zip(before, after, strict=True))


def test_cross_validation_rejects_too_few_rows():
    with pytest.raises(JevError, match="at least 10"):
        cross_validate(simulate_examples(9, 1), priors=False)
