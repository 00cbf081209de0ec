"""Chains that move in coordinates fitted to a hierarchy, and report in the user's."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxbayes.adaptation import geometry, history
from jaxbayes.adaptation.contract import Window, keep_tuning, map_tuned, retuned, tuned_parts
from jaxbayes.adaptation.hierarchy.coordinates import Coordinates
from jaxbayes.adaptation.hierarchy.fitting import fitted
from jaxbayes.adaptation.hierarchy.plan import plan
from jaxbayes.adaptation.hierarchy.probes import Probes
from jaxbayes.adaptation.history import History
from jaxbayes.adaptation.metric import Metric
from jaxbayes.adaptation.schedule import Warmup
from jaxbayes.core import batches
from jaxbayes.core.backend import float_dtype
from jaxbayes.core.trees import Array, PyTree, take
from jaxbayes.kernels.program import ChainProgram, Job, Records
from jaxbayes.run.loop import Loop, Moment
from jaxbayes.target import Target, checks

_SHORTEST_WARMUP = 50
_FITS = (15, 35, 80, 200, 500)
"""The steps after which the map is fitted. Before the first, the chains are still on their way."""
SETTLES_AFTER = _FITS[2]
"""Earlier draws have seen too little of the scales' range."""
_MOST_FITTED_VALUES = 2**22
_forward = jax.jit(Coordinates.forward)  # It holds no code of the user's, so one trace serves.


def _probes(program: ChainProgram) -> Probes:
    return Probes(program.probe_gradients, program.job.layout)


@np.errstate(all="ignore")
def find_hierarchy(
    program: ChainProgram, states: PyTree, warmup: Warmup
) -> tuple[Coordinates | None, int]:
    """Neutral coordinates for any hierarchy near the chains, and the gradients that it took."""
    if warmup.end < _SHORTEST_WARMUP or program.job.layout.size == 1:
        return None, 0
    probes = _probes(program)
    return plan(probes, tuned_parts(states)[0].point.mean(0, dtype=float)), probes.count


class Reparameterized(ChainProgram):
    """Runs a `plain` program's job on the sampler's vector, with the map's values as data."""

    def __init__(
        self, plain: ChainProgram, build: Callable[[Job], ChainProgram], coordinates: Coordinates
    ) -> None:
        super().__init__(job := plain.job)
        self._plain, self._layout = plain, job.layout
        self._coordinates = coordinates

        def logdensity(z: Array, arguments: tuple[PyTree, Coordinates]) -> Array:
            assert job.logdensity is not None
            point, log_jacobian = _forward(arguments[1], z)
            target = Target(functools.partial(checks.scalar_value, job.logdensity), arguments[0])
            return target.unconstrained(self._layout)(point) + log_jacobian

        z = self._vectors(take(job.position, None))[0]
        self._inner = build(Job(z, job.placement, self._data(), logdensity))
        self._inner.compile_ahead()

    def _data(self) -> PyTree:
        return self.job.data, self.placement.share(self._coordinates)

    def use(self, coordinates: Coordinates) -> None:
        if coordinates is not self._coordinates:
            self._coordinates = coordinates
            self._inner.replace_data(self._data())

    @np.errstate(all="ignore")
    def _vectors(self, positions: PyTree) -> np.ndarray:
        points = self._layout.flatten(jax.tree.map(lambda leaf: leaf.astype(float), positions))
        return self._coordinates.inverse(points).astype(float_dtype())

    @np.errstate(all="ignore")
    def _positions(self, z: np.ndarray) -> tuple[PyTree, np.ndarray]:
        """In the user's coordinates, with the log Jacobian of the whole way there."""

        def block(z: np.ndarray) -> tuple[PyTree, np.ndarray]:
            points, log_jacobian = self._coordinates.forward(z.astype(float))
            positions, more = self._layout.unflatten(points)
            return jax.tree.map(lambda leaf: leaf.astype(z.dtype), positions), log_jacobian + more

        return _for_each_step(block, z, z.shape[:-1])

    def evaluate(self, position: PyTree) -> Array:
        return self._plain.evaluate(position)

    def start(self, positions: PyTree) -> PyTree:
        return self._inner.start(self._vectors(positions))

    def states_at(self, points: np.ndarray) -> PyTree:
        return self._inner.states_at(points)

    def value_and_gradient(self, point: np.ndarray) -> tuple[Array, Array]:
        return self._inner.value_and_gradient(point)

    def positions(self, states: PyTree) -> PyTree:
        return self._positions(self._inner.positions(states))[0]

    def prepare(self, states: PyTree) -> Records:
        example = self._inner.prepare(states)
        self.capacity, self.executable = self._inner.capacity, self._inner.executable
        return example._replace(kept=take(self.kept(take(self.job.position, (None, None))), (0, 0)))

    def advance(
        self,
        states: PyTree,
        seeds: np.ndarray,
        first: int,
        rows: int,
        thin: int,
        *,
        brief: bool = False,
        warming: bool = False,
    ) -> tuple[PyTree, Records]:
        states, records = self._inner.advance(
            states, seeds, first, rows, thin, brief=brief, warming=warming
        )
        if records.kept is None:
            return states, records
        positions, log_jacobian = self._positions(records.kept)
        stats = {
            name: (x - log_jacobian).astype(x.dtype) if name.endswith("logdensity") else x
            for name, x in records.stats.items()
        }
        return states, Records(self.kept(positions), stats, records.seen)

    @np.errstate(all="ignore")
    def refit(
        self, loop: Loop, moment: Moment, seen: list[History]
    ) -> tuple[Moment, list[History]]:
        """Fit the map if that is due, and carry the chains and all that they have `seen` over."""
        warmup, old = moment.warmup, moment.coordinates
        elapsed = warmup.elapsed + (steps := seen[0].point.shape[1])
        if warmup.closing or not any(warmup.elapsed < step <= elapsed for step in _FITS):
            return moment, seen
        recent, *others = warmup.joined(seen)
        length = recent.point.shape[1]
        arrived = history.arrivals(Window(recent, np.ones(length, bool), length, elapsed, 0))
        if not arrived.any():
            return moment, seen
        probes, rows = _probes(self._plain), recent.point[arrived]
        rows = rows[:: 1 + len(rows) // max(32, _MOST_FITTED_VALUES // rows.shape[1])]
        new = fitted(old, probes, old.forward(rows.astype(float))[0]) or old
        moved = _to_sampler(users := _to_user(recent, old), new)
        if warmup.elapsed >= _FITS[0]:
            point, gradient = take(users[:2], (slice(None), slice(None), old.order))
            as_written = users._replace(point=point, gradient=gradient)
            if not _misfit(moved, arrived) < _misfit(as_written, arrived):
                new, moved = old.neutral(), as_written
        moment = moment._replace(warmup_gradients=moment.warmup_gradients + probes.count)

        points = old.forward(self._inner.positions(moment.states).astype(float))[0]
        self.use(new)
        states = self.states_at(new.inverse(points))
        if not all(np.isfinite(part.logdensity).all() for part in tuned_parts(states)):
            return moment, seen
        scale = geometry.scales(history.rows(moved, arrived), np.ones(points.shape[1]))
        metric = geometry.reshaped(Metric(scale), geometry.most_directions(*points.shape[::-1]))
        states = map_tuned(
            lambda part: retuned(part, part.tuning._replace(metric=metric)),
            keep_tuning(states, moment.states),
        )
        carried = [moved, *(_to_sampler(_to_user(other, old), new) for other in others)]
        carried = jax.tree.map(lambda new, old: new.astype(old.dtype, copy=False), carried, seen)
        earlier, seen = (take(carried, np.s_[:, part]) for part in np.s_[:-steps, -steps:])
        warmup = warmup._replace(history=earlier)
        return moment._replace(states=states, warmup=warmup, coordinates=new), seen


def _for_each_step(
    function: Callable[[PyTree], PyTree], steps: PyTree, leading: tuple[int, ...], least: int = 1
) -> PyTree:
    """`function`, which takes one leading axis, of arrays with these `leading` axes."""
    results = batches.map_blocks(function, batches.pooled(steps, len(leading)), least)
    return jax.tree.map(lambda leaf: leaf.reshape(leading + leaf.shape[1:]), results)


def _changed(seen: History, coordinates: Coordinates, change: Callable[..., tuple]) -> History:
    """The same steps in float64, after a `change` of (points, gradients, log-densities)."""

    def block(steps: tuple) -> tuple:
        return change(*(x.astype(float, copy=False) for x in steps))

    # Every block inverts the bases, which must not outweigh its other work.
    least = max(len(stage.basis) if stage.basis.ndim == 2 else 1 for stage in coordinates.stages)
    point, gradient, logdensity = _for_each_step(block, seen[:3], seen.logdensity.shape, least)
    return History(point, gradient, logdensity, seen.step_size)


def _to_user(seen: History, old: Coordinates) -> History:
    def change(z: Array, gradient: Array, logdensity: Array) -> tuple:
        points, log_jacobian = old.forward(z)
        return points, old.gradient(z, gradient, of_sampler=False), logdensity - log_jacobian

    return _changed(seen, old, change)


def _to_sampler(seen: History, new: Coordinates) -> History:
    def change(points: Array, gradient: Array, logdensity: Array) -> tuple:
        z = new.inverse(points)
        return z, new.gradient(z, gradient, of_sampler=True), logdensity + new.forward(z)[1]

    return _changed(seen, new, change)


def _misfit(seen: History, arrived: np.ndarray) -> float:
    """How far from normal the later steps look under the metric of the earlier ones."""
    (chains, length, size), late = seen.point.shape, np.arange(arrived.shape[1])
    late = late >= 2 * length // 3
    room = geometry.most_directions(size, chains)
    metric = geometry.estimate(history.rows(seen, arrived & ~late), np.ones(size), room)
    return float(geometry.misfit(metric, history.rows(seen, arrived & late)))
