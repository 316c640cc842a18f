"""Fit softmax temperatures and priors (a question's per-option logit offsets) to labels, and cross-validate them."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jev_gguf.errors import JevError
from jev_gguf.offline.evaluation.metrics import Example
from jev_gguf.schema.answers import Floats
from jev_gguf.schema.calibration import Calibration, compute_question_key

FOLD_COUNT = 5
MIN_DISTINCT_ROWS = 10
MIN_EXAMPLES_PER_TYPE = 8  # to fit a temperature for a question type
MIN_EXAMPLES_PER_OPTION_COUNT = 50  # to fit a separate temperature for an option count
MIN_EXAMPLES_PER_PRIOR = 8  # to fit a question's prior
_PRIOR_STD = 3.0  # of the Gaussian penalty on the offsets, in log-odds; keeps the offset of an unseen label finite


def cross_validate(examples: Sequence[Example], *, priors: bool) -> list[Example]:
    """Calibrate each example with a fit on the other folds. Examples of one `group` (duplicate rows) share a fold."""
    groups = sorted({example.group for example in examples})
    if len(groups) < MIN_DISTINCT_ROWS:
        raise JevError(
            f"a calibration requires at least {MIN_DISTINCT_ROWS} distinct labeled rows, but there are {len(groups)}"
        )
    random.Random(0).shuffle(groups)
    folds = {group: index % FOLD_COUNT for index, group in enumerate(groups)}
    fits = [
        fit_calibration([example for example in examples if folds[example.group] != fold], priors=priors)
        for fold in range(FOLD_COUNT)
    ]
    calibrated_examples = []
    for example in examples:
        probabilities = fits[folds[example.group]].compute_probabilities(example.question, example.logits)
        calibrated_examples.append(replace(example, probabilities=probabilities))
    return calibrated_examples


def fit_calibration(examples: Sequence[Example], *, priors: bool) -> Calibration:
    """Fit a temperature per question type and per frequent option count. With `priors`, also fit per-option offsets."""
    calibration = Calibration()
    for question_type in sorted({example.question.type for example in examples}):
        type_examples = [example for example in examples if example.question.type == question_type]
        if len(type_examples) < MIN_EXAMPLES_PER_TYPE:
            continue
        examples_by_temperature_key: dict[str, list[Example]] = {question_type: type_examples}
        counts = Counter(len(example.logits) for example in type_examples)
        for option_count, count in sorted(counts.items()):
            if count >= MIN_EXAMPLES_PER_OPTION_COUNT and len(counts) > 1:
                examples_by_temperature_key[f"{question_type}:{option_count}"] = [
                    example for example in type_examples if len(example.logits) == option_count
                ]
        # "type:count" keys come after "type", so the priors that remain match the temperature that a question uses.
        for key, key_examples in examples_by_temperature_key.items():
            calibration.temperatures[key], fitted_priors = _fit_temperature_and_priors(key_examples, priors)
            calibration.priors.update(fitted_priors)
    return calibration


@dataclass(frozen=True)
class _ExampleBatch:
    """Examples with the same option count and the same prior, if any."""

    logits: Floats  # shape (examples, options)
    one_hot_labels: Floats  # same shape
    prior_slice: slice | None  # the prior's range in the parameter vector


def _fit_temperature_and_priors(examples: Sequence[Example], priors: bool) -> tuple[float, dict[str, dict[str, float]]]:
    question_keys = [compute_question_key(example.question) if priors else "" for example in examples]
    counts = Counter(question_keys)
    # Keyed by (question key, option count). The question key is empty for examples that get no prior.
    examples_by_key: dict[tuple[str, int], list[Example]] = {}
    for question_key, example in zip(question_keys, examples, strict=True):
        prior_key = question_key if counts[question_key] >= MIN_EXAMPLES_PER_PRIOR else ""
        examples_by_key.setdefault((prior_key, len(example.logits)), []).append(example)

    batches, parameter_count = {}, 1
    for (prior_key, option_count), members in examples_by_key.items():
        # Sort the options by name, because rows may list one question's options in different orders.
        orders = np.array([sorted(range(option_count), key=example.question.names.__getitem__) for example in members])
        logits = np.take_along_axis(np.array([example.logits for example in members], dtype=float), orders, axis=1)
        one_hot_labels = (orders == np.array([[example.label_index] for example in members])).astype(float)
        batches[prior_key, option_count] = _ExampleBatch(
            logits - logits.max(axis=1, keepdims=True),
            one_hot_labels,
            slice(parameter_count, parameter_count + option_count) if prior_key else None,
        )
        parameter_count += option_count if prior_key else 0

    parameters = _minimize_loss(list(batches.values()), parameter_count)
    fitted_priors = {}
    for (prior_key, option_count), batch in batches.items():
        if batch.prior_slice:
            names = sorted(examples_by_key[prior_key, option_count][0].question.names)
            fitted_priors[prior_key] = dict(zip(names, parameters[batch.prior_slice].round(4).tolist(), strict=True))
    return float(f"{1 / parameters[0]:.5g}"), fitted_priors


def _minimize_loss(batches: list[_ExampleBatch], parameter_count: int) -> Floats:
    """Return the (1 / temperature, *priors) that minimize the convex loss, by Newton's method with step halving."""
    parameters = np.zeros(parameter_count)
    parameters[0] = 1
    loss, gradient, hessian = _evaluate_objective(batches, parameters)
    for _ in range(100):
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < 1e-10:
            break
        for _ in range(60):
            # The temperature must stay positive.
            candidate = _evaluate_objective(batches, parameters - step) if parameters[0] > step[0] else None
            if candidate and candidate[0] < loss:
                parameters, (loss, gradient, hessian) = parameters - step, candidate
                break
            step = step / 2
        else:
            break
    return parameters


def _evaluate_objective(batches: list[_ExampleBatch], parameters: Floats) -> tuple[float, Floats, Floats]:
    """Return the summed log loss plus penalties, with its gradient and Hessian.

    A weak penalty with its minimum at temperature 1 keeps the temperature positive and finite, even if all answers are
    correct or all are incorrect.
    """
    inverse_temperature, prior_precision = parameters[0], _PRIOR_STD**-2
    loss = inverse_temperature - np.log(inverse_temperature) + prior_precision * (parameters[1:] @ parameters[1:]) / 2
    gradient = prior_precision * parameters
    gradient[0] = 1 - 1 / inverse_temperature
    hessian = prior_precision * np.eye(len(parameters))
    hessian[0, 0] = inverse_temperature**-2
    for batch in batches:
        prior_slice = batch.prior_slice
        scores = inverse_temperature * batch.logits + (parameters[prior_slice] if prior_slice else 0)
        log_probabilities = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
        probabilities = np.exp(log_probabilities)
        centered_logits = batch.logits - (probabilities * batch.logits).sum(axis=1, keepdims=True)
        loss -= (log_probabilities * batch.one_hot_labels).sum()
        gradient[0] -= (centered_logits * batch.one_hot_labels).sum()
        hessian[0, 0] += (probabilities * centered_logits**2).sum()
        if prior_slice:
            gradient[prior_slice] += (probabilities - batch.one_hot_labels).sum(axis=0)
            hessian[0, prior_slice] = hessian[prior_slice, 0] = (probabilities * centered_logits).sum(axis=0)
            hessian[prior_slice, prior_slice] += np.diag(probabilities.sum(axis=0)) - probabilities.T @ probabilities
    return float(loss), gradient, hessian
