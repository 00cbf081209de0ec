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
from jaxbayes.core.backend import float_dtype
from jaxbayes.core.trees import Array, PyTree, count_of, take
from jaxbayes.kernels.program import ChainProgram, Job, Records
from jaxbayes.run.loop import Loop, Moment
from jaxbayes.target import Target, checks

_SHORTEST_WARMUP = 50
_FITS = (15, 35, 80, 200, 500)
"""The steps after which the map is fitted. Before the first, the chains are still on their way."""
SETTLES_AFTER = _FITS[2]
"""Earlier draws have seen too little of the scales' range."""
_VALUES_AT_ONCE = 2**18
_forward = jax.jit(Coordinates.forward)  # It holds no code of the user's, so one trace serves.


def _probes(program: ChainProgram) -> Probes:
    return Probes(lambda point: program.probe(point)[1], program.job.layout)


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
        points, log_jacobian = self._coordinates.forward(z.astype(float))
        positions, more = self._layout.unflatten(points)
        return jax.tree.map(lambda leaf: leaf.astype(z.dtype), positions), log_jacobian + more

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
        elapsed = warmup.elapsed + seen[0].point.shape[1]
        if warmup.closing or not any(warmup.elapsed < step <= elapsed for step in _FITS):
            return moment, seen
        recent = warmup.joined(seen)[0]
        length = recent.point.shape[1]
        arrived = history.arrivals(Window(recent, np.ones(length, bool), length, elapsed, 0))
        if not arrived.any():
            return moment, seen
        probes, rows = _probes(self._plain), recent.point[arrived]
        rows = rows[:: 1 + len(rows) // max(32, 16 * _VALUES_AT_ONCE // rows.shape[1])]
        new = fitted(old, probes, old.forward(rows.astype(float))[0]) or old
        moved = _carried(recent, old, new)
        if warmup.elapsed >= _FITS[0]:
            as_written = _carried(recent, old, neutral := old.neutral())
            if not _fits_better(moved, as_written, arrived):
                new, moved = neutral, as_written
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
        earlier, seen = (
            [_carried(x, old, new) for x in each] for each in (warmup.history or [], seen)
        )
        warmup = warmup._replace(history=earlier or None)
        return moment._replace(states=states, warmup=warmup, coordinates=new), seen


def _carried(seen: History, old: Coordinates, new: Coordinates) -> History:
    """The same steps in other coordinates."""
    assert seen.gradient is not None
    size = seen.point.shape[-1]
    given = seen.point.reshape(-1, size), seen.gradient.reshape(-1, size), seen.logdensity.ravel()
    found, step = [np.empty_like(x) for x in given], max(1, _VALUES_AT_ONCE // size)
    for first in range(0, count_of(given), step):
        z, gradient, values = (x[first : first + step].astype(float) for x in given)
        points, log_jacobian = old.forward(z)
        gradient, z = old.gradient(z, gradient, of_sampler=False), new.inverse(points)
        values += new.forward(z)[1] - log_jacobian
        results = z, new.gradient(z, gradient, of_sampler=True), values
        for whole, piece in zip(found, results, strict=True):
            whole[first : first + step] = piece
    point, gradient = (x.reshape(seen.point.shape) for x in found[:2])
    return History(point, gradient, found[2].reshape(seen.logdensity.shape), seen.step_size)


def _fits_better(one: History, other: History, arrived: np.ndarray) -> bool:
    return _misfit(one, arrived) < _misfit(other, arrived)


def _misfit(seen: History, arrived: np.ndarray) -> float:
    """How far from normal the later steps look under the metric of the earlier ones."""
    (chains, length, size), late = seen.point.shape, np.arange(arrived.shape[1])
    late = late >= 2 * length // 3
    room = geometry.most_directions(size, chains)
    metric = geometry.estimate(history.rows(seen, arrived & ~late), np.ones(size), room)
    return float(geometry.misfit(metric, history.rows(seen, arrived & late)))
