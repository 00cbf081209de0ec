"""Say why an optimum could not be certified, coordinate by coordinate.

Long steps tell the causes apart. If the objective is level on both sides, the parameter is not
identified. If it is level on one side only, the optimum lies that way, at infinity in
unconstrained coordinates: which is the edge of the support if the transform's slope is dying.
"""

from enum import IntEnum

import numpy as np

from jaxbayes.core.trees import Array
from jaxbayes.estimation.lbfgs import relative_length, rounding
from jaxbayes.estimation.objective import Objective
from jaxbayes.estimation.optimum import Optimum


class Verdict(IntEnum):
    """What became of one coordinate. A later member is the more telling."""

    SOUND = 0
    CARRIED = 1
    """Tied to a coordinate that runs off, so without a standard error, but not at fault."""
    UNFINISHED = 2
    STALLED = 3
    SATURATED = 4
    UNIDENTIFIED = 5
    BOUNDARY = 6
    RUNAWAY = 7
    UNBOUNDED = 8
    NOT_FINITE = 9


def is_certified(optimum: Optimum, tolerance: float) -> Array:
    """Whether a unique minimum lies within `tolerance` standard errors."""
    near = (optimum.point.value < np.inf) & (optimum.distance <= tolerance)
    return near & ~optimum.irregular.any()


def is_collapsing(objective: Objective, optimum: Optimum, start: Array, tolerance: float) -> Array:
    """Which coordinates have shrunk towards an edge with the objective still falling."""
    position, _, gradient = optimum.point
    shrinkage = objective.jacobian_slope(position) * (start - position)
    falling = (shrinkage > 9) & optimum.irregular & (abs(gradient) > 0.1)
    # Rounding ends a collapse, once the standard error of some location is below its last digit.
    exhausted = (shrinkage > 3) & (shrinkage >= 0.5 * shrinkage.max()) & (optimum.resolution > 0.3)
    return ~is_certified(optimum, tolerance) & (falling | exhausted)


def judge(
    objective: Objective,
    start: Array,
    optimum: Optimum,
    *,
    max_steps: int,
    tolerance: float,
) -> Array:
    """Give each coordinate its `Verdict`."""
    xp = objective.xp
    (position, value, gradient), irregular = optimum.point, optimum.irregular
    stationary = optimum.distance <= tolerance
    negligible = 0.05 + rounding(value)

    # Separable data run off inside a cone, which no single coordinate's profile need lie in.
    joint = xp.stack([position, position - start, optimum.newton_step])
    joint = xp.concatenate([joint * irregular[None, :], joint[:2]])
    first = len(joint)  # where the profiles begin
    downhill = xp.sign(-gradient) * 1e-4 * (1 + abs(position))
    if optimum.root is None:
        directions, nudges = joint, downhill[None, :]
        lagging = abs(optimum.newton_step)
    else:
        errors = xp.linalg.norm(optimum.root, axis=1)
        profiles = optimum.root / errors[:, None] @ optimum.root.T
        directions, nudges = xp.concatenate([joint, profiles]), xp.diag(downhill)
        lagging = abs(optimum.newton_step) / errors
    lengths = relative_length(directions, position[None])
    directions = directions / xp.where(lengths > 0, lengths, 1)[:, None]

    rungs = [directions, -directions, 4 * directions, -4 * directions]
    steps = xp.concatenate([optimum.newton_step[None], *rungs, nudges])
    values, gradients = objective.at_rows(position[None] + steps)
    changes = values - value
    saturated = xp.any(xp.isfinite(changes) & (changes < 0) & ~xp.isfinite(gradients).all(1))
    walled = ~xp.isfinite(changes[-len(nudges) :]) & (gradient != 0)
    near, far = changes[1 : -len(nudges)].reshape(2, 2, -1)
    level = (abs(near) <= negligible) | (stationary & xp.isnan(near))
    rises = ~(near < -negligible) & ((near > negligible) | (far > negligible))
    # A shallow bowl is level close by too, but it rises alike on both sides.
    outward = level & rises[::-1] & ~(far > 0.1 * xp.fmax(near, far)[::-1])
    one_sided = xp.any(outward, axis=0)
    heading = xp.where(outward[0], 1, -1)[:, None] * directions

    course = heading[xp.argmax(one_sided[:first])]
    runs = xp.any(one_sided[:first]) & (abs(course) > 0.02 * (1 + abs(position)))
    free = xp.zeros_like(irregular)
    if optimum.root is not None:
        course = xp.where(one_sided[first:], xp.diag(heading[first:]), course)
        runs = runs | (one_sided[first:] & (abs(course) > 0.02 * (1 + abs(position))))
        free = xp.all(level[:, first:], axis=0)
    exploded = ~stationary & (abs(position) > 1e12 * (1 + abs(start)))
    to_edge = objective.jacobian_slope(position) * course < 0

    stalled = xp.where(saturated, Verdict.SATURATED, Verdict.STALLED)
    unfinished = xp.where(optimum.steps >= max_steps, Verdict.UNFINISHED, stalled)
    behind = ~stationary & ~(lagging < 0.3 * lagging.max())
    causes = [
        (~xp.isfinite(value), Verdict.NOT_FINITE),
        (is_collapsing(objective, optimum, start, tolerance), Verdict.UNBOUNDED),
        (irregular & runs & to_edge, Verdict.BOUNDARY),
        ((irregular & runs) | exploded, Verdict.RUNAWAY),
        (~stationary & walled & (optimum.steps < max_steps), Verdict.BOUNDARY),
        (irregular & ~free & xp.any(irregular & runs), Verdict.CARRIED),
        (irregular & (stationary | (free & (optimum.steps < max_steps))), Verdict.UNIDENTIFIED),
        (irregular | behind, unfinished),
    ]
    verdicts = xp.zeros(position.shape, np.int32)
    for condition, verdict in reversed(causes):
        verdicts = xp.where(condition, xp.asarray(verdict, np.int32), verdicts)
    return xp.where(is_certified(optimum, tolerance), 0, verdicts)
