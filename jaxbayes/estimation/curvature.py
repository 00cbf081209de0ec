"""The Hessian, as a set of axes that are each one standard error long.

Forming a Hessian squares the condition number, so in float32 it loses the weak directions of a
regression with uncentred predictors. Differentiating a second time along the axes that the first
Hessian gave recovers them, because the cancellation then happens before the squaring.
"""

from typing import NamedTuple

import numpy as np

from jaxbayes.core.trees import Array
from jaxbayes.estimation.objective import Objective


class Curvature(NamedTuple):
    """The shape of an objective at a point. Axes are columns."""

    root: Array
    """`root @ root.T` is the covariance. An axis along which all is flat is very long."""
    basis: Array
    """`root` with the flat axes cut short, to take steps in."""
    scale: Array
    """Each coordinate's standard error if all others were known."""
    concave: Array
    """Whether the first axis curves downwards, as at a saddle."""


def measure_curvature(objective: Objective, position: Array) -> Curvature:
    """Diagonalise the Hessian of `objective`."""
    xp, epsilon = objective.xp, float(np.finfo(position.dtype).eps)
    floor, longest = 10 * epsilon, epsilon**-0.7

    def refine(state: tuple[Array, ...]) -> tuple[Array, ...]:
        stage, axes, scale, _ = state
        hessian = objective.hessian_products(position, axes.T) @ axes
        hessian = xp.where(xp.isfinite(hessian), (hessian + hessian.T) / 2, 0)
        diagonal = abs(xp.diag(hessian))
        units = xp.where(diagonal > 0, diagonal**-0.5, 1 + abs(position))
        units = xp.where(stage == 0, units, 1)
        values, vectors = xp.linalg.eigh(xp.nan_to_num(hessian * units[:, None] * units[None, :]))
        lengths = xp.maximum(abs(values), floor) ** -0.5
        axes = axes @ (units[:, None] * vectors * lengths[None, :])
        return stage + 1, axes, xp.where(stage == 0, units, scale), values[0]

    start = np.int32(0), xp.eye(position.size, dtype=position.dtype), position, position[0]
    _, axes, scale, lowest = objective.loop(lambda state: state[0] < 2, refine, start)
    lengths = xp.linalg.norm(axes / scale[:, None], axis=0)
    flat = lengths > longest
    return Curvature(
        root=axes * xp.where(flat, longest / lengths, 1)[None, :],
        basis=axes * xp.where(flat, 1 / lengths, 1)[None, :],
        scale=scale,
        concave=(lowest < 0) & ~flat[0],
    )
