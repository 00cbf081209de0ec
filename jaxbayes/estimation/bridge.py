"""Bridge sampling (Meng and Wong, 1996) between posterior draws and a Gaussian.

Half of the draws place the Gaussian and the other half enter the estimate: using the same draws
for both biases it low. The posterior is averaged with its mirror image through the Gaussian's
mean, which keeps its normaliser and removes its skew (Warp-III; Meng and Schilling, 2002).
"""

import math
from collections.abc import Callable

import numpy as np

from jaxbayes.core.weights import effective_size, log_sum_exp, normalise
from jaxbayes.estimation.gaussian import match_gaussian
from jaxbayes.results.diagnostics import ess_mean

_ENOUGH = 0.005  # nats of standard error, below which no more Gaussian draws are taken
_DOUBLINGS = 4


def _autocorrelation_time(values: np.ndarray) -> float:
    """Of the mean of (chains, draws) values. Chains that disagree make it long."""
    size = ess_mean(values[..., None])[0]
    return values.size / size if size > 0 else 1.0


def _solve(
    posterior: np.ndarray, log_weights: np.ndarray, proposal: np.ndarray
) -> tuple[float, float]:
    """The log normaliser and its error (Frühwirth-Schnatter, 2004), from both log ratios."""
    shares = normalise(log_weights).reshape(posterior.shape)
    value = float(np.median(posterior[shares > 0]))
    size = effective_size(log_weights) / _autocorrelation_time(np.tanh(posterior - value))
    odds = math.log(size / len(proposal))
    with np.errstate(divide="ignore"):
        log_shares = np.log(shares)
    for _ in range(1000):
        above = -np.logaddexp(odds, value - proposal)
        below = -np.logaddexp(odds + posterior - value, 0)
        numerator = log_sum_exp(above) - math.log(len(above))
        denominator = log_sum_exp((below + log_shares).ravel())
        value += (change := float(numerator - denominator))
        if not abs(change) > 1e-9:
            break
    terms = np.exp(below + log_shares - denominator) - shares
    variance = np.sum(terms**2) * _autocorrelation_time(terms)
    return value, math.sqrt(variance + np.exp(above - numerator).var() / len(above))


def bridge(
    generator: np.random.Generator,
    logdensity: Callable[[np.ndarray], np.ndarray],
    points: np.ndarray,
    log_weights: np.ndarray,
) -> tuple[float, float]:
    """log ∫ exp(logdensity) and its error, from `points` of shape (chains, draws, size)."""
    half, size = points.shape[1] // 2, points.shape[2]
    gaussian = match_gaussian(points[:, :half].reshape(-1, size), normalise(log_weights[:, :half]))

    def log_ratios(noise: np.ndarray) -> np.ndarray:
        both = logdensity(gaussian.colour(np.concatenate([noise, -noise]))).reshape(2, -1)
        return np.logaddexp(*both) - math.log(2) - gaussian.log_density(noise)

    rest = points[:, half:]
    posterior = log_ratios(gaussian.whiten(rest.reshape(-1, size))).reshape(rest.shape[:2])
    proposal = np.empty(0)
    for _ in range(_DOUBLINGS + 1):
        noise = generator.standard_normal((len(proposal) or posterior.size, size))
        proposal = np.append(proposal, log_ratios(noise))
        value, error = _solve(posterior, log_weights[:, half:], proposal)
        if error < _ENOUGH:
            break
    return value, error
