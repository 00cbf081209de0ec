"""Averages over draws. Draws arrive in groups, with the draws on the first axis."""

import dataclasses
from collections.abc import Iterable

import numpy as np
import scipy  # Its submodules load on first use, which keeps our import quick.

from jaxbayes.nn.likelihoods import Classes, Normal


@dataclasses.dataclass(frozen=True)
class Regression:
    """Predictions in the targets' own units. `std`² is `aleatoric`² plus `epistemic`²."""

    mean: np.ndarray
    std: np.ndarray
    """The standard deviation of a new observation."""
    aleatoric: np.ndarray
    """The part of it that is noise, which more data would not remove."""
    epistemic: np.ndarray
    """The part of it that comes from not knowing the weights."""


@dataclasses.dataclass(frozen=True)
class Classification:
    """Predicted classes. `entropy` is `aleatoric` plus `epistemic`, in nats."""

    probabilities: np.ndarray
    labels: np.ndarray
    """The most probable class."""
    entropy: np.ndarray
    aleatoric: np.ndarray
    """The mean entropy of single draws."""
    epistemic: np.ndarray
    """The mutual information between the class and the weights."""


def regression(groups: Iterable[Normal]) -> tuple[np.ndarray, ...]:
    count, sums, origin = 0, np.zeros(()), None
    for mean, std in groups:
        origin = mean[0] if origin is None else origin  # keeps the variance from cancelling
        sums = sums + np.stack([mean - origin, (mean - origin) ** 2, std**2]).sum(axis=1)
        count += len(mean)
    shift, square, noise = sums / count
    spread = np.maximum(square - shift**2, 0)
    return origin + shift, np.sqrt(noise + spread), np.sqrt(noise), np.sqrt(spread)


def classification(groups: Iterable[Classes]) -> tuple[np.ndarray, ...]:
    count, total, entropies = 0, np.zeros(()), np.zeros(())
    for (logs,) in groups:
        each = np.exp(logs)
        total = total + each.sum(axis=0)
        entropies = entropies + scipy.special.entr(each).sum(axis=(0, -1))
        count += len(each)
    probabilities, aleatoric = total / count, entropies / count
    entropy = scipy.special.entr(probabilities).sum(axis=-1)
    epistemic = np.maximum(entropy - aleatoric, 0)
    probabilities /= probabilities.sum(axis=-1, keepdims=True)
    return probabilities, probabilities.argmax(axis=-1), entropy, aleatoric, epistemic


def log_predictive(
    groups: Iterable[Normal | Classes], targets: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """The log of the mean over draws of each row's density."""
    count, total = 0, np.full(len(targets), -np.inf)
    for group in groups:
        if isinstance(group, Normal):
            errors = (targets - group.mean) / group.std
            logs = -0.5 * errors**2 - np.log(group.std * np.sqrt(2 * np.pi))
        else:
            logs = np.take_along_axis(group[0], targets[None, ..., None], axis=-1)[..., 0]
        rows = np.where(counts, logs, 0).reshape(len(logs), len(targets), -1).sum(axis=-1)
        total = np.logaddexp(total, scipy.special.logsumexp(rows, axis=0))
        count += len(rows)
    return total - np.log(count)


def cumulative(mean: np.ndarray, std: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The distribution function of the mixture of the draws' Gaussians."""
    return scipy.special.ndtr((at - mean) / std).mean(axis=0)


def quantile(mean: np.ndarray, std: np.ndarray, level: float) -> np.ndarray:
    """By bisection: the mixture's quantile lies between those of its components."""
    each = mean + std * scipy.special.ndtri(level)
    low, high = each.min(axis=0), each.max(axis=0)
    for _ in range(20):
        middle = (low + high) / 2
        below = cumulative(mean, std, middle) < level
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return (low + high) / 2
