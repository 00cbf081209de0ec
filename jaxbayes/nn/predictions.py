"""Averages over draws. Draws arrive in groups, with the draws on the first axis."""

import dataclasses
from collections.abc import Iterable

import numpy as np
import scipy  # Its submodules load on first use, which keeps our import quick.

from jaxbayes.nn.distributions import Classes, Distribution, Normal, Poisson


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
    """Predicted classes. `entropy` is `aleatoric` plus `epistemic`, in nats.

    With several labels a row, every field has a value for each label.
    """

    probabilities: np.ndarray
    labels: np.ndarray
    """The most probable class."""
    entropy: np.ndarray
    aleatoric: np.ndarray
    """The mean entropy of single draws."""
    epistemic: np.ndarray
    """The mutual information between the class and the weights."""


def regression(groups: Iterable[Normal | Poisson]) -> tuple[np.ndarray, ...]:
    count, sums, origin = 0, np.zeros(()), None
    for group in groups:
        mean, std = group.mean, group.std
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
    labels = np.asarray(probabilities.argmax(axis=-1))
    return probabilities, labels, entropy, aleatoric, epistemic


def log_predictive(
    groups: Iterable[Distribution], targets: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """The log of the mean over draws of each row's density."""
    count, total = 0, np.full(len(targets), -np.inf)
    for group in groups:
        logs = np.asarray(
            group.log_density(targets[None] if isinstance(group, Classes) else targets)
        )
        rows = np.where(counts, logs, 0).reshape(len(logs), len(targets), -1).sum(axis=-1)
        total = np.logaddexp(total, scipy.special.logsumexp(rows, axis=0))
        count += len(rows)
    return total - np.log(count)


def quantile(draws: Normal | Poisson, level: float) -> np.ndarray:
    """Of the mixture of the draws, by bisection: it lies between those of its components."""
    lows, highs = draws.bracket(level)
    low, high = lows.min(axis=0), highs.max(axis=0)
    discrete = isinstance(draws, Poisson)
    if discrete:
        low, high = np.maximum(np.floor(low), 0) - 1, np.ceil(high)
    for _ in range(1 + int(np.log2(np.max(high - low))) if discrete else 20):
        middle = np.ceil((low + high) / 2) if discrete else (low + high) / 2
        below = draws.at_most(middle).mean(axis=0) < level
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return high if discrete else (low + high) / 2
