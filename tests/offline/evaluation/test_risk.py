import numpy as np
import pytest

from jev_gguf.offline.evaluation.risk import find_lowest_threshold

# Error probability as a function of the maximum probability, which is sampled uniformly from 0.5 to 1.
ERROR_FUNCTIONS = {
    "just above target rate": lambda probability: np.full_like(probability, 0.052),
    "accurate when confident": lambda probability: 2 * (1 - probability) ** 2,
    "linear error growth": lambda probability: 0.02 + 0.2 * (1 - probability),
    "inaccurate when most confident": lambda probability: np.where(
        probability > 0.98, 0.3, 0.01 + 0.2 * (1 - probability)
    ),
}


def simulate_thresholds(error_function, row_count, sample_count):
    """For each sample that gets a threshold, yield the true error rate and the true coverage at that threshold."""
    rng, probability_grid = np.random.default_rng(0), np.linspace(0.5, 1, 5001)
    for _ in range(sample_count):
        max_probabilities = rng.uniform(0.5, 1, row_count)
        is_correct = rng.random(row_count) >= error_function(max_probabilities)
        if result := find_lowest_threshold(zip(max_probabilities.tolist(), is_correct.tolist(), strict=True), 0.05):
            accepted = probability_grid >= result.threshold
            yield error_function(probability_grid[accepted]).mean(), accepted.mean()


@pytest.mark.parametrize("row_count", [100, 600])
@pytest.mark.parametrize("name", ERROR_FUNCTIONS)
def test_threshold_bounds_error_rate_in_95_percent_of_samples(name, row_count):
    assert sum(error > 0.05 for error, _ in simulate_thresholds(ERROR_FUNCTIONS[name], row_count, 300)) <= 15


def test_threshold_coverage_approaches_optimum_on_large_sample():
    # With the true error function known, the optimal threshold would accept 55%.
    coverages = [coverage for _, coverage in simulate_thresholds(ERROR_FUNCTIONS["accurate when confident"], 2000, 20)]
    assert len(coverages) == 20
    assert np.mean(coverages) > 0.4
