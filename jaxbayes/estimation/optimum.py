"""Find a minimum on a flat vector, and certify it.

Rounds of L-BFGS alternate with a Hessian, which gives the next round its coordinates and says how
many standard errors away the minimum is. A small distance is not proof: on the way to infinity,
or along a ridge, it is small too. By the Newton–Kantorovich theorem a unique minimum is near if
the Hessian also holds over several Newton steps, so we step that far and look at the gradient.
"""

from typing import NamedTuple

import numpy as np

from jaxbayes.core.trees import Array, namespace
from jaxbayes.estimation.curvature import Curvature, measure_curvature
from jaxbayes.estimation.lbfgs import Point, choose, descend, relative_length, rounding
from jaxbayes.estimation.objective import Objective

_ESCAPES = 3


class Optimum(NamedTuple):
    """Where a search ended, and what it found there."""

    point: Point
    root: Array | None
    """`root @ root.T` is the covariance; None when no Hessian was formed."""
    newton_step: Array
    distance: Array
    """The length of the Newton step, in standard errors."""
    resolution: Array
    """The distance below which rounding hides everything."""
    irregular: Array
    """For each coordinate, whether the Hessian fails to describe the objective close by."""
    steps: Array


class _Round(NamedTuple):
    start: Array
    point: Point
    curvature: Curvature
    distance: Array
    steps: Array
    escapes: Array
    done: Array


def minimise(objective: Objective, start: Array, *, max_steps: int, tolerance: float) -> Optimum:
    """Minimise to well within `tolerance` standard errors, with a dense Hessian."""
    xp, target = objective.xp, tolerance / 100

    def run_round(state: _Round) -> _Round:
        # A round's gradients cost about as much as the Hessian that follows them.
        allowed = xp.minimum(50 + 5 * start.size, max_steps - state.steps)
        point, steps = descend(
            objective, state.start, state.curvature.basis, max_steps=allowed, target=target
        )
        point = choose(point.value <= state.point.value + rounding(point.value), point, state.point)
        point = choose(xp.isfinite(point.value), point, state.point)
        curvature = measure_curvature(objective, point.position)
        distance = xp.linalg.norm(point.gradient @ curvature.basis)
        progress = (point.value < state.point.value - rounding(point.value)) | (
            distance < 0.5 * state.distance
        )
        settled = ~progress | (distance <= target)

        # A symmetric start, such as equal means in a mixture, ends on a saddle: step off it.
        escape = settled & curvature.concave & (state.escapes < _ESCAPES)
        axis = curvature.basis[:, 0]
        axis = xp.where(axis @ point.gradient > 0, -axis, axis)
        axis = axis / xp.maximum(1, 2 * relative_length(axis, point.position))
        steps = state.steps + xp.maximum(steps, 1)
        return _Round(
            start=xp.where(escape, point.position + axis, point.position),
            point=point,
            curvature=curvature,
            distance=distance,
            steps=steps,
            escapes=state.escapes + escape,
            done=(settled & ~escape) | (steps >= max_steps),
        )

    infinity, identity = (
        xp.array(np.inf, start.dtype),
        xp.eye(start.size, dtype=start.dtype),
    )
    state = _Round(
        start=start,
        point=Point(start, infinity, xp.zeros_like(start)),
        curvature=Curvature(identity, identity, start, np.bool_(False)),
        distance=infinity,
        steps=np.int32(0),
        escapes=np.int32(0),
        done=np.bool_(False),
    )
    state = objective.loop(lambda s: ~s.done, run_round, state)
    point, (root, basis, scale, _) = state.point, state.curvature

    # Rounding of the position, and rounding of the gradient as the weak axes magnify it.
    resolution = np.finfo(start.dtype).eps * xp.sqrt(
        xp.sum((point.position / scale) ** 2) + 100 * xp.sum((basis / scale[:, None]) ** 2)
    )
    reaches = _reaches(xp.maximum(state.distance, resolution), tolerance)

    # Moving one coordinate with the others following, each way, blames coordinates one by one.
    profiles = root / xp.linalg.norm(root, axis=1, keepdims=True)
    profiles = xp.concatenate([profiles, -profiles])
    moves = xp.concatenate([length * profiles for length in reaches])
    _, gradients = objective.at_rows(point.position[None] + moves @ root.T)
    response = (gradients - point.gradient[None]) @ basis
    surprises = xp.linalg.norm(response - moves, axis=1) / xp.linalg.norm(moves, axis=1)
    return Optimum(
        point=point,
        root=root,
        newton_step=-basis @ (point.gradient @ basis),
        distance=state.distance,
        resolution=resolution,
        irregular=~(surprises.reshape(2, 2, -1) < 0.5).all(1).any(0),
        steps=state.steps,
    )


def minimise_without_hessian(
    objective: Objective, start: Array, *, max_steps: int, tolerance: float
) -> Optimum:
    """`minimise` in memory linear in the number of coordinates.

    Conjugate gradients give the Newton step, and only that direction is certified.
    """
    xp = objective.xp

    def run_round(state: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        previous, total, _ = state
        point, steps = descend(
            objective, previous.position, None, max_steps=max_steps - total, target=tolerance / 1e3
        )
        total = total + xp.maximum(steps, 1)
        progress = point.value < previous.value - rounding(point.value)
        return point, total, progress & (total < max_steps)

    first = Point(start, xp.array(np.inf, start.dtype), xp.zeros_like(start))
    point, steps, _ = objective.loop(
        lambda state: state[2], run_round, (first, np.int32(0), np.bool_(True))
    )
    position = point.position

    # The gradient is scaled so that a tiny one does not underflow in the solver's squares.
    size = xp.max(xp.abs(point.gradient))
    downhill = xp.where(size > 0, -point.gradient / size, 1)
    direction = objective.hessian_solve(position, downhill)
    direction = xp.where(xp.all(xp.isfinite(direction)), direction, downhill)
    length = xp.sqrt(xp.abs(direction @ downhill))
    stiffness = objective.hessian_products(position, position[None])[0] @ position
    resolution = np.finfo(start.dtype).eps * xp.sqrt(abs(stiffness))
    reaches = _reaches(xp.maximum(size * length, resolution), tolerance)
    sizes = xp.concatenate([reaches, -reaches])
    _, gradients = objective.at_rows(position[None] + sizes[:, None] * direction[None] / length)
    response = (gradients - point.gradient[None]) @ direction / length / sizes
    regular = (abs(response - 1) < 0.5).reshape(2, 2).all(0).any()
    leading = xp.abs(direction) / (1 + xp.abs(position))
    return Optimum(
        point=point,
        root=None,
        newton_step=size * direction,
        distance=size * length,
        resolution=resolution,
        irregular=~regular & ~(leading < 0.1 * xp.max(leading)),
        steps=steps,
    )


def _reaches(distance: Array, tolerance: float) -> Array:
    """How many standard errors out the Hessian must hold: ten Newton steps, within reason.

    Holding at a second, longer reach is as good, and shows through a noisy gradient.
    """
    xp = namespace(distance)
    reach = xp.maximum(10 * distance, tolerance / 10)
    return xp.minimum(xp.stack([reach, 30 * reach]), 0.3)
