"""The default adaptation: a Fisher metric pooled over chains, a step size and a trajectory length.

Every array here has a leading axis of chains, and is NumPy's under `sample` and JAX's under
`warm_up`. Only `assess` and the own metrics of lagging chains need the host.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxbayes.adaptation import geometry, history
from jaxbayes.adaptation.contract import Adaptation, Assessment, Window
from jaxbayes.adaptation.history import History, precise
from jaxbayes.adaptation.metric import Metric
from jaxbayes.adaptation.tuning import MOST_OWN_METRICS, Tuning, for_each
from jaxbayes.core.trees import Array, namespace, stack, take

MOST_LEAPFROG_STEPS = 1023


@dataclass(frozen=True, kw_only=True)
class FisherAdaptation(Adaptation):
    """How `nuts`, `hmc`, `mala`, `random_walk` and `slice_sampler` are tuned.

    To change an option, pass an instance as the kernel's `adapt`.

    Attributes:
        early_steps: until then every chain is still on its way and has something to teach, so all
            count towards the metric. Directions in high dimension, which are costly, wait as long.
        first_gain: how fast the log step size follows the acceptance rate at the start, and in a
            chain that lags. At 2 a rejected step cuts the step size by a factor of five.
        least_gain: where that gain ends, since a new metric needs the step size to follow it.
        gain_steps: the steps after which the gain has halved.
        closing_gains: in the two closing windows, small so that the step size averages out.
        first_depth: early trajectories have at most 2 ** first_depth steps, and twice as many
            every time that warm-up's age doubles. Under a poor metric, long ones teach no more.
        gaussian_misfit: below this the posterior counts as Gaussian, whose metric is soon exact.
        gaussian_steps: the fewest steps after which warm-up settles on such a posterior.
        least_steps: the same for any other, whose estimate needs more draws.
        least_improvement: warm-up settles once a window improves the misfit by less than this
            factor, and changes no scale by more than `largest_change`.
        largest_change: see `least_improvement`.
        restart_after: the steps before which no chain is restarted, since it may yet climb.
        least_deficit: a chain is restarted if the log of the mass around it is lower by this and
            by one more for each parameter, since a short chain can understate every sd.

    >>> from jaxbayes import nuts
    >>> kernel = nuts(adapt=FisherAdaptation(least_steps=300))
    """

    early_steps: int = 30
    first_gain: float = 2.0
    least_gain: float = 0.2
    gain_steps: float = 15.0
    closing_gains: tuple[float, float] = (0.25, 0.1)
    first_depth: int = 5
    gaussian_misfit: float = 1.03
    gaussian_steps: int = 40
    least_steps: int = 100
    least_improvement: float = 1.1
    largest_change: float = 2.0
    restart_after: int = 50
    least_deficit: float = field(default=10.0, repr=False)

    def observe(self, state: Any) -> History:
        return History(state.point, state.gradient, state.logdensity, state.tuning.step_size)

    def track(self, tuning: Tuning, signal: Float[Array, ""]) -> Tuning:
        """One Robbins-Monro update of the log step size, from the acceptance probability."""
        if tuning.gain is None:
            return tuning
        factor = jax.numpy.exp(tuning.gain * (signal - tuning.target_acceptance))
        return tuning._replace(step_size=tuning.step_size * factor)

    def init(self, states: Any) -> Tuning:
        xp, tuning, like = namespace(states.point), states.tuning, states.tuning.step_size
        metric = take(tuning.metric, 0)
        if states.gradient is not None and metric.correction is None:
            # One unit from the mode of a Gaussian, the gradient is 1 / sd².
            guess = xp.maximum(xp.median(abs(precise(states.gradient)), 0), 1.0) ** -0.5
            metric = Metric(xp.where((metric.scale == 1).all(), guess, metric.scale))

        def spread(x: Array) -> Array:
            x = x.astype(like.dtype) if x.dtype.kind == "f" else x
            return xp.broadcast_to(x, (len(like), *x.shape))

        return tuning._replace(
            metric=jax.tree.map(spread, geometry.reshaped(metric, _room(states))),
            length=xp.full_like(tuning.length, self._limited(tuning, 0, tuning.length[0])),
            target_acceptance=xp.full_like(like, tuning.policy.target_acceptance or 0.0),
            gain=xp.full_like(like, _gain(tuning, self.first_gain)),
        )

    def update(self, states: Any, window: Window) -> Tuning:
        xp, tuning, size = namespace(states.point), states.tuning, states.point.shape[1]
        arrived, late = self._arrivals(window), window.elapsed >= self.early_steps
        lagging = ~arrived[:, -1]
        if xp is np and lagging.all():
            return tuning
        old, rows = take(tuning.metric, xp.argmin(lagging)), history.rows(window.seen, arrived)
        correlated = late | (size <= geometry.DENSE_UP_TO)
        new = geometry.estimate(rows, precise(old.scale), _room(states), correlated)

        step_size, target = tuning.step_size, tuning.target_acceptance
        if tuning.policy.target_acceptance is not None:
            latest = history.rows(window.seen, arrived & window.last(window.steps))
            change = geometry.stiffness(old, latest) / geometry.stiffness(new, latest)
            change = xp.where((change > 0) & (change < np.inf), change, 1)
            pooled = xp.clip(_pooled_step_size(window, lagging) * change, 1e-10, 10)
            step_size = xp.where(lagging, step_size, pooled)
        if tuning.policy.cautious and rows.gradients is not None:
            values, used = precise(window.seen.logdensity).ravel(), arrived.ravel()
            variance = history.mean((values - history.mean(values, used)) ** 2, used)
            careful = _careful_target(geometry.misfit(new, rows), variance, size)
            target = xp.where(xp.isfinite(careful), careful, target)
        gain = xp.maximum(self.least_gain, self.first_gain / (1 + window.elapsed / self.gain_steps))
        gain = _gain(tuning, xp.where(lagging, self.first_gain, gain))
        length = self._length(Tuning(step_size, new, *tuning[2:]), window, lagging, window.elapsed)
        # An improper posterior is sampled only to return a fit that says so: full trees take long.
        proper = new.scale.max() < 0.99 * geometry.LONGEST
        if xp is np and lagging.any() and len(lagging) <= MOST_OWN_METRICS:
            pairs = enumerate(lagging)
            new = stack(
                [_own_metric(states, window.seen, c, new) if own else new for c, own in pairs]
            )
        length = xp.where(proper, length, xp.minimum(length, 2))
        updated = Tuning(step_size, new, length, tuning.policy, target, gain * proper)
        if xp is np:
            return updated
        return jax.tree.map(lambda a, b: xp.where(lagging.all(), a, b), tuning, updated)

    def finish(self, states: Any, window: Window) -> Tuning:
        """Leave the metric alone, and pool the step size."""
        xp, tuning = namespace(states.point), states.tuning
        lagging = ~history.arrivals(window)[:, -1]
        lagging &= ~lagging.all()
        if tuning.policy.target_acceptance is not None:
            own = xp.exp(_mean_log_step_sizes(window, xp.maximum(1, window.steps)))
            pooled = xp.where(lagging, own, _pooled_step_size(window, lagging))
            tuning = tuning._replace(step_size=xp.where(window.steps, pooled, tuning.step_size))
        gain = xp.where(window.steps, *self.closing_gains[::-1]) * (window.remaining > 0)
        leading = tuning._replace(metric=take(tuning.metric, xp.argmin(lagging)))
        length = self._length(leading, window, lagging, np.inf)
        return tuning._replace(length=length, gain=_gain(tuning, gain))

    def assess(self, states: Any, before: Tuning, window: Window) -> Assessment:
        scales = states.tuning.metric.scale
        if scales.max() >= 0.99 * geometry.LONGEST:
            return Assessment(runaway=int(scales.max(0).argmax()))
        if window.elapsed < min(self.gaussian_steps, self.least_steps, self.restart_after):
            return Assessment()
        arrived = self._arrivals(window)
        if (lagging := ~arrived[:, -1]).any():
            deficits = history.deficits(window.seen, states.tuning.metric, lagging)
            stranded = deficits > self.least_deficit + scales.shape[1]
            if window.elapsed < self.restart_after or not stranded.any():
                return Assessment(lagging=True)
            sources = np.arange(len(lagging))
            sources[stranded] = np.resize(np.flatnonzero(~lagging), stranded.sum())
            return Assessment(sources=sources, deficits=deficits, lagging=True)
        old, new = take(before.metric, 0), take(states.tuning.metric, 0)
        steady = abs(np.log(new.scale / old.scale)).max() < np.log(self.largest_change)
        if states.gradient is None or not steady:
            return Assessment()
        latest = history.rows(window.seen, arrived & window.last(window.steps))
        misfit = geometry.misfit(old, latest)
        least = self.gaussian_steps if misfit < self.gaussian_misfit else self.least_steps
        return Assessment(
            window.elapsed >= least
            and misfit < self.least_improvement * geometry.misfit(new, latest)
            and history.stationary(window.seen),
            ceiling=float(sum(history.typical_level(window))),
        )

    def for_particles(self) -> Adaptation:
        return ParticleAdaptation()

    def _arrivals(self, window: Window) -> Bool[Array, "chains length"]:
        early = window.last(window.steps) & (window.elapsed < self.early_steps)
        return history.arrivals(window) | early

    def _limited(self, tuning: Tuning, elapsed: Any, wanted: Array) -> Array:
        xp = namespace(tuning.length)
        depth = self.first_depth + xp.log2(1 + elapsed / 10)
        if tuning.policy.max_depth is not None:
            return xp.minimum(depth, tuning.policy.max_depth).astype(np.int32)
        if tuning.policy.tune_length:
            return xp.clip(wanted, 1, xp.minimum(2**depth, MOST_LEAPFROG_STEPS)).astype(np.int32)
        return wanted

    def _length(self, tuning: Tuning, window: Window, lagging: Array, elapsed: Any) -> Array:
        """The length for a `tuning` whose metric is one chain's."""
        xp, wanted = namespace(lagging), tuning.length
        if tuning.policy.tune_length:
            rows = history.rows(window.seen, ~lagging[:, None] & window.recorded, pooled=True)
            width = geometry.widest(geometry.whitened(tuning.metric, rows))
            # Lengths uniform up to half a period leave the widest direction uncorrelated.
            steps = np.pi * width / history.median(tuning.step_size, ~lagging)
            wanted = xp.where(xp.isfinite(steps), xp.round(steps), wanted)
        return self._limited(tuning, elapsed, wanted)


@dataclass(frozen=True, kw_only=True)
class ParticleAdaptation(FisherAdaptation):
    """For SMC: the particles' covariance as the metric, and their mean log step size."""

    most_steps: int = 32
    """Of a trajectory. The metric is close to exact, so a longer one means a tiny step size."""
    largest_dense: int = 500

    def observe(self, state: Any) -> Any:
        return None

    def init(self, states: Any) -> Tuning:
        tuning, like = states.tuning, states.tuning.step_size
        points = precise(states.point[np.isfinite(states.point).all(1)])
        count, size = points.shape
        # A floor keeps a coordinate mobile after resampling has left it one value.
        spread = points.var(0) + 1e-14 * points.mean(0) ** 2 + 1e-30
        if 1 < size <= min(self.largest_dense, count / 8):
            spread = np.cov(points.T, bias=True) * (1 - np.eye(size)) * (1 - 1e-9) + np.diag(spread)
        tuning = tuning._replace(
            metric=for_each(Metric.of(spread, size, like.dtype), len(like)),
            target_acceptance=np.full_like(like, tuning.policy.target_acceptance or 0.0),
            gain=np.full_like(like, _gain(tuning, 1.0)),
        )
        return self._with_step_size(tuning, like[0])

    def update(self, states: Any, window: Window) -> Tuning:
        asked = np.nanmean(np.log(precise(states.tuning.step_size)))
        return self._with_step_size(states.tuning, np.exp(asked))

    def _with_step_size(self, tuning: Tuning, step_size: float) -> Tuning:
        half_period = min(self.most_steps, np.ceil(np.pi / step_size))
        length = half_period if tuning.policy.tune_length else tuning.length
        step_sizes = np.full_like(tuning.step_size, step_size)
        return tuning._replace(step_size=step_sizes, length=np.full_like(tuning.length, length))


def _room(states: Any) -> int:
    return geometry.most_directions(states.point.shape[1], len(states.point))


def _gain(tuning: Tuning, gain: Any) -> Any:
    return 0.0 if tuning.policy.target_acceptance is None else gain


def _mean_log_step_sizes(window: Window, steps: Any) -> Float[Array, " chains"]:
    xp = namespace(*window.seen)
    return history.mean(xp.log(precise(window.seen.step_size)), window.last(steps))


def _pooled_step_size(window: Window, lagging: Bool[Array, " chains"]) -> Float[Array, ""]:
    """From the later part of the window, by when the step size has followed the metric."""
    xp = namespace(lagging)
    logs = _mean_log_step_sizes(window, xp.maximum(1, window.steps * 2 // 3))
    return xp.exp((history.mean(logs, ~lagging) + history.median(logs, ~lagging)) / 2)


def _careful_target(misfit: Array, variance: Array, size: int) -> Float[Array, ""]:
    """The acceptance rate to aim for: 0.8 for a Gaussian, and more where curvature varies.

    In low dimension 0.8 puts the step near the edge of stability, where a mild change of curvature
    diverges; in high dimension the summed energy error keeps it well below. A funnel, whose
    log-density has a far larger `variance` than a Gaussian's, is not cured by much smaller steps:
    they would only hide the divergences that report it.
    """
    xp = namespace(misfit)

    def ramp(x: Any, start: float, end: float, before: Any, after: Any) -> Array:
        return before + (after - before) * xp.minimum(xp.maximum((x - start) / (end - start), 0), 1)

    ceiling = ramp(np.log10(size).item(), 1.3, 2.5, 0.94, 0.85)
    return ramp(misfit, 1.02, 1.06, 0.8, ramp(variance / (1 + size / 2), 1.8, 2.5, ceiling, 0.85))


def _own_metric(states: Any, seen: History, chain: int, pooled: Metric) -> Metric:
    """For a lagging chain: the pooled metric, unless its own past predicts its present better."""
    scale, room = precise(states.tuning.metric.scale[chain]), _room(states)
    own, length = take(seen, slice(chain, chain + 1)), seen.point.shape[1]
    late = np.arange(length)[None] >= length // 2
    earlier, later = (
        Metric(geometry.scales(history.rows(own, ~late), scale)),
        history.rows(own, late),
    )
    if seen.gradient is not None and geometry.misfit(pooled, later) < geometry.misfit(
        earlier, later
    ):
        return pooled
    return geometry.estimate(later, scale, room, len(scale) <= geometry.DENSE_UP_TO)
