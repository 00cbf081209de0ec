"""One L-BFGS descent on a flat vector.

Optax gives the directions. The line search is ours for two reasons: it can run on the host, so
that it need not be compiled anew with each model; and it limits its first trial, so that a
log-scale parameter is not thrown onto a plateau.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core.trees import Array, namespace
from jaxbayes.estimation.objective import Objective

_TRIALS = 25
_PATIENCE = 15


class Point(NamedTuple):
    """A position, with the objective and its gradient there."""

    position: Array
    value: Array
    gradient: Array


def rounding(value: Array) -> Array:
    """The change in an objective of this size that rounding alone may explain."""
    epsilon = float(np.finfo(value.dtype).eps)
    return 30 * epsilon**0.5 + 16 * epsilon * abs(value)


def relative_length(step: Array, position: Array) -> Array:
    """The largest move that `step` makes in any coordinate, as a share of 1 + |coordinate|."""
    return (abs(step) / (1 + abs(position))).max(-1)


def choose(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` for pytrees."""
    xp = namespace(condition)
    return jax.tree.map(lambda a, b: xp.where(condition, a, b), if_true, if_false)


class _Search(NamedTuple):
    best: Point
    low: Array
    high: Array
    trial: Array
    trials: Array
    satisfied: Array


def _line_search(objective: Objective, origin: Point, direction: Array) -> _Search:
    """Bracket a step that meets the Wolfe conditions.

    Near the optimum a float32 value is all rounding while the slope is still accurate, so the
    slope may stand in for sufficient decrease (Hager and Zhang's approximate conditions).
    """
    xp = objective.xp
    first_slope = origin.gradient @ direction

    def attempt(search: _Search) -> _Search:
        step = search.trial
        position = origin.position + step * direction
        value, gradient = objective.value_and_gradient(position)
        slope = gradient @ direction
        rise = value - origin.value
        lower = xp.isfinite(value + slope) & (
            (rise <= 1e-4 * step * first_slope)
            | ((rise <= rounding(value)) & (slope <= -0.8 * first_slope))
        )
        low, high = xp.where(lower, step, search.low), xp.where(lower, search.high, step)
        parabola = -0.5 * step * first_slope / (rise - step * first_slope)
        share = xp.where(low > 0, 0.5, xp.fmin(xp.fmax(parabola, 0.1), 0.5))
        return _Search(
            best=choose(lower, Point(position, value, gradient), search.best),
            low=low,
            high=high,
            trial=xp.where(xp.isinf(high), 3 * step, low + share * (high - low)),
            trials=search.trials + 1,
            satisfied=lower & (slope >= 0.9 * first_slope),
        )

    first = xp.minimum(1, 1 / relative_length(direction, origin.position))
    zero = xp.zeros_like(first)
    start = _Search(origin, zero, zero + np.inf, first, np.int32(0), np.bool_(False))
    return objective.loop(lambda s: ~s.satisfied & (s.trials < _TRIALS), attempt, start)


@functools.cache
def _lbfgs() -> tuple[Any, Any]:
    """Optax's `init`, which gives zeros, and `update`: compiled once for all models of a size."""
    import optax

    lbfgs = optax.scale_by_lbfgs()
    return jax.jit(lbfgs.init), jax.jit(lbfgs.update)


class _Descent(NamedTuple):
    point: Point
    whitened: Array
    direction: Array
    optimizer_state: Any
    record_value: Array
    record_distance: Array
    idle: Array
    steps: Array
    done: Array


def descend(
    objective: Objective,
    start: Array,
    basis: Array | None,
    *,
    max_steps: Array,
    target: float,
    visit: Callable[[Point], None] = lambda point: None,
) -> tuple[Point, Array]:
    """Minimise from `start`, in the coordinates whose axes are the columns of `basis`.

    It stops within about `target` standard errors of a minimum, when it makes no more progress,
    or after `max_steps`. Returns the last point and the number of steps. The value is inf if
    the objective or its gradient is not finite at the start. On the host, `visit` sees each point.
    """
    xp, (init, update) = objective.xp, _lbfgs()

    def step(state: _Descent) -> _Descent:
        direction = state.direction if basis is None else basis @ state.direction
        search = _line_search(objective, state.point, direction)
        visit(point := search.best)
        whitened = state.whitened + search.low * state.direction
        gradient = point.gradient if basis is None else point.gradient @ basis
        ascent, optimizer_state = update(gradient, state.optimizer_state, whitened)
        ascent = objective.fetch(ascent)
        distance = xp.sqrt(gradient @ ascent)
        progress = (point.value < state.record_value - rounding(point.value)) | (
            distance < 0.5 * state.record_distance
        )
        idle = xp.where(progress, 0, state.idle + 1)
        return _Descent(
            point=point,
            whitened=whitened,
            direction=-ascent,
            optimizer_state=optimizer_state,
            record_value=xp.where(progress, point.value, state.record_value),
            record_distance=xp.where(progress, distance, state.record_distance),
            idle=idle,
            steps=state.steps + 1,
            done=~(search.satisfied & (distance > target) & (idle < _PATIENCE)),
        )

    # The first step has no direction and an infinite value to beat, so it evaluates the start.
    zeros, infinity = xp.zeros_like(start), xp.array(np.inf, start.dtype)
    state = _Descent(
        point=Point(start, infinity, zeros),
        whitened=zeros,
        direction=zeros,
        optimizer_state=jax.tree.map(lambda x: xp.zeros(x.shape, x.dtype), init.eval_shape(start)),
        record_value=infinity,
        record_distance=infinity,
        idle=np.int32(0),
        steps=np.int32(-1),
        done=np.bool_(False),
    )
    state = objective.loop(lambda s: ~s.done & (s.steps < max_steps), step, state)
    return state.point, state.steps
