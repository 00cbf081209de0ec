"""Estimate a metric from centred draws and, where there are any, their gradients.

The covariance that minimises the Fisher divergence to a normal is the matrix geometric mean of
cov(draws) and cov(gradients)⁻¹ (Seyboldt, Carlson and Carpenter, the method of nutpie). It is exact
for a Gaussian after d + 1 draws, wherever they lie. With few draws for the dimension, directions
come from one part of the draws and their lengths from another, so that noise gets length 1.

All of it takes NumPy or JAX arrays. NumPy drops the rows that do not count, and JAX zeroes them.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxbayes.adaptation.metric import RANK_BLOCK, Dense, LowRank, Metric
from jaxbayes.core.trees import Array, namespace

DENSE_UP_TO = 48
"""Up to this size a dense matrix costs a step less than the rest of it does."""
FULL_RANK_UP_TO = 256
MOST_DIRECTIONS = 64
LONGEST = 1e15
"""No scale passes this or its inverse, which keeps squares finite in float32."""
_GROWTH = 100.0  # the most that a scale grows in one window
_LEAST_ROWS = 12  # with fewer, a direction is noise
_LEAST_STRETCH = 1.5  # beyond DENSE_UP_TO each direction costs time, so it must earn its place
_RIDGE = 1e-8


class Rows(NamedTuple):
    """Draws and their gradients, each centred on its own chain."""

    draws: Float[Array, "rows size"]
    gradients: Float[Array, "rows size"] | None
    counted: Bool[Array, " rows"]

    def where(self, mask: Bool[Array, " rows"], most: int | None = None) -> "Rows":
        """These of the rows, of which there are at `most` so many."""
        xp, mask = namespace(*self), mask & self.counted
        if xp is np:
            return Rows(*(x if x is None else x[mask] for x in self))
        rows = self.times(*[lambda x: xp.where(mask[:, None], x, 0)] * 2)._replace(counted=mask)
        if most is None or most >= len(mask):
            return rows
        first = xp.argsort(~mask, stable=True)[:most]
        return Rows(*(x if x is None else x[first] for x in rows))

    def times(self, for_draws: Any, for_gradients: Any) -> "Rows":
        """The rows under two maps."""
        gradients = None if self.gradients is None else for_gradients(self.gradients)
        return Rows(for_draws(self.draws), gradients, self.counted)

    def mean_square(self, values: Float[Array, "rows size"]) -> Float[Array, " size"]:
        return (values**2).sum(0) / namespace(values).maximum(self.counted.sum(), 1)


def _corrected(metric: Metric, rows: Array, inverse: bool) -> Array:
    correction = metric.correction
    if correction is None:
        return rows
    if isinstance(correction, Dense):
        return rows @ (correction.inverse if inverse else correction.matrix)
    used = slice(int(correction.blocks) if namespace(rows) is np else None)
    directions = correction.directions[used].reshape(-1, rows.shape[-1])
    stretch = correction.stretch[used].ravel() ** (-1 if inverse else 1)
    return rows + ((rows @ directions.T) * (stretch - 1)) @ directions


def whitened(metric: Metric, rows: Rows) -> Rows:
    """The rows in the coordinates that a kernel with this metric moves in."""
    return rows.times(
        lambda draws: _corrected(metric, draws / metric.scale, inverse=True),
        lambda gradients: _corrected(metric, gradients * metric.scale, inverse=False),
    )


def misfit(metric: Metric, rows: Rows) -> Float[Array, ""]:
    """1 if this metric whitens a Gaussian up to a factor, and more for anything else."""
    xp, (draws, gradients, _) = namespace(*rows), whitened(metric, rows)
    return xp.linalg.norm(draws) * xp.linalg.norm(gradients) / abs(xp.vdot(draws, gradients))


def stiffness(metric: Metric, rows: Rows) -> Float[Array, ""]:
    """The whitened curvature that limits the step size."""
    xp = namespace(*rows)
    if rows.gradients is None:
        return xp.mean(1 / rows.mean_square(whitened(metric, rows).draws)) ** 0.5
    gradients = _corrected(metric, rows.gradients * metric.scale, inverse=False)
    return xp.sqrt(xp.vdot(gradients, gradients) / abs(xp.vdot(rows.draws, rows.gradients)))


def most_directions(size: int, chains: int) -> int:
    """How many directions a metric has room for. Every chain holds a copy."""
    room = max(RANK_BLOCK, 2**24 // (size * chains))
    return min(size if size <= FULL_RANK_UP_TO else MOST_DIRECTIONS, room)


def scales(rows: Rows, old: Float[Array, " size"]) -> Float[Array, " size"]:
    """The best diagonal metric. What has not moved keeps its `old` scale."""
    xp = namespace(*rows)
    best = spread = xp.sqrt(xp.fmax(rows.mean_square(rows.draws), 0))
    if rows.gradients is not None:
        steepness = xp.sqrt(rows.mean_square(rows.gradients))
        best = xp.where(
            steepness > 0, xp.sqrt(spread / xp.where(steepness > 0, steepness, 1)), spread
        )
    best = xp.where((best > 0) & xp.isfinite(best), best, old)
    return xp.clip(xp.minimum(best, _GROWTH * xp.maximum(old, spread)), 1 / LONGEST, LONGEST)


def estimate(rows: Rows, old_scale: Array, room: int, correlated: Any = True) -> Metric:
    """The metric of these rows, in the shapes that `room` gives. It may be only diagonal."""
    xp, size, count = namespace(*rows), len(old_scale), rows.counted.sum()
    scale, correlated = scales(rows, old_scale), correlated & (count >= _LEAST_ROWS)
    if size == 1 or (xp is np and not correlated):
        return assemble(scale, room)
    rows = rows.times(lambda draws: draws / scale, lambda gradients: gradients * scale)
    # Rows come chain by chain, so the two parts are close to independent.
    small = size <= FULL_RANK_UP_TO
    enough = small & (count >= (100 if rows.gradients is None else 20) * size)
    rank, cut = xp.cumsum(rows.counted) - 1, xp.where(enough, count, count * 2 // 3)
    most = None if small else 2 * MOST_DIRECTIONS
    every = 1 if most is None else xp.maximum(1, -(-cut // most))
    directions, stretch = _principal_axes(rows.where((rank < cut) & (rank % every == 0), most))
    if xp is not np or not enough:
        held_out = rows.where(rank >= cut).times(*[lambda x: x @ directions.T] * 2)
        stretch = xp.where(enough, stretch, scales(held_out, xp.ones_like(stretch)))
    usable = correlated & (finite := xp.isfinite(directions.sum() + stretch.sum()))
    if size > DENSE_UP_TO:
        usable &= abs(xp.log(stretch)) > np.log(_LEAST_STRETCH).item()
    return assemble(scale, room, xp.where(finite, directions, 0), xp.where(usable, stretch, 1))


def _principal_axes(rows: Rows) -> tuple[Float[Array, "axes size"], Float[Array, " axes"]]:
    """The axes of the estimated covariance, and the sd along each."""
    xp, basis = namespace(*rows), None
    ridge = max(_RIDGE, float(np.finfo(rows.draws.dtype).eps))
    both = xp.vstack([x for x in rows[:2] if x is not None])
    if len(both) < both.shape[1]:  # Nothing is known outside the span of the rows.
        values, vectors = xp.linalg.eigh(both @ both.T)
        known = values > max(1e-10, 100 * np.finfo(both.dtype).eps) * values[-1]
        basis = (
            Rows((vectors / xp.sqrt(xp.where(known, values, 1))).T, None, known).where(known).draws
            @ both
        )
        rows = rows.times(*[lambda x: x @ basis.T] * 2)

    def covariance(values: Array) -> Array:
        matrix = values.T @ values / rows.counted.sum()
        level = xp.trace(matrix) / max(1, len(matrix))
        return matrix + ridge * xp.where(level > 0, level, 1) * xp.eye(len(matrix))

    def eigen(matrix: Array) -> tuple[Array, Array]:
        """Eigenvalues' square roots, and the eigenvectors."""
        values, vectors = xp.linalg.eigh(matrix)
        return xp.sqrt(xp.maximum(values, ridge**2)), vectors

    matrix = covariance(rows.draws)
    if rows.gradients is not None:
        steepness, axes = eigen(covariance(rows.gradients))
        roots, inner = eigen((axes * steepness).T @ matrix @ (axes * steepness))
        half = (axes / steepness) @ inner
        matrix = (half * roots) @ half.T
    stretch, axes = eigen(matrix)
    return axes.T if basis is None else axes.T @ basis, xp.clip(stretch, ridge**0.5, ridge**-0.5)


def widest(rows: Rows) -> Float[Array, ""]:
    """The sd along the widest direction, found in half of the rows and measured in the rest."""
    xp = namespace(*rows)
    early = 2 * xp.cumsum(rows.counted) <= rows.counted.sum() + 1
    first, second = rows.where(early), rows.where(~early)
    direction = xp.sqrt(first.mean_square(first.draws))
    gram = first.draws.T @ first.draws if len(direction) <= DENSE_UP_TO else None
    for _ in range(20):
        direction = first.draws.T @ (first.draws @ direction) if gram is None else gram @ direction
        direction /= xp.linalg.norm(direction)
    along = second.mean_square(second.draws @ direction[:, None])[0]
    return xp.sqrt(xp.fmax(along, rows.mean_square(rows.draws).mean()))


def assemble(scale: Array, room: int, directions: Array = None, stretch: Array = None) -> Metric:
    """diag(scale) (I + Uᵀ diag(stretch − 1) U), with the strongest `room` rows U of `directions`.

    Its shapes depend only on the size and on `room`.
    """
    xp, size = namespace(scale, directions), len(scale)
    if size == 1:
        return Metric(scale)
    if directions is None:
        directions, stretch = xp.zeros((0, size), scale.dtype), xp.ones(0, scale.dtype)
    strongest = xp.argsort(-abs(xp.log(stretch)))[:room]
    directions, stretch = directions[strongest], stretch[strongest]
    if size <= DENSE_UP_TO:
        pair = [xp.eye(size) + (directions.T * (stretch**p - 1)) @ directions for p in (1, -1)]
        return Metric(scale, Dense(*pair))
    padding, used = -(-room // RANK_BLOCK) * RANK_BLOCK - len(stretch), (stretch != 1).sum()
    correction = LowRank(
        xp.pad(directions, ((0, padding), (0, 0))).reshape(-1, RANK_BLOCK, size),
        xp.pad(stretch, (0, padding), constant_values=1).reshape(-1, RANK_BLOCK),
        xp.asarray(-(-used // RANK_BLOCK), np.int32),
    )
    return Metric(scale, correction)


def reshaped(metric: Metric, room: int) -> Metric:
    """Any metric in the shapes that `room` gives."""
    scale, correction = metric
    if correction is None:
        return assemble(scale, room)
    if isinstance(correction, Dense):
        stretch, vectors = namespace(*correction).linalg.eigh(correction.matrix)
        return assemble(scale, room, vectors.T, stretch.clip(_RIDGE))
    directions = correction.directions.reshape(-1, len(scale))
    return assemble(scale, room, directions, correction.stretch.ravel())
