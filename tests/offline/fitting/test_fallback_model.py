"""Check the README's headline accuracy for the fallback model on public data."""

import random
from collections import Counter

import pytest

from bench.quality.learning import collect_examples, fit_and_predict, load_intent_task
from bench.quality.polyai import sample_banking10
from jev_gguf.offline.evaluation.metrics import compute_metrics
from jev_gguf.offline.inputs.rows import InputOptions


@pytest.mark.slow
def test_fallback_model_accuracy_on_ten_intents_improves_with_100_labels(shared_directory, fallback_model_dir):
    train, test = (shared_directory / f"data/eval/banking10_{name}.csv" for name in ("train", "test"))
    input_options = InputOptions(questions=load_intent_task(train)[0])
    train_examples, test_examples = (
        collect_examples(str(fallback_model_dir), path, input_options, mmproj="none") for path in (train, test)
    )
    fitted_metrics = compute_metrics(fit_and_predict(train_examples, test_examples))
    baseline_metrics = compute_metrics(test_examples)
    assert 0.75 <= baseline_metrics.accuracy < 0.9 <= fitted_metrics.accuracy
    assert baseline_metrics.calibration_error < 0.15
    assert fitted_metrics.calibration_error < 0.08


def test_banking10_samples_same_intents_for_train_and_test(tmp_path):
    (tmp_path / "banking_data").mkdir()
    for name in ("train", "test"):
        lines = [f"{name} {n},intent_{n % 4}\n" for n in range(80)]
        (tmp_path / f"banking_data/{name}.csv").write_text("text,category\n" + "".join(lines))
    train, test = (
        Counter(row["label"] for row in rows) for rows in sample_banking10(tmp_path, random.Random(0), 2).values()
    )
    assert train.keys() == test.keys()
    assert ([*train.values()], [*test.values()]) == ([10, 10], [15, 15])
