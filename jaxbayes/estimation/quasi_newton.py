"""The Gaussians along a path of L-BFGS (Zhang, Carpenter, Gelman and Vehtari, 2022)."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxbayes.estimation.lbfgs import Point


class LowRankGaussian(NamedTuple):
    """The distribution of mean + scale × (I + basis (factor − I) basisᵀ) noise.

    The columns of `basis` are orthonormal, so nothing of size × size is ever formed.
    """

    mean: np.ndarray
    scale: np.ndarray
    basis: np.ndarray
    factor: np.ndarray

    def _stretch(self, rows: np.ndarray, factor: np.ndarray) -> np.ndarray:
        within = rows @ self.basis
        return rows + (within @ factor.T - within) @ self.basis.T

    def colour(self, noise: np.ndarray) -> np.ndarray:
        """Points from rows of standard normal noise."""
        return self.mean + self.scale * self._stretch(noise, self.factor)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        noise = self._stretch((points - self.mean) / self.scale, np.linalg.inv(self.factor))
        volume = np.log(self.scale).sum() + np.linalg.slogdet(self.factor)[1]
        return -0.5 * (noise**2).sum(1) - volume - len(self.mean) / 2 * math.log(2 * math.pi)

    def after_newton_step(self, gradient: np.ndarray) -> "LowRankGaussian":
        """Moved by its covariance times minus `gradient`, that of the negative log-density."""
        noise = self._stretch(-gradient * self.scale, self.factor.T)
        return self._replace(mean=self.colour(noise))


def _inverse_hessian(
    position: np.ndarray, variance: np.ndarray, pairs: Sequence[tuple[np.ndarray, np.ndarray]]
) -> LowRankGaussian:
    """The BFGS updates of diag(`variance`) by each (step, change of gradient), in their span."""
    scale = np.sqrt(variance)
    steps, changes = np.reshape(pairs, (len(pairs), 2, len(scale))).transpose(1, 0, 2)
    steps, changes = steps / scale, changes * scale
    basis = np.linalg.qr(np.concatenate([steps, changes]).T)[0]
    factor = np.eye(basis.shape[1])
    for step, change in zip(steps @ basis, changes @ basis, strict=True):
        # Updating the root, in product form, keeps the covariance positive definite.
        seen, curvature = np.linalg.solve(factor, step), step @ change
        row = seen / np.sqrt(curvature * (seen @ seen)) - change @ factor / curvature
        factor = factor + np.outer(step, row)
    return LowRankGaussian(position, scale, basis, factor)


def along_path(path: Sequence[Point], history: int, most: int) -> Iterator[LowRankGaussian]:
    """The local approximations at up to `most` of the points, more of them near both ends."""
    marks = np.geomspace(1, len(path), most // 2).round().astype(int)
    wanted = range(len(path)) if len(path) <= most else {*(marks - 1), *(len(path) - marks)}
    positions = np.array([point.position for point in path], float)
    gradients = np.array([point.gradient for point in path], float)
    variance = np.ones(positions.shape[1])
    pairs: collections.deque[tuple[np.ndarray, np.ndarray]] = collections.deque(maxlen=history)
    yield _inverse_hessian(positions[0], variance, [])
    for index in range(1, len(path)):
        step, change = (x[index] - x[index - 1] for x in (positions, gradients))
        if (curvature := step @ change) > 1e-10 * np.linalg.norm(step) * np.linalg.norm(change):
            # Gilbert and Lemaréchal's (1989) update of the diagonal.
            ratio, share = change**2 @ variance / curvature, step**2 / variance
            precision = ratio / variance * (1 - share / share.sum()) + change**2 / curvature
            variance = np.where(precision > 0, 1 / precision, variance)
            pairs.append((step, change))
            if index in wanted:
                local = _inverse_hessian(positions[index], variance, list(pairs))
                yield local.after_newton_step(gradients[index])
