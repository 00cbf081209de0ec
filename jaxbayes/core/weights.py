"""Importance weights on the host: Pareto smoothing, effective size and resampling.

Smoothing follows Vehtari, Simpson, Gelman, Yao and Gabry (2024), and the tests hold it to
arviz-stats. Ours is vectorised over rows because leave-one-out needs a fit for each observation:
arviz-stats loops over them in Python, and importing it takes longer than most models sample.
"""

import math

import numpy as np


def log_sum_exp(values: np.ndarray) -> np.ndarray:
    """log Σ exp over the last axis."""
    peak = values.max(-1, keepdims=True)
    peak = np.where(np.isfinite(peak), peak, 0)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(values - peak).sum(-1)) + peak[..., 0]


def normalise(log_weights: np.ndarray) -> np.ndarray:
    """Flat float64 weights that sum to 1."""
    weights = np.exp(np.ravel(log_weights).astype(np.float64) - np.max(log_weights))
    return weights / weights.sum()


def effective_size(log_weights: np.ndarray) -> float:
    """Kish's effective sample size, (Σw)² / Σw²."""
    return float(1 / np.sum(normalise(log_weights) ** 2))


def log_mean(log_weights: np.ndarray) -> tuple[float, float]:
    """The log of the mean of independent weights, and its standard error."""
    count = log_weights.size
    value = log_sum_exp(np.ravel(log_weights).astype(np.float64)) - math.log(count)
    return float(value), math.sqrt(max(0, count / effective_size(log_weights) - 1) / (count - 1))


def systematic(generator: np.random.Generator, log_weights: np.ndarray, count: int) -> np.ndarray:
    """`count` indices in random order, each as often as its weight asks, to within one."""
    total = np.cumsum(normalise(log_weights))
    points = (np.arange(count) + generator.random()) / count * total[-1]
    chosen = np.minimum(np.searchsorted(total, points, "right"), np.argmax(total))
    return generator.permutation(chosen)


def pareto_limit(count: int) -> float:
    """The k̂ above which an estimate from `count` draws cannot be trusted."""
    return min(0.7, 1 - 1 / math.log10(max(count, 11)))


def pareto_smooth(log_weights: np.ndarray, efficiency: float = 1.0) -> np.ndarray:
    """Replace each row's largest weights, in place, by quantiles of a Pareto fit. Returns k̂.

    `efficiency` is the draws' effective sample size as a share of their number. Where ties leave
    no tail to fit, k̂ is inf if a few draws hold the weight and -inf otherwise.
    """
    count = log_weights.shape[1]
    length = int(3 * math.sqrt(count / efficiency)) if count * efficiency > 225 else count // 5
    if length < 5:
        return np.full(len(log_weights), np.inf)
    where = np.argpartition(log_weights, count - length - 1)[:, -length - 1 :]
    tail = np.take_along_axis(log_weights, where, 1).astype(np.float64)
    order = np.argsort(tail)
    where, tail = np.take_along_axis(where, order, 1), np.take_along_axis(tail, order, 1)
    with np.errstate(all="ignore"):
        peak = tail[:, -1:]
        weights = np.exp(tail - peak)
        shape, scale = _fit_pareto(weights[:, 1:] - weights[:, :1])
        levels = -np.log1p(-np.arange(0.5, length) / length)
        smoothed = weights[:, :1] + scale * np.expm1(shape * levels) / shape
        smoothed = np.log(np.minimum(smoothed, 1)) + peak
    fitted = np.isfinite(smoothed).all(1, keepdims=True) & np.isfinite(shape)
    np.put_along_axis(log_weights, where[:, 1:], np.where(fitted, smoothed, tail[:, 1:]), 1)
    spread_out = weights.sum(1, keepdims=True) > length / 5
    return np.where(fitted, shape, np.where(spread_out, -np.inf, np.inf))[:, 0]


def _fit_pareto(excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Zhang and Stephens' (2009) estimate from sorted rows, shrunk a little towards k = 0.5."""
    length = excess.shape[1]
    points = 30 + int(length**0.5)
    grid = 1 - np.sqrt(points / np.arange(0.5, points))
    grid = grid / (3 * excess[:, int(length / 4 + 0.5) - 1, None]) + 1 / excess[:, -1:]
    # Logarithms are the cost, so take one of each product of four terms.
    quarters = np.pad(excess, ((0, 0), (0, -length % 4))).reshape(len(excess), 4, 1, -1)
    product = 1 - grid[:, :, None] * quarters[:, 0]
    for quarter in range(1, 4):
        product *= 1 - grid[:, :, None] * quarters[:, quarter]
    shapes = np.log(product).sum(-1) / length
    profile = length * (np.log(-grid / shapes) - shapes - 1)
    posterior = np.exp(profile - log_sum_exp(profile)[:, None])
    best = np.sum(grid * posterior, 1, keepdims=True)
    shape = np.log1p(-best * excess).mean(1, keepdims=True)
    return (length * shape + 5) / (length + 10), -shape / best


def smooth(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """One set of weights, smoothed and on their own scale, and k̂."""
    smoothed = np.array(log_weights, np.float64).reshape(1, -1)
    shape = pareto_smooth(smoothed)[0]
    return smoothed.reshape(log_weights.shape), float(shape)


def is_heavy(log_weights: np.ndarray, shape: float) -> bool:
    """Whether the tail makes these weights unreliable.

    k̂ has no scale: it can be large for weights that are all but equal, which are harmless.
    """
    count = log_weights.size
    return shape > pareto_limit(count) and bool(normalise(log_weights).max() * count > 5)
