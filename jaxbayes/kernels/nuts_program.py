"""The compiled program for NUTS on its own, which is kept as small as it can be.

It works on flat points only, so its states have no `position`, and draws are unpacked on the host.
A few chains get their random numbers from NumPy in blocks, which saves compiling a generator. Many
chains make theirs on the device, since the host would take longer than the sampling does.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbayes.adaptation import schedule
from jaxbayes.adaptation.contract import observe
from jaxbayes.adaptation.tuning import shared_metrics, with_metrics, without_metrics
from jaxbayes.core.backend import float_dtype
from jaxbayes.core.compile import Traced
from jaxbayes.core.placement import in_background
from jaxbayes.core.trees import Array, PyTree, count_of, stack, take, to_host
from jaxbayes.kernels.continuous import ContinuousKernel, ContinuousState
from jaxbayes.kernels.nuts_chain import Chain, Transitions
from jaxbayes.kernels.program import DENSITY_ERRORS, ChainProgram, Job, Records, join
from jaxbayes.kernels.statistics import thinned
from jaxbayes.kernels.trajectory import Draw, Noise
from jaxbayes.target import Target, checks

_MOST_KNOWN = 16
_MOST_ON_HOST = 32  # chains. Devices play no part, so that a run can go on with other ones.
_ACCELERATOR_ROOM = 16  # Chains wait for each other when buffers fill, so these are larger there.


@jax.jit
def _value_and_gradient(density: Traced, data: PyTree, point: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(density, 1)(data, point)


def _chunk(run: Callable[..., Any], shared: PyTree, own: PyTree) -> tuple[Array, Transitions]:
    """One chain's transitions `first` to `last` of a block of noise."""
    (density, data, metrics, first, last), (state, noise) = shared, own
    state = with_metrics(state, metrics)
    draw = Draw(state.point, state.gradient, state.logdensity, state.logdensity)
    chain = Chain(draw, state.tuning, state.adaptation, noise)
    return run(chain, functools.partial(_value_and_gradient, density, data), first, last)


def _seeded_chunk(capacity: int, shared: PyTree, own: PyTree) -> tuple[Array, Transitions]:
    """One chain's transitions from step `first` on, with noise that follows from its seed."""
    (*given, first, count), (state, seed) = shared, own

    def noise(step: Array) -> Noise:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, dtype="threefry2x32"), step)
        for_momentum, for_coins = jax.random.split(key)
        momentum = jax.random.normal(for_momentum, state.point.shape, state.point.dtype)
        return Noise(momentum, jax.random.key_data(for_coins))

    block = jax.vmap(noise)(first + np.arange(capacity, dtype=np.int32))
    return _chunk(Chain.ticking, (*given, np.int32(0), count), (state, block))


class NutsProgram(ChainProgram):
    """Runs chains of NUTS."""

    def __init__(self, kernel: ContinuousKernel, job: Job) -> None:
        super().__init__(job)
        self._kernel, self._layout = kernel, job.layout
        self._tuning = kernel.first_tuning(self._layout.size, float_dtype())
        self._known: dict[bytes, ContinuousState] = {}
        self._block: tuple[tuple[bytes, int], Noise] | None = None
        self._seeded = self.placement.chains > _MOST_ON_HOST
        times = _ACCELERATOR_ROOM if self._seeded and not self.placement.on_cpu else 1
        row_bytes = 4 * (3 * self._layout.size + 6)
        self.capacity = int(np.clip(self.room_for(-(-row_bytes // times)), 4, 512))

        def density(data: PyTree, point: Array) -> Array:
            assert job.logdensity is not None
            checked = functools.partial(checks.scalar_value, job.logdensity)
            return Target(checked, data).unconstrained(self._layout)(point)

        point = self._point(job.position)
        self._density = self.traced(density, point)
        self._probe = self.placement.lower_once(_value_and_gradient, self._density, job.data, point)
        # The sampler is traced while the check of the start compiles.
        in_background(self._probe.compile)
        states = stack([self._state(point, point.sum(), point)] * self.placement.chains)
        states = schedule.begin(states) if job.tuned else states
        seeds = np.zeros((self.placement.chains, 2), np.uint32)
        arguments = self._arguments(states, seeds, 0, 0)[0]
        if self._seeded:
            self.executable = self.placement.lower(_seeded_chunk, *arguments, self.capacity)
        else:
            run = Chain.ticking if self.placement.batched else Chain.nested
            self.executable = self.placement.lower(_chunk, *arguments, run)

    def compile_ahead(self) -> None:
        in_background(self.executable.compile)

    def _point(self, position: PyTree) -> np.ndarray:
        with np.errstate(all="ignore"):
            point = self._layout.flatten(jax.tree.map(lambda leaf: leaf.astype(float), position))
        return point.astype(float_dtype())

    def _unflatten(self, points: np.ndarray) -> tuple[PyTree, np.ndarray]:
        with np.errstate(all="ignore"):
            position, log_jacobian = self._layout.unflatten(points.astype(float, copy=False))
            narrow = jax.tree.map(lambda leaf: leaf.astype(points.dtype, copy=False), position)
        return narrow, log_jacobian

    def _state(self, point: Array, logdensity: Array, gradient: Array) -> ContinuousState:
        adaptation = self._kernel.adaptation
        return ContinuousState(None, point, logdensity, gradient, self._tuning, None, adaptation)

    def _start(self, position: PyTree) -> ContinuousState:
        """Starts are asked for several times over, so they are remembered."""
        if len(self._known) > _MOST_KNOWN:
            self._known.clear()
        if (
            key := b"".join(leaf.tobytes() for leaf in jax.tree.leaves(position))
        ) not in self._known:
            point = self._point(position)
            cached = to_host(self._probe(self._density, self.job.data, point))
            self._known[key] = self._state(point, *cached)
        return self._known[key]

    def evaluate(self, position: PyTree) -> Array:
        return self._start(position).logdensity

    def value_and_gradient(self, point: np.ndarray) -> tuple[Array, Array]:
        value, gradient = self._probe(self._density, self.job.data, point.astype(float_dtype()))
        return np.asarray(value), np.asarray(gradient)

    def probe_gradients(self, points: np.ndarray) -> np.ndarray:
        """All calls are queued before any is waited for, since waiting costs more than they do."""
        probe = functools.partial(self._probe, self._density, self.job.data)
        try:
            queued = [probe(point)[1] for point in points.astype(float_dtype())]
            return np.array([np.asarray(gradient) for gradient in queued])
        except DENSITY_ERRORS:
            return super().probe_gradients(points)

    def replace_data(self, data: PyTree) -> None:
        super().replace_data(data)
        self._known.clear()

    def start(self, positions: PyTree) -> ContinuousState:
        return stack([self._start(take(positions, chain)) for chain in range(count_of(positions))])

    def positions(self, states: ContinuousState) -> PyTree:
        return self._unflatten(states.point)[0]

    def prepare(self, states: ContinuousState) -> Records:
        rows = Transitions.filled((1, 1), states.point, np.full)
        kept, seen = (self._records(states, rows, 0, 1, warming) for warming in (False, True))
        return jax.tree.map(lambda leaf: leaf[0, 0, ...], kept._replace(seen=seen.seen))

    def _noise(self, seeds: np.ndarray, block: int) -> Noise:
        """A block's noise. The last is kept, since warm-up takes it in many short windows."""
        if self._block and self._block[0] == (seeds.tobytes(), block):
            return self._block[1]
        momentum = np.empty((len(seeds), self.capacity, self._layout.size), float_dtype())
        words = np.empty((len(seeds), self.capacity, 2), np.uint32)
        for chain, seed in enumerate(seeds):
            generator = np.random.Generator(np.random.SFC64([*seed.tolist(), block]))
            words[chain] = generator.integers(2**32, size=words.shape[1:], dtype=np.uint32)
            generator.standard_normal(dtype=momentum.dtype, out=momentum[chain])
        self._block = (seeds.tobytes(), block), Noise(momentum, words)
        return self._block[1]

    def _arguments(
        self, states: ContinuousState, seeds: np.ndarray, step: int, end: int
    ) -> tuple[tuple[PyTree, PyTree], slice]:
        """The (shared, own) arguments of the next call towards `end`, and the rows it writes."""
        block, low = (0, 0) if self._seeded else divmod(step, self.capacity)
        high = min(self.capacity, low + end - step)
        noise = seeds if self._seeded else self._noise(seeds, block)
        metrics = shared_metrics(states)
        span = np.array([step if self._seeded else low, high], np.int32)
        own = without_metrics(states, metrics), noise
        return ((self._density, self.job.data, metrics, *span), own), slice(low, high)

    def advance(
        self,
        states: ContinuousState,
        seeds: np.ndarray,
        first: int,
        rows: int,
        thin: int,
        *,
        brief: bool = False,
        warming: bool = False,
    ) -> tuple[ContinuousState, Records]:
        step, end, parts = first, first + rows * thin, []
        while step < end:
            arguments, used = self._arguments(states, seeds, step, end)
            step_size, buffers = to_host(
                self.placement.call(self.executable, *arguments, brief=brief)
            )
            written = take(buffers, (slice(None), used))
            states = states._replace(
                point=written.point[:, -1].copy(),
                gradient=written.gradient[:, -1].copy(),
                logdensity=written.logdensity[:, -1].copy(),
                tuning=states.tuning._replace(step_size=step_size),
            )
            parts.append(self._records(states, written, (first - step - 1) % thin, thin, warming))
            step += used.stop - used.start
        records = join(parts)
        return states, records._replace(stats=thinned(records.stats, thin))

    def _records(
        self, states: ContinuousState, rows: Transitions, skipped: int, thin: int, warming: bool
    ) -> Records:
        log_jacobian = np.zeros(rows.logdensity.shape)
        if warming:
            info = rows.info(log_jacobian)
            tuning = states.tuning._replace(step_size=info.step_size)
            seen = self._state(rows.point, rows.logdensity, rows.gradient)._replace(tuning=tuning)
            return Records(None, info._asdict(), observe(seen))
        kept, log_jacobian[:, skipped::thin] = self._unflatten(rows.point[:, skipped::thin])
        return Records(self.kept(kept), rows.info(log_jacobian)._asdict(), [])
