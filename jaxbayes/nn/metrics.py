"""Scores of probabilistic predictions, from any model. Lower is better, except for coverage."""

from typing import Any, NamedTuple

import numpy as np

from jaxbayes.core.extras import require
from jaxbayes.nn.inputs import numbers, require_finite
from jaxbayes.nn.targets import read_labels
from jaxbayes.results.problems import printable
from jaxbayes.target.inputs import whole_number

__all__ = ["brier", "coverage", "ece", "nll", "plot_reliability"]


def nll(probabilities: Any, labels: Any) -> float:
    """The mean negative log probability of the true class, in nats.

    >>> round(nll([[0.5, 0.5], [0.5, 0.5]], [0, 1]), 3)
    0.693
    """
    probabilities, labels = _read(probabilities, labels)
    with np.errstate(divide="ignore"):
        return float(-np.log(probabilities[np.arange(len(labels)), labels]).mean())


def brier(probabilities: Any, labels: Any) -> float:
    """The squared distance from the one-hot truth, summed over classes: from 0 to 2.

    >>> brier([[0.5, 0.5]], [1])
    0.5
    """
    probabilities, labels = _read(probabilities, labels)
    true = probabilities[np.arange(len(labels)), labels]
    return float(np.mean((probabilities**2).sum(axis=1) - 2 * true + 1))


def ece(probabilities: Any, labels: Any, *, bins: int = 15) -> float:
    """Expected calibration error: the mean |accuracy − confidence| over equal-width bins.

    >>> ece([[0.25, 0.75], [0.25, 0.75]], [0, 1])
    0.25
    """
    table = _binned(probabilities, labels, bins)
    return float(np.average(abs(table.accuracy - table.confidence), weights=table.rows))


def coverage(low: Any, high: Any, y: Any) -> float:
    """The share of targets inside their intervals.

    >>> coverage([0, 0], [1, 1], [0.5, 2.0])
    0.5
    """
    low, high, y = (np.squeeze(numbers(*a)) for a in (("low", low), ("high", high), ("y", y)))
    if not low.shape == high.shape == y.shape:
        raise ValueError(f"low, high and y differ in shape: {low.shape}, {high.shape}, {y.shape}.")
    require_finite("y", y)
    return float(np.mean((low <= y) & (y <= high)))


def plot_reliability(
    probabilities: Any, labels: Any, *, bins: int = 15, label: str = "", ax: Any = None
) -> Any:
    """Plot accuracy against confidence, with one standard error, and return the axes."""
    table = _binned(probabilities, labels, bins)
    # The error that a calibrated model would show; the observed one is zero in a pure bin.
    error = np.sqrt(np.maximum(table.confidence * (1 - table.confidence), 0) / table.rows)
    name = f"{label} (ECE {ece(probabilities, labels, bins=bins):.3f})".strip()
    return draw_reliability(
        table.confidence, table.accuracy, error, name, ("Confidence", "Accuracy"), ax
    )


def draw_reliability(
    stated: Any, observed: Any, error: Any, label: str, axes: tuple[str, str], ax: Any
) -> Any:
    plt = require("matplotlib.pyplot", extra="plot")
    if ax is None:
        ax = plt.subplots(figsize=(4.5, 4.5), layout="constrained")[1]
    if not ax.lines:
        ax.axline((1, 1), slope=1, color="0.6", linestyle="--", linewidth=1)
    # The space keeps a label that starts with an underscore in the legend.
    shown = f" {printable(str(label))}" if label else ""
    ax.errorbar(stated, observed, error, marker="o", capsize=2, label=shown)
    ax.set(xlabel=axes[0], ylabel=axes[1], ylim=(-0.02, 1.02))
    for text in ax.legend().get_texts() if label else ():
        text.set_parse_math(False)
    return ax


class _Bins(NamedTuple):
    confidence: np.ndarray
    accuracy: np.ndarray
    rows: np.ndarray


def _binned(probabilities: Any, labels: Any, bins: int) -> _Bins:
    probabilities, labels = _read(probabilities, labels)
    confidence, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    index = np.clip(np.ceil(confidence * whole_number("bins", bins)).astype(int) - 1, 0, bins - 1)
    count = np.bincount(index)
    used = count > 0
    confidence, accuracy = (np.bincount(index, a)[used] / count[used] for a in (confidence, right))
    return _Bins(confidence, accuracy, count[used])


def _read(probabilities: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    probabilities = numbers("probabilities", probabilities).astype(np.float64)
    if probabilities.ndim == 1:  # of class 1
        probabilities = np.stack([1 - probabilities, probabilities], axis=1)
    probabilities = probabilities.reshape(-1, probabilities.shape[-1])
    if not (np.all(probabilities >= 0) and np.allclose(probabilities.sum(axis=1), 1, atol=1e-2)):
        raise ValueError("Each row of probabilities must sum to 1. Apply a softmax to logits.")
    labels = numbers("labels", labels).ravel()
    if len(labels) != len(probabilities):
        raise ValueError(
            f"There are {len(probabilities)} predictions but {len(labels)} labels. "
            "Give one class number for each."
        )
    return probabilities, read_labels(labels, probabilities.shape[1])
