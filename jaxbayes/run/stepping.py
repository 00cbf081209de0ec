"""The compiled program that steps any kernel, for warm-up and for sampling alike."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxbayes.adaptation.contract import observe
from jaxbayes.adaptation.tuning import for_each, shared_metrics, with_metrics, without_metrics
from jaxbayes.core.keys import pack_keys, unpack_keys
from jaxbayes.core.trees import Array, PyTree, count_of, size_of, stack, take, to_host
from jaxbayes.kernels.contract import Kernel
from jaxbayes.kernels.program import ChainProgram, Job, Records, join, record_steps
from jaxbayes.kernels.states import checked_state, checked_step
from jaxbayes.kernels.statistics import by_name


def _chunk(capacity: int, shared: PyTree, own: PyTree) -> tuple[PyTree, Records]:
    """One chain's draws. The lengths are run-time values, so one program serves them all."""
    (step, record, data, metrics, *lengths), (state, seed) = shared, own

    def one_step(state: PyTree, number: Array) -> tuple[PyTree, PyTree]:
        state, stats = step(data, with_metrics(state, metrics), seed, number)
        return without_metrics(state, metrics), stats

    def one_record(state: PyTree, stats: PyTree) -> Records:
        return record(data, with_metrics(state, metrics), stats)

    first, rows, thin = lengths
    return record_steps(one_step, one_record, state, first, rows, thin, capacity)


class Stepper(ChainProgram):
    """Runs chains of any kernel."""

    def __init__(self, kernel: Kernel, job: Job) -> None:
        super().__init__(job)
        self._kernel = kernel

    @functools.cached_property
    def _density(self) -> Callable[[PyTree], Array]:
        job = self.job
        return self.set_up(lambda data, position: job.target(data).inside(position), job.position)

    @functools.cached_property
    def _init(self) -> Callable[[PyTree], PyTree]:
        def init(data: PyTree, position: PyTree) -> PyTree:
            return pack_keys(checked_state(self._kernel.init(self.job.target(data), position)))

        return self.set_up(init, self.job.position)

    def evaluate(self, position: PyTree) -> Array:
        return self._density(position)

    def start(self, positions: PyTree) -> PyTree:
        return stack([self._init(take(positions, chain)) for chain in range(count_of(positions))])

    def positions(self, states: PyTree) -> PyTree:
        return states.position

    def prepare(self, states: PyTree) -> Records:
        job, state = self.job, take(states, 0)

        def step(data: PyTree, state: PyTree, seed: Array, number: Array) -> tuple[PyTree, PyTree]:
            key = jax.random.fold_in(jax.random.wrap_key_data(seed, dtype="threefry2x32"), number)
            state, info = checked_step(self._kernel.step(key, job.target(data), unpack_keys(state)))
            return pack_keys(state), by_name(info)

        def record(data: PyTree, state: PyTree, stats: dict[str, Array]) -> Records:
            whole = unpack_keys(state)
            if job.logdensity is not None and "logdensity" not in stats:
                stats = stats | {"logdensity": job.target(data).inside(whole.position)}
            kept = job.keep(whole.position) if job.keep else whole.position
            return Records(
                pack_keys(job.keep_state(whole) if job.keep_state else kept), stats, observe(state)
            )

        seeds = np.zeros((self.placement.chains, 2), np.uint32)
        stepped = self.traced(step, state, seeds[0], seeds[0, 0])
        self._traces = stepped, self.traced(record, state, stepped.results[1])
        example = self._traces[1].results
        self.capacity = int(np.clip(self.room_for(size_of(example)), 1, 256))
        metrics = shared_metrics(states)
        shared, own = self._shared(metrics, 0, 0, 0), (without_metrics(states, metrics), seeds)
        self.executable = self.placement.lower(_chunk, shared, own, self.capacity)
        return example

    def _shared(self, metrics: PyTree, *lengths: int) -> PyTree:
        return *self._traces, self.job.data, metrics, *np.array(lengths, np.uint32)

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
        metrics = shared_metrics(states)
        own = without_metrics(states, metrics)
        counts = [min(self.capacity, rows - done) for done in range(0, rows, self.capacity)]
        parts: list[Records] = []
        for number, count in enumerate(counts):
            shared = self._shared(metrics, first + number * self.capacity * thin, count, thin)
            own, records = self.placement.call(self.executable, shared, (own, seeds), brief=brief)
            parts[-1:] = to_host(parts[-1:])  # The device is at work on the next part meanwhile.
            parts.append(records._replace(kept=None) if warming else records._replace(seen=[]))
        own, parts = to_host((own, parts))
        parts[-1] = jax.tree.map(lambda leaf: leaf[:, : counts[-1]], parts[-1])
        return with_metrics(own, for_each(metrics, len(seeds))), join(parts)
