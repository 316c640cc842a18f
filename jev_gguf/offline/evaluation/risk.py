"""Select a probability threshold that bounds the error rate on new rows, not only on the evaluated sample.

The lowest threshold that meets the error rate on the sample usually does so by chance. Each threshold must therefore
pass an exact binomial test. They are tested in descending order until one fails (fixed-sequence testing), which needs
no multiple-testing correction. One early error would end that search, so it restarts at a few predetermined counts of
accepted answers, and `SIGNIFICANCE` is divided among these starting points (Bonferroni correction).
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

SIGNIFICANCE = 0.05  # the maximum probability of selecting a threshold whose true error rate exceeds the target
_MIN_SAMPLE_COUNT = 30  # smaller samples get no threshold, regardless of the error rate


@dataclass(frozen=True)
class ThresholdResult:
    threshold: float
    accepted_count: int
    error_count: int
    error_bound: float


def compute_min_sample_count(error_rate: float, significance: float = SIGNIFICANCE) -> float:
    """Return the number of error-free answers needed to pass the binomial test, or infinity if `error_rate` is 0."""
    if not error_rate:
        return math.inf
    return max(_MIN_SAMPLE_COUNT, math.ceil(math.log(significance) / math.log1p(-error_rate)))


def find_lowest_threshold(answers: Iterable[tuple[float, bool]], error_rate: float) -> ThresholdResult | None:
    """Return the lowest threshold that bounds the error rate by `error_rate`, or None.

    `answers` are independent (max probability, correct) pairs.
    """
    sorted_answers = sorted(answers, reverse=True)
    sample_count = len(sorted_answers)
    if sample_count < compute_min_sample_count(error_rate):
        return None
    num_starts = 1 + round(math.log2(sample_count / compute_min_sample_count(error_rate)))
    significance = SIGNIFICANCE / num_starts
    first_start_count = compute_min_sample_count(error_rate, significance)
    start_counts = set(np.geomspace(first_start_count, sample_count, num_starts).round().tolist())

    threshold, accepted_count, accepted_error_count = None, 0, 0
    error_count, is_searching = 0, False
    for count, (max_probability, correct) in enumerate(sorted_answers, 1):
        error_count += not correct
        is_searching = is_searching or count in start_counts
        splits_tie = count < sample_count and sorted_answers[count][0] == max_probability
        if is_searching and not splits_tie:
            has_no_new_error = threshold is not None and error_count == accepted_error_count
            is_searching = has_no_new_error or _compute_binomial_cdf(error_count, count, error_rate) <= significance
            if is_searching:
                threshold, accepted_count, accepted_error_count = max_probability, count, error_count
    if threshold is None:
        return None
    error_bound = _compute_upper_bound(accepted_error_count, accepted_count, significance)
    return ThresholdResult(threshold, accepted_count, accepted_error_count, error_bound)


def _compute_binomial_cdf(error_count: int, count: int, rate: float) -> float:
    """Return P(X <= `error_count`) for X ~ Binomial(`count`, `rate`). Each term is the previous one times a ratio."""
    k = np.arange(error_count)
    log_ratios = np.log((count - k) / (k + 1) * rate / (1 - rate))
    return float(np.exp(np.cumsum([count * math.log1p(-rate), *log_ratios])).sum())


def _compute_upper_bound(error_count: int, count: int, significance: float) -> float:
    """Return the Clopper-Pearson upper bound on the error rate, by bisection."""
    low, high = 0.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        if _compute_binomial_cdf(error_count, count, middle) > significance:
            low = middle
        else:
            high = middle
    return low
