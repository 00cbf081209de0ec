"""Tune one kernel's state, for all chains together, from the recent history of the chains.

Every array here has a leading axis of chains; a history has steps as its second.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxbayes.adaptation import geometry
from jaxbayes.adaptation.geometry import Geometry
from jaxbayes.kernels.continuous import ContinuousState, Tuning
from jaxbayes.kernels.hmc import MOST_STEPS
from jaxbayes.kernels.metric import Metric
from jaxbayes.target.trees import Array

_MOST_ROWS = 4000
MOST_OWN_METRICS = 32
"""Up to this many chains, one that lags gets a metric of its own. More chains always share one."""


class History(NamedTuple):
    """What a kernel's state held after each recent step."""

    point: Array
    gradient: Array | None
    logdensity: Array
    step_size: Array


class Verdict(NamedTuple):
    """What a window says about the end of warm-up."""

    settled: bool
    lagging: np.ndarray
    """For each chain: it has not reached the region that the others are in."""


def observe(state: ContinuousState) -> History:
    """One step of the history."""
    return History(state.point, state.gradient, state.logdensity, state.tuning.step_size)


def _fill(like: np.ndarray, value: Array) -> np.ndarray:
    return np.broadcast_to(value, like.shape).astype(like.dtype)


def _shared(shape: Geometry, state: ContinuousState) -> Metric:
    chains = len(state.point)
    metric = geometry.to_metric(shape, _room(state), state.point.dtype)
    return jax.tree.map(lambda x: np.broadcast_to(x, (chains, *x.shape)), metric)


def _room(state: ContinuousState) -> int:
    return geometry.most_directions(state.point.shape[1], len(state.point))


def _geometry(state: ContinuousState, chain: int) -> Geometry:
    return geometry.from_metric(jax.tree.map(lambda x: x[chain], state.tuning.metric))


def _gain(tuning: Tuning, gain: float) -> np.ndarray:
    return _fill(tuning.step_size, 0.0 if tuning.policy.target_acceptance is None else gain)


def begin(state: ContinuousState) -> ContinuousState:
    """Give the tuning the structure that it keeps from now on, and a first guess at the scales."""
    tuning, shape = state.tuning, _geometry(state, 0)
    strongest = np.argsort(-abs(np.log(shape.stretch)))[: _room(state)]
    shape = Geometry(shape.scale, shape.directions[strongest], shape.stretch[strongest])
    if state.gradient is not None and tuning.metric.correction is None and (shape.scale == 1).all():
        # One unit from the mode of a Gaussian, the gradient is 1 / sd².
        steepness = np.median(abs(state.gradient.astype(float)), 0)
        shape = geometry.diagonal(np.maximum(steepness, 1.0) ** -0.5)
    tuning = tuning._replace(
        metric=_shared(shape, state),
        target_acceptance=_fill(tuning.step_size, tuning.policy.target_acceptance or 0.0),
        gain=_gain(tuning, 2.0),
    )
    return state._replace(tuning=_limit_length(tuning, 0, tuning.length))


def _limit_length(tuning: Tuning, elapsed: float, wanted: Array) -> Tuning:
    """Early trajectories stay short: under a poor metric, long ones teach no more."""
    depth = 5 + np.log2(1 + elapsed / 10)
    if tuning.policy.max_depth is not None:
        wanted = min(depth, tuning.policy.max_depth)
    elif tuning.policy.tune_length:
        wanted = np.clip(wanted, 1, min(2**depth, MOST_STEPS))
    return tuning._replace(length=_fill(tuning.length, wanted))


def _arrived(history: History) -> np.ndarray:
    """For each chain and step: the density has by then reached the level of the best chains."""
    values = history.logdensity.astype(float)
    recent = values[:, -max(3, values.shape[1] // 3) :]
    best = np.argsort(-recent.mean(1))[: max(1, len(values) // 4)]
    margin = 10 + 3 * np.sqrt(history.point.shape[-1]) + 4 * recent[best].std(1).mean()
    arrived = np.logical_or.accumulate(values >= recent[best].mean() - margin, 1)
    return arrived & (arrived.sum(1, keepdims=True) >= min(3, values.shape[1]))


def _rows(values: Array | None, used: np.ndarray) -> Array:
    """The used rows, each centred on its own chain, so that distance between modes is not width."""
    if values is None:
        return None
    rows, counts = values[used].astype(float), used.sum(1)
    counts = counts[counts > 0]
    means = np.add.reduceat(rows, counts.cumsum() - counts) / counts[:, None]
    rows -= np.repeat(means, counts, 0)
    return rows


def _recent_rows(history: History, arrived: np.ndarray, steps: int) -> tuple[Array, Array]:
    used = arrived.copy()
    used[:, :-steps] = False
    if len(used) > MOST_OWN_METRICS:  # Many chains give more rows than any metric needs.
        chains = np.flatnonzero(used.any(1))
        apart = -(-used.sum() // max(_MOST_ROWS, MOST_OWN_METRICS * steps))
        used[np.setdiff1d(chains, chains[::apart])] = False
    return _rows(history.point, used), _rows(history.gradient, used)


def _stiffness(shape: Geometry, draws: Array, gradients: Array | None) -> float:
    """The whitened curvature that limits the step size."""
    if gradients is None:
        return float(np.mean(np.mean(shape.moves(draws) ** 2, 0) ** -1) ** 0.5)
    slopes = shape.slopes(gradients)
    return float(np.sqrt(np.vdot(slopes, slopes) / abs(np.vdot(draws, gradients))))


def learn(
    state: ContinuousState, history: History, steps: int, elapsed: int
) -> tuple[ContinuousState, Verdict]:
    """Fit the metric to the history, whose last `steps` steps are new."""
    tuning, policy, size = state.tuning, state.tuning.policy, state.point.shape[1]
    arrived = _arrived(history)
    if elapsed < 30:  # All chains are still on their way, and each has something to teach.
        arrived[:, -steps:] = True
    lagging = ~arrived[:, -1]
    if lagging.all():
        return state, Verdict(False, lagging)
    old = _geometry(state, int(np.argmin(lagging)))
    draws, gradients = _recent_rows(history, arrived, arrived.shape[1])
    # In high dimension directions are costly to fit, and a few steps cannot find them.
    room = _room(state) if size <= geometry.DENSE_UP_TO or elapsed >= 30 else 0
    new = geometry.estimate(draws, gradients, old.scale, room)
    metric, dtype = _shared(new, state), state.point.dtype
    if lagging.any() and len(lagging) <= MOST_OWN_METRICS:
        metric = jax.tree.map(np.array, metric)
        for chain in np.flatnonzero(lagging).tolist():
            own = geometry.to_metric(_own_geometry(state, history, chain, new), _room(state), dtype)
            jax.tree.map(
                lambda every, one, chain=chain: np.copyto(every[chain, ...], one), metric, own
            )

    step_size, target = tuning.step_size.astype(float), tuning.target_acceptance
    latest = _recent_rows(history, arrived, steps)
    if policy.target_acceptance is not None:
        change = _stiffness(old, *latest) / _stiffness(new, *latest)
        pooled = _pooled_step_size(history, steps, lagging) * (change if 0 < change < np.inf else 1)
        step_size = np.clip(np.where(lagging, step_size, pooled), 1e-10, 10)
    settled = False
    if gradients is not None:
        before, after = old.misfit(*latest), new.misfit(*latest)
        if policy.cautious and np.isfinite(before + after):
            misfit = new.misfit(draws, gradients)
            target = _fill(target, _careful_target(misfit, history.logdensity[arrived], size))
        settled = bool(
            not lagging.any()
            and elapsed >= (40 if before < 1.03 else 100)
            and before < 1.1 * after
            and abs(np.log(new.scale / old.scale)).max() < np.log(2)
            and _stationary(history)
        )
    tuning = tuning._replace(
        step_size=_fill(tuning.step_size, step_size),
        metric=metric,
        target_acceptance=target,
        gain=np.where(lagging, _gain(tuning, 2.0), _gain(tuning, max(0.2, 2 / (1 + elapsed / 15)))),
    )
    state = state._replace(tuning=tuning)
    return _with_length(state, history, lagging, elapsed), Verdict(settled, lagging)


def _careful_target(misfit: float, logdensities: np.ndarray, size: int) -> float:
    """The acceptance rate to aim for: 0.8 for a Gaussian, and more where curvature varies.

    In low dimension 0.8 puts the step near the edge of stability, where a mild change of curvature
    diverges; in high dimension the summed energy error keeps it well below. A funnel, whose
    log-density varies far more than a Gaussian's, is not cured by much smaller steps: they
    would only hide the divergences that report it.
    """
    ceiling = np.interp(np.log10(size), [1.3, 2.5], [0.94, 0.85])
    ceiling = np.interp(logdensities.var(dtype=float) / (1 + size / 2), [1.8, 2.5], [ceiling, 0.85])
    return float(np.interp(misfit, [1.02, 1.06], [0.8, ceiling]))


def _own_geometry(
    state: ContinuousState, history: History, chain: int, pooled: Geometry
) -> Geometry:
    """For a lagging chain: the pooled geometry, unless its own past predicts its present better."""
    steps, scale = history.point.shape[1], state.tuning.metric.scale[chain].astype(float)

    def rows(first: int, end: int) -> tuple[Array, Array]:
        used = np.zeros(history.logdensity.shape, bool)
        used[chain, first:end] = True
        return _rows(history.point, used), _rows(history.gradient, used)

    earlier, later = geometry.estimate(*rows(0, steps // 2), scale, 0), rows(steps // 2, steps)
    if later[1] is not None and pooled.misfit(*later) < earlier.misfit(*later):
        return pooled
    return geometry.estimate(
        *later, scale, _room(state) if len(scale) <= geometry.DENSE_UP_TO else 0
    )


def _with_length(
    state: ContinuousState, history: History, lagging: np.ndarray, elapsed: float
) -> ContinuousState:
    tuning, wanted = state.tuning, state.tuning.length
    if tuning.policy.tune_length:
        chains = np.flatnonzero(~lagging)[:: 1 + len(lagging) // _MOST_ROWS]
        points = history.point[chains, :: max(1, history.logdensity.size // _MOST_ROWS)]
        points = points.reshape(-1, points.shape[-1]).astype(float)
        moves = _geometry(state, int(np.argmin(lagging))).moves(points - points.mean(0))
        # Lengths uniform up to half a period leave the widest direction uncorrelated.
        steps = np.pi * geometry.widest(moves) / np.median(tuning.step_size[~lagging])
        wanted = np.round(steps) if np.isfinite(steps) else wanted
    return state._replace(tuning=_limit_length(tuning, elapsed, wanted))


def _pooled_step_size(history: History, steps: int, lagging: np.ndarray) -> float:
    logs = np.log(history.step_size[~lagging, -max(1, steps * 2 // 3) :].astype(float)).mean(1)
    return float(np.exp((logs.mean() + np.median(logs)) / 2))


def _stationary(history: History) -> bool:
    """Whether the halves of all chains agree, in the density and in every coordinate."""
    half, apart = history.point.shape[1] // 2, 1 + len(history.point) // 256
    for values in (history.logdensity[..., None], history.point[::apart]):
        halves = np.concatenate([values[:, :half], values[:, -half:]])
        between = halves.mean(1, dtype=float).var(0, ddof=1)
        if not (between <= 0.5 * halves.var(1, dtype=float, ddof=1).mean(0)).all():
            return False
    return True


def finish(state: ContinuousState, history: History, steps: int, gain: float) -> ContinuousState:
    """Leave the metric alone and pool the step size. A `gain` of zero freezes the kernel."""
    tuning, lagging = state.tuning, ~_arrived(history)[:, -1]
    if lagging.all():
        lagging = ~lagging
    if steps and tuning.policy.target_acceptance is not None:
        own = np.exp(np.log(history.step_size[:, -steps:].astype(float)).mean(1))
        pooled = np.where(lagging, own, _pooled_step_size(history, steps, lagging))
        tuning = tuning._replace(step_size=_fill(tuning.step_size, pooled))
    state = state._replace(tuning=tuning._replace(gain=_gain(tuning, gain)))
    return _with_length(state, history, lagging, np.inf)


def stranded(history: History, lagging: np.ndarray) -> np.ndarray:
    """The lagging chains that have stopped climbing, in a region of negligible mass.

    Low density alone is not enough, since a wide mode can hold much mass. A chain's log mass is
    about its mean log-density plus its entropy, and the margin allows for the entropy's error.
    """
    third, size = history.point.shape[1] // 3, history.point.shape[2]
    if not lagging.any() or lagging.all() or third < 3:
        return np.zeros_like(lagging)
    values = history.logdensity.astype(float)
    level, before = values[:, -third:].mean(1), values[:, -2 * third : -third].mean(1)
    mass = level + np.log(history.point[:, -2 * third :].std(1, dtype=float)).sum(-1)
    gap = np.median(level[~lagging]) - level
    return lagging & (mass < np.median(mass[~lagging]) - 20 - size) & (level - before < 0.2 * gap)
