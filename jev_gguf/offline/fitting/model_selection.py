"""Select each question's fitting method by cross-validation. It must beat the class prior and the original answers."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jev_gguf.offline.evaluation.metrics import MIN_PROBABILITY, Example
from jev_gguf.offline.fitting import temperatures
from jev_gguf.offline.fitting.linear import (
    IndexArray,
    LinearMap,
    compute_log_probabilities,
    fit_inverse_temperature,
    fit_ridge,
)
from jev_gguf.schema.answers import Floats
from jev_gguf.schema.calibration import compute_question_key
from jev_gguf.schema.learned import FeatureType, LinearProbe, normalize_features

FOLD_COUNT = 10
MIN_DISTINCT_ROWS = 20
PENALTIES = (30, 10, 3, 1, 0.3, 0.1, 0.03)
MIN_RELATIVE_GAIN = 0.02  # relative reduction in log loss
MIN_GAIN_STANDARD_ERRORS = 2.5  # above the conventional 2, because the best of many candidates is tested


@dataclass(frozen=True)
class FitResult:
    """The result of fitting one question. If `probe` is None, the model's original answer is used."""

    examples: list[Example]
    outcome: str  # the selected method's name, or the reason that none was selected
    out_of_fold: list[Example] | None = None  # out-of-fold predictions of the best method, even if it was rejected
    probe: LinearProbe | None = None


class _Method(NamedTuple):
    name: str
    feature_type: FeatureType
    loss_multiplier: float  # penalizes a method with several hyperparameter values, whose best loss is biased low
    fit: Callable[[IndexArray], list[LinearMap]]  # training example indexes -> one map per hyperparameter value


class _Candidate(NamedTuple):
    method: _Method
    hyperparameter_index: int
    inverse_temperature: float
    log_probabilities: Floats  # out-of-fold, one row per example


def fit_questions(examples: Sequence[Example]) -> list[FitResult]:
    """Fit each question. All `examples` of a question must list its options in the same order."""
    by_question: dict[str, list[Example]] = {}
    for example in examples:
        by_question.setdefault(compute_question_key(example.question), []).append(example)
    return [_fit_question(question_examples) for question_examples in by_question.values()]


def _fit_question(examples: list[Example]) -> FitResult:
    distinct_row_count = len({example.group for example in examples})
    if distinct_row_count < MIN_DISTINCT_ROWS:
        return FitResult(
            examples, f"too few labels ({distinct_row_count} distinct rows; at least {MIN_DISTINCT_ROWS} are required)"
        )
    labels = np.array([example.label_index for example in examples])
    if len(set(labels)) == 1:
        return FitResult(examples, "every label is the same")
    logits = np.array([example.logits for example in examples], float)
    features_by_type = {"logits": normalize_features("logits", logits)}
    if all(example.hidden_state is not None for example in examples):
        hidden_states = np.array([example.hidden_state for example in examples], float)
        features_by_type["hidden"] = normalize_features("hidden", hidden_states)

    def compute_losses(log_probabilities: Floats) -> Floats:
        return np.asarray(-np.maximum(log_probabilities[np.arange(len(examples)), labels], np.log(MIN_PROBABILITY)))

    folds = _assign_folds(examples)
    candidates = (
        candidate
        for method in _iter_methods(examples, labels, features_by_type)
        for candidate in _iter_candidates(method, features_by_type[method.feature_type], labels, folds)
    )
    best = min(
        candidates,
        key=lambda candidate: compute_losses(candidate.log_probabilities).mean() * candidate.method.loss_multiplier,
    )
    out_of_fold = [
        replace(example, probabilities=probabilities)
        for example, probabilities in zip(examples, np.exp(best.log_probabilities), strict=True)
    ]

    best_losses = compute_losses(best.log_probabilities)
    # A high temperature lowers an overconfident model's loss even on random labels, so a fit must beat the class prior.
    class_prior_losses = -np.log(np.bincount(labels)[labels] / len(labels))
    if not _is_significantly_lower(best_losses, class_prior_losses):
        return FitResult(examples, "no gain over predicting the label frequencies", out_of_fold)
    # The method already beats the class prior, so a wrong choice between it and the original answer costs little.
    original_loss = np.mean([example.loss for example in examples])
    if best_losses.mean() >= (1 - MIN_RELATIVE_GAIN) * original_loss:
        return FitResult(examples, "no clear gain in log loss", out_of_fold)
    weights, bias = best.method.fit(np.arange(len(examples)))[best.hyperparameter_index]
    parameters = (_round_values(best.inverse_temperature * part) for part in (weights, bias))
    probe = LinearProbe(examples[0].question, best.method.name, best.method.feature_type, *parameters)
    return FitResult(examples, best.method.name, out_of_fold, probe)


def _iter_methods(
    examples: list[Example], labels: IndexArray, features_by_type: dict[str, Floats]
) -> Iterator[_Method]:
    question = examples[0].question
    option_count = len(question.options)

    def fit_calibration(train_indexes: IndexArray) -> list[LinearMap]:
        calibration = temperatures.fit_calibration([examples[index] for index in train_indexes], priors=True)
        prior = calibration.priors.get(compute_question_key(question), {})
        offsets = np.array([prior.get(name, 0.0) for name in question.names])
        return [LinearMap(np.eye(option_count) / calibration.get_temperature(question), offsets)]

    def make_ridge_fitter(feature_type: FeatureType) -> Callable[[IndexArray], list[LinearMap]]:
        return lambda train_indexes: fit_ridge(
            features_by_type[feature_type][train_indexes], labels[train_indexes], option_count, PENALTIES
        )

    yield _Method("temperature and priors", "logits", 1, fit_calibration)
    yield _Method("a linear map of the label logits", "logits", 1.05, make_ridge_fitter("logits"))
    if "hidden" in features_by_type:
        yield _Method("a linear readout of the hidden state", "hidden", 1.05, make_ridge_fitter("hidden"))


def _iter_candidates(method: _Method, features: Floats, labels: IndexArray, folds: IndexArray) -> Iterator[_Candidate]:
    validation_indexes = [np.flatnonzero(folds == fold) for fold in range(FOLD_COUNT)]
    fits = [method.fit(np.flatnonzero(folds != fold)) for fold in range(FOLD_COUNT)]
    original_order = np.argsort(np.concatenate(validation_indexes))
    for hyperparameter_index, linear_maps in enumerate(zip(*fits, strict=True)):
        fold_scores = [
            linear_map.compute_scores(features[indexes])
            for linear_map, indexes in zip(linear_maps, validation_indexes, strict=True)
        ]
        scores = np.concatenate(fold_scores)[original_order]
        inverse_temperature = fit_inverse_temperature(scores, labels)
        yield _Candidate(
            method, hyperparameter_index, inverse_temperature, compute_log_probabilities(inverse_temperature * scores)
        )


def _assign_folds(examples: list[Example]) -> IndexArray:
    """Return each example's fold index. Folds are stratified by label, and examples of one `group` share a fold."""
    label_by_group = {example.group: example.label_index for example in examples}
    groups = sorted(label_by_group)
    random.Random(0).shuffle(groups)
    folds = {group: index % FOLD_COUNT for index, group in enumerate(sorted(groups, key=label_by_group.__getitem__))}
    return np.array([folds[example.group] for example in examples])


def _is_significantly_lower(losses: Floats, baseline_losses: Floats) -> bool:
    gains = baseline_losses - losses
    min_effect_size = MIN_RELATIVE_GAIN * baseline_losses.mean()
    min_significant_gain = MIN_GAIN_STANDARD_ERRORS * gains.std() / np.sqrt(len(gains))
    return bool(gains.mean() > max(min_effect_size, min_significant_gain))


def _round_values(values: Floats) -> Floats:
    """Round to eight significant digits, which keeps the JSON output of `learn` small."""
    return np.array([float(f"{value:.8g}") for value in values.ravel().tolist()]).reshape(values.shape)
