"""A Gaussian in unconstrained coordinates, on the host, and how well it matches a posterior."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxbayes.core import batches, weights
from jaxbayes.core.backend import float_dtype
from jaxbayes.core.compile import Program
from jaxbayes.core.trees import PyTree
from jaxbayes.estimation.problem import FlatDensity
from jaxbayes.results.fit import Fit
from jaxbayes.results.problems import Problem
from jaxbayes.target import Layout


class Gaussian(NamedTuple):
    """The distribution of mean + root @ noise. A `root` with one axis is a diagonal."""

    mean: np.ndarray
    root: np.ndarray

    @property
    def log_volume(self) -> float:
        """Minus the log-density at the mean."""
        root = np.asarray(self.root, np.float64)
        log_determinant = np.log(root).sum() if root.ndim == 1 else np.linalg.slogdet(root)[1]
        return float(log_determinant + len(root) / 2 * math.log(2 * math.pi))

    @property
    def sd(self) -> np.ndarray:
        return self.root if self.root.ndim == 1 else np.linalg.norm(self.root, axis=1)

    def colour(self, noise: np.ndarray) -> np.ndarray:
        """Points from rows of standard normal noise."""
        return self.mean + (noise * self.root if self.root.ndim == 1 else noise @ self.root.T)

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """The inverse of `colour`, for a dense root."""
        return np.linalg.solve(self.root, (points - self.mean).T).T

    def log_density(self, noise: np.ndarray) -> np.ndarray:
        """The log-density at `colour(noise)`."""
        return -0.5 * np.sum(noise**2, 1) - self.log_volume


def match_gaussian(points: np.ndarray, shares: np.ndarray) -> Gaussian:
    """Fit weighted points, shrinking the correlations as far as a held-out half favours."""

    def fit(rows: slice, shrinkage: float) -> Gaussian:
        share = shares[rows] / shares[rows].sum()
        mean = share @ points[rows]
        covariance = (points[rows] - mean).T * share @ (points[rows] - mean)
        covariance += shrinkage * (np.diag(np.diag(covariance)) - covariance)
        return Gaussian(mean, np.linalg.cholesky(covariance))

    def held_out(shrinkage: float) -> float:
        half = len(points) // 2
        gaussian = fit(slice(half), shrinkage)
        return shares[half:] @ gaussian.log_density(gaussian.whiten(points[half:]))

    try:
        with np.errstate(invalid="raise"):
            return fit(slice(None), max((1e-12, 0.01, 0.1, 0.3, 0.6, 0.9, 1), key=held_out))
    except (np.linalg.LinAlgError, FloatingPointError):
        raise ValueError(
            "Some parameter never varies in this fit, or all its weight is on a few draws. "
            "See fit.problems, and sample again."
        ) from None


def evaluator(
    density: FlatDensity, data: PyTree, size: int | None = None
) -> Callable[[np.ndarray], np.ndarray]:
    """The flat density at each row, in float64. NaN counts as zero density, as in `sample`."""
    program = Program(FlatDensity.__call__, density)

    def evaluate(points: np.ndarray) -> np.ndarray:
        values = batches.map_draws(program, points.astype(float_dtype()), data, size=size)
        return np.where(values < np.inf, values, -np.inf).astype(np.float64)

    return evaluate


def approximate_fit(
    generator: np.random.Generator,
    gaussian: Gaussian,
    layout: Layout,
    logdensities: Callable[[np.ndarray], np.ndarray],
    *,
    draws: int,
    method: str,
) -> Fit:
    """Draws from `gaussian`, checked against the posterior."""
    noise = generator.standard_normal((draws, layout.size))
    points = gaussian.colour(noise)
    return checked_fit(layout, points, logdensities(points), gaussian.log_density(noise), method)


def checked_fit(
    layout: Layout, points: np.ndarray, values: np.ndarray, proposal: np.ndarray, method: str
) -> Fit:
    """Independent draws, with the verdict of weighing them against the posterior.

    `proposal` is their own log-density, and `values` the posterior's: at all, or at the first few.
    """
    ratios, dtype, checked = values - proposal[: len(values)], float_dtype(), points[: len(values)]
    if not np.isfinite(ratios).any():
        raise ValueError(
            f"The density is zero or NaN at every draw of the {method} approximation. Declare "
            "every constraint in supports."
        )
    smoothed, shape = weights.smooth(ratios)
    with np.errstate(all="ignore"):
        positions, log_jacobian = layout.unflatten(points[None])
        positions = jax.tree.map(lambda x: x.astype(dtype), positions)
        problems = _mismatch(
            (checked - points.mean(0)) / points.std(0), smoothed, shape, layout.names
        )
    stats = {}
    if len(checked) == len(points):
        stats = {
            "logdensity": (values[None] - log_jacobian).astype(dtype),
            "log_ratio": ratios[None],
        }
    estimates = {
        "pareto_k": shape,
        "ess": weights.effective_size(smoothed),
        "elbo": float(ratios.mean()),
    }
    supports = jax.tree.unflatten(layout.structure, layout.supports)
    return Fit(positions, stats, problems, supports, method=method, estimates=estimates)


def _mismatch(
    scores: np.ndarray, log_weights: np.ndarray, shape: float, names: list[str]
) -> list[Problem]:
    """A good k̂ only says that weights could repair the draws, so also look at what they change."""
    shares, size = weights.normalise(log_weights), weights.effective_size(log_weights)
    mean = shares @ scores
    shift = mean - scores.mean(0)
    stretch = np.sqrt(shares @ (scores - mean) ** 2) / scores.std(0)
    chance = 3 * math.sqrt(max(0, 1 / size - 1 / len(scores)))
    moved, stretched = np.argmax(abs(shift)), np.argmax(np.maximum(stretch, 2 - stretch))
    findings = []
    if weights.is_heavy(log_weights, shape):
        findings.append(f"k̂ is {shape:.2f}, so the posterior has mass that the draws miss")
    elif size < 0.25 * len(scores):
        findings.append(f"the {len(scores)} draws are worth {size:.0f} from the posterior")
    if abs(shift[moved]) > max(0.3, chance):
        findings.append(f'the mean of "{names[moved]}" is off by {abs(shift[moved]):.1f} sd')
    if abs(stretch[stretched] - 1) > max(0.25, chance):
        findings.append(
            f'the sd of "{names[stretched]}" should be {stretch[stretched]:.1f}× as large'
        )
    if not findings:
        return []
    message = f"The approximation is poor, by an importance check: {'; '.join(findings)}."
    return [Problem("approximation", f"{message} Use sample instead.")]
