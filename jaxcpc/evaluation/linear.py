"""The linear probe: softmax regression on frozen features, in NumPy."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxcpc.data.arrays import as_labels

PENALTIES = (100.0, 10.0, 1.0, 0.1)
"""Strengths of the L2 penalty, against the summed log loss of standardised features."""


class Probe(NamedTuple):
    """The result of `probe`."""

    accuracy: float
    standard_error: float
    """From the number of test examples alone."""
    predictions: np.ndarray


def probe(features: Any, labels: Any, test_features: Any = None, test_labels: Any = None) -> Probe:
    """How well a linear classifier reads labels off features.

    The classifier is fitted to `features` and scored on `test_features`. Without those, every
    example is predicted by five-fold cross-validation. The L2 penalty is always chosen within
    the training examples.

    >>> labels = np.arange(40) % 2
    >>> probe(labels[:, None] + np.random.default_rng(0).normal(0, 0.1, (40, 3)), labels).accuracy
    1.0
    """
    if (test_features is None) != (test_labels is None):
        raise ValueError("Pass both test_features and test_labels, or neither.")
    features, labels = _checked(features, labels)
    classes, targets = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        raise ValueError("A probe needs at least two different labels.")
    if test_features is None:
        if np.bincount(targets).max() < 2:
            raise ValueError("Every label occurs once, so there is nothing to cross-validate.")
        chosen, truth = np.zeros_like(targets), labels
        for fit, held in _folds(targets, 5):
            chosen[held] = _predict(features[fit], targets[fit], features[held])
    else:
        test_features, truth = _checked(test_features, test_labels)
        if test_features.shape[1] != features.shape[1]:
            raise ValueError(
                f"The test features are {test_features.shape[1]} wide, "
                f"and the training features {features.shape[1]}."
            )
        if not set(truth.tolist()) & set(classes.tolist()):
            raise ValueError("No test label occurs among the training labels.")
        chosen = _predict(features, targets, test_features)
    accuracy = float(np.mean(classes[chosen] == truth))
    return Probe(accuracy, (accuracy * (1 - accuracy) / len(truth)) ** 0.5, classes[chosen])


def _checked(features: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(getattr(features, "features", None), list):
        raise ValueError("A probe needs one vector an example. Embed without `frames`.")
    features, labels = (
        np.asarray(getattr(features, "features", features)),
        as_labels(labels, "labels"),
    )
    if features.ndim != 2 or labels.shape != features.shape[:1] or not features.size:
        raise ValueError(
            "features must have shape (examples, width), with one label an example, "
            f"not {features.shape} and {labels.shape}."
        )
    if not np.isfinite(features).all():
        raise ValueError("The features hold NaN or infinity. Remove those examples.")
    return features, labels


def _folds(targets: np.ndarray, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Shuffled folds with every class spread evenly."""
    order = np.random.default_rng(0).permutation(len(targets))
    order = order[np.argsort(targets[order], kind="stable")]
    for fold in range(min(count, len(targets))):
        yield np.delete(order, slice(fold, None, count)), order[fold::count]


def _predict(features: np.ndarray, targets: np.ndarray, tests: np.ndarray) -> np.ndarray:
    mean, spread = features.mean(0, np.float64), features.std(0, np.float64)
    spread = np.where(spread > 1e-6 * (abs(mean) + spread.max()), spread, np.inf)
    features, tests = (((x - mean) / spread).astype(np.float32) for x in (features, tests))
    scores = np.zeros(len(PENALTIES))
    start = np.zeros((features.shape[1] + 1, targets.max() + 1))
    # One fold is enough to choose on where examples are many, and one example a class is too few.
    folds = list(_folds(targets, 5)) if np.bincount(targets).max() > 1 else []
    for fit, held in folds[: 1 if len(targets) > 2000 else 5]:
        weights = start
        for index, penalty in enumerate(PENALTIES):
            weights = _fit(features[fit], targets[fit], penalty, weights)
            scores[index] += np.sum(_logits(features[held], weights).argmax(1) == targets[held])
    return _logits(tests, _fit(features, targets, PENALTIES[scores.argmax()], start)).argmax(1)


def _logits(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return features @ weights[1:].astype(np.float32) + weights[:1].astype(np.float32)


def _fit(features: np.ndarray, targets: np.ndarray, penalty: float, start: Any) -> np.ndarray:
    from scipy.optimize import minimize

    rows = np.arange(len(targets))

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(start.shape)
        logits = _logits(features, weights)
        logits -= logits.max(1, keepdims=True)
        errors = np.exp(np.maximum(logits, -50))  # Subnormal numbers are very slow.
        sums = errors.sum(1, keepdims=True)
        loss = np.sum(np.log(sums[:, 0]) - logits[rows, targets], dtype=np.float64)
        errors /= sums
        errors[rows, targets] -= 1
        gradient = np.vstack([errors.sum(0), features.T @ errors + penalty * weights[1:]])
        loss += penalty / 2 * np.sum(weights[1:] ** 2)
        return loss / len(rows), gradient.ravel() / len(rows)

    options = {"maxiter": 300, "gtol": 1e-4, "ftol": 1e-6}
    result = minimize(objective, start.ravel(), jac=True, method="L-BFGS-B", options=options)
    return result.x.reshape(start.shape)
