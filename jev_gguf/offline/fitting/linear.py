"""Ridge regression on one-hot labels. It has a closed form, and beats logistic regression at about 100 examples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jev_gguf.schema.answers import Floats

type IndexArray = NDArray[np.intp]


class LinearMap(NamedTuple):
    weights: Floats  # shape (options, features)
    bias: Floats

    def compute_scores(self, features: Floats) -> Floats:
        return np.asarray(features @ self.weights.T + self.bias)


def compute_log_probabilities(scores: Floats) -> Floats:
    return np.asarray(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))


def fit_ridge(features: Floats, labels: IndexArray, option_count: int, penalties: Sequence[float]) -> list[LinearMap]:
    """Return one `LinearMap` of the raw `features` per L2 penalty in `penalties`.

    The penalty applies to standardized features, scaled so that rows have about unit norm.
    """
    row_count, feature_count = features.shape
    mean, std = features.mean(axis=0), features.std(axis=0)
    scale = np.divide(1, std * np.sqrt(feature_count), out=np.zeros_like(std), where=std > 1e-9)
    standardized, targets = (features - mean) * scale, np.eye(option_count)[labels]
    class_frequencies = targets.mean(axis=0)
    # Solve the dual form if there are fewer rows than features, and otherwise the primal form.
    use_dual = row_count < feature_count
    gram = standardized @ standardized.T if use_dual else standardized.T @ standardized
    right_hand_side = targets - class_frequencies if use_dual else standardized.T @ (targets - class_frequencies)
    fits = []
    for penalty in penalties:
        solution = np.linalg.solve(gram + penalty * np.eye(len(gram)), right_hand_side)
        weights = (standardized.T @ solution if use_dual else solution).T * scale
        fits.append(LinearMap(weights, class_frequencies - weights @ mean))
    return fits


def fit_inverse_temperature(scores: Floats, labels: IndexArray) -> float:
    """Return the inverse temperature that minimizes the log loss of the held-out `scores`, by bisection.

    As in Platt scaling, the labels are smoothed, so that an error-free sample does not yield probabilities of 0 or 1.
    """
    row_count, option_count = scores.shape
    targets = (np.eye(option_count)[labels] * row_count + 1 / option_count) / (row_count + 1)
    low, high = 0.01, 1000.0
    for _ in range(20):  # the loss is convex in the factor
        factor = np.sqrt(low * high)
        is_overconfident = ((np.exp(compute_log_probabilities(factor * scores)) - targets) * scores).sum() > 0
        low, high = (low, factor) if is_overconfident else (factor, high)
    return float(factor)
