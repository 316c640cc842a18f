import itertools
import math

import numpy as np
import pytest

from jev_gguf.offline.evaluation.metrics import (
    Example,
    OptionMetrics,
    compute_coverage,
    compute_metrics,
    compute_option_metrics,
    find_zero_recall_options,
)
from jev_gguf.schema.request import make_noul_question

GROUP_KEYS = map(str, itertools.count())


def make_example(yes_probability, label_index, flipped=None, question="q"):
    return Example(
        row_id=1,
        group=next(GROUP_KEYS),
        state_excerpt="",
        question=make_noul_question(question, None),
        label_index=label_index,
        probabilities=np.array([yes_probability, 1 - yes_probability]),
        logits=np.zeros(2),
        flipped=flipped,
    )


def test_metrics_match_worked_example():
    summary = compute_metrics(
        [make_example(0.95, 0, False), make_example(0.95, 1, True), make_example(0.25, 1, False), make_example(0.25, 1)]
    )
    assert summary.accuracy == 0.75
    assert summary.log_loss == pytest.approx(-math.log(0.95 * 0.05 * 0.75 * 0.75) / 4)
    assert summary.brier == pytest.approx(2 * (0.05**2 + 0.95**2 + 2 * 0.25**2) / 4)
    assert summary.calibration_error == pytest.approx((0.45 + 0.25) / 2)
    assert summary.flip_rate == pytest.approx(1 / 3)


def test_log_loss_is_finite_for_zero_probability_label():
    summary = compute_metrics([make_example(1.0, 1)])
    assert (summary.log_loss, summary.calibration_error) == (pytest.approx(math.log(1e6)), 1)
    assert (summary.flip_rate, summary.coverage.share, summary.coverage.threshold) == (None, 0, None)


def make_examples(count, yes_probability, label_index, question="q"):
    return [make_example(yes_probability, label_index, question=question) for _ in range(count)]


def test_zero_recall_option_is_reported_despite_high_accuracy():
    examples = make_examples(7, 0.2, 0) + make_examples(11, 0.8, 1) + make_examples(82, 0.2, 1)
    assert (compute_metrics(examples).accuracy, compute_metrics(examples).majority_baseline) == (0.82, 0.93)
    assert compute_option_metrics(examples) == {
        "yes": OptionMetrics(labelled=7, answered=11, caught=0, precision=0, recall=0),
        "no": OptionMetrics(labelled=93, answered=89, caught=82, precision=82 / 89, recall=82 / 93),
    }
    assert find_zero_recall_options(compute_option_metrics(examples)) == ["yes"]


def test_unused_option_has_no_precision_or_recall():
    options = compute_option_metrics(make_examples(3, 0.2, 1))
    assert (options["yes"], find_zero_recall_options(options)) == (OptionMetrics(0, 0, 0, None, None), [])


def test_majority_baseline_is_computed_per_question():
    examples = make_examples(3, 0.9, 0, "a") + make_examples(1, 0.9, 1, "a") + make_examples(4, 0.9, 1, "b")
    assert compute_metrics(examples).majority_baseline == 7 / 8


def test_coverage_reports_accepted_count_and_error_bound():
    result = compute_coverage(make_examples(70, 0.9, 0) + make_examples(10, 0.6, 1), 0.05)
    assert (result.threshold, result.accepted, result.share, result.error) == (0.9, 70, 70 / 80, 0)
    assert result.error_bound == pytest.approx(1 - 0.05 ** (1 / 70))


@pytest.mark.parametrize(("error_rate", "min_count"), [(0.05, 59), (0.01, 299), (0.5, 30)])
def test_coverage_requires_minimum_count_of_distinct_states(error_rate, min_count):
    assert compute_coverage(make_examples(min_count, 0.9, 0), error_rate).threshold == 0.9
    assert compute_coverage(make_examples(min_count - 1, 0.9, 0) * 3, error_rate).threshold is None


def test_coverage_has_no_threshold_for_zero_error_rate():
    assert compute_coverage(make_examples(500, 0.9, 0), 0).threshold is None


def test_threshold_does_not_split_equal_probabilities():
    examples = make_examples(100, 0.9, 0) + make_examples(30, 0.8, 0) + make_examples(30, 0.8, 1)
    assert compute_coverage(examples, 0.05).accepted == 100


def test_threshold_tolerates_one_confident_error():
    examples = [make_example(0.999, 1), *(make_example(0.99 - n / 1000, 0) for n in range(199))]
    assert compute_coverage(examples, 0.05).accepted == 200


def test_threshold_is_not_pooled_across_questions():
    easy = make_examples(900, 0.8, 0, "easy")
    hard = make_examples(91, 0.9, 0, "hard") + make_examples(9, 0.9, 1, "hard")
    assert [compute_coverage(examples, 0.05).threshold for examples in (easy, hard, easy + hard)] == [0.8, None, None]
    assert compute_coverage(easy + hard + make_examples(100, 0.95, 0, "hard"), 0.05).threshold == 0.95
