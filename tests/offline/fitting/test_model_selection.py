"""Method selection on synthetic logits and hidden states."""

import numpy as np
import pytest

from jev_gguf.offline.evaluation.metrics import Example
from jev_gguf.offline.fitting import summary
from jev_gguf.offline.fitting.linear import compute_log_probabilities, fit_ridge
from jev_gguf.offline.fitting.model_selection import fit_questions
from jev_gguf.schema.request import Option, Question

QUESTION = Question("q", "choice", "Which?", tuple(map(Option, "abcd")))
CLASS_DIRECTIONS = np.random.default_rng(0).normal(size=(4, 60))


def make_examples(labels, logits, hidden_states, groups=None):
    probabilities = np.exp(compute_log_probabilities(logits))
    groups = range(len(labels)) if groups is None else groups
    return [
        Example(index, str(group), "", QUESTION, label, probabilities[index], logits[index], None, hidden_states[index])
        for index, (group, label) in enumerate(zip(groups, labels, strict=True))
    ]


def generate_data(seed, count, *, hidden_signal=0.0, logit_signal=0.0, shift=0, class_count=4):
    """Return labels, logits and hidden states. `shift` moves the signal in the logits to another option."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=count)
    logits = logit_signal * np.eye(4)[(labels + shift) % 4] + rng.normal(size=(count, 4))
    return labels, logits, 5 + hidden_signal * CLASS_DIRECTIONS[labels] + rng.normal(size=(count, 60))


def test_hidden_state_fit_is_calibrated_on_new_rows():
    (result,) = fit_questions(make_examples(*generate_data(1, 200, hidden_signal=0.3)))
    labels, _, hidden_states = generate_data(2, 3000, hidden_signal=0.3)
    probabilities = np.array([result.probe.compute_probabilities(row) for row in hidden_states])
    accuracy = (probabilities.argmax(axis=1) == labels).mean()
    assert accuracy > 0.7
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.05)
    assert np.mean([example.correct for example in result.out_of_fold]) == pytest.approx(accuracy, abs=0.06)


def test_selection_uses_linear_map_for_permuted_logits():
    (result,) = fit_questions(make_examples(*generate_data(1, 100, logit_signal=3, shift=1)))
    assert result.outcome == "a linear map of the label logits"
    assert result.probe.compute_probabilities(np.array([0.0, 0, 3, 0])).argmax() == 1


def test_selection_uses_temperature_and_priors_for_scaled_biased_logits():
    labels, logits, hidden_states = generate_data(1, 100, logit_signal=1.5)
    (result,) = fit_questions(make_examples(labels, 8 * logits + [9, 0, 0, 0], hidden_states))
    assert result.outcome == "temperature and priors"


def test_selection_fits_nothing_for_calibrated_model():
    labels, logits, hidden_states = generate_data(1, 200, logit_signal=2)
    (result,) = fit_questions(make_examples(labels, 2 * logits, hidden_states))  # the true posterior
    assert (result.probe, result.outcome) == (None, "no clear gain in log loss")


@pytest.mark.parametrize("seed", range(8))
def test_selection_fits_nothing_for_shuffled_labels(seed):
    labels, logits, hidden_states = generate_data(seed, 100, hidden_signal=1, logit_signal=3)
    (result,) = fit_questions(make_examples(np.random.default_rng(seed).permutation(labels), 5 * logits, hidden_states))
    assert result.probe is None
    assert "no gain" in result.outcome


def test_cross_validation_does_not_leak_duplicate_rows():
    labels, logits, hidden_states = (np.repeat(part, 5, axis=0) for part in generate_data(1, 30))
    (result,) = fit_questions(make_examples(labels, logits, hidden_states, np.repeat(range(30), 5)))
    assert result.probe is None


def test_summary_reports_too_few_labels_and_missing_options():
    def format_summary(row_count):
        results = fit_questions(make_examples(*generate_data(1, row_count, hidden_signal=1, class_count=3)))
        return "\n".join(summary.iter_summary_lines(results))

    assert "keeps the original answer: too few labels (19" in format_summary(19)
    assert "More examples would help: d (none, so it will rarely be predicted)" in format_summary(60)


@pytest.mark.parametrize("count", [20, 200])
def test_ridge_satisfies_normal_equations_in_primal_and_dual_form(count):
    labels, _, features = generate_data(1, count, hidden_signal=1)
    (fit,) = fit_ridge(features, labels, 4, [0.5])
    scale, residuals = features.std(axis=0) * np.sqrt(60), np.eye(4)[labels] - fit.compute_scores(features)
    assert np.allclose(((features - features.mean(axis=0)) / scale).T @ residuals, 0.5 * (fit.weights * scale).T)
    assert np.allclose(residuals.sum(axis=0), 0)
