"""Move many particles with one kernel, tuned from the particles themselves.

The particles are the chains of an `Adaptation`, whose windows are one step long. They share each
metric, so it is taken out of their states and passed beside them.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbayes.adaptation import schedule
from jaxbayes.adaptation.contract import Window, keep_tuning, map_tuned, observe, tuned_parts
from jaxbayes.adaptation.tuning import (
    Tuning,
    for_each,
    shared_metrics,
    with_metrics,
    without_metrics,
)
from jaxbayes.core.compile import Program
from jaxbayes.core.keys import pack_keys, unpack_keys
from jaxbayes.core.trees import Array, PyTree, count_of, take, to_host
from jaxbayes.kernels import Kernel
from jaxbayes.target import Target

MakeTarget = Callable[[PyTree], Target]


def _map(function: Callable[..., Any], most: int, *items: PyTree) -> Any:
    """`vmap` over at most `most` items at once. Batches that divide evenly compile once."""
    count = count_of(items)
    if count <= most:
        return jax.vmap(function)(*items)
    size = next(size for size in range(most, 0, -1) if count % size == 0)
    return jax.lax.map(lambda item: function(*item), items, batch_size=size)


def _init(
    kernel: Kernel, make_target: MakeTarget, batch: int, positions: PyTree, args: PyTree
) -> tuple[PyTree, PyTree]:
    def one(position: PyTree) -> Any:
        state = pack_keys(kernel.init(make_target(args), position))
        state = map_tuned(lambda p: p._replace(adaptation=p.adaptation.for_particles()), state)
        tunings = [part.tuning for part in tuned_parts(state)]
        metrics = [tuning.metric if isinstance(tuning, Tuning) else None for tuning in tunings]
        return without_metrics(state, metrics), metrics

    states, metrics = _map(one, batch, positions)
    return states, take(metrics, 0)


def _step(
    kernel: Kernel,
    make_target: MakeTarget,
    batch: int,
    seed: Array,
    states: PyTree,
    metrics: PyTree,
    args: PyTree,
) -> tuple[PyTree, list[PyTree]]:
    def one(key: Array, state: PyTree) -> Any:
        state, _ = kernel.step(key, make_target(args), unpack_keys(with_metrics(state, metrics)))
        return pack_keys(without_metrics(state, metrics)), observe(state)

    return _map(one, batch, jax.random.split(jax.random.key(seed), count_of(states)), states)


class Population:
    """Particles under a target, `make_target(args)`, that changes from time to time."""

    def __init__(
        self, kernel: Kernel, make_target: MakeTarget, batch: int, generator: np.random.Generator
    ) -> None:
        self._init = Program(_init, kernel, make_target, batch)
        self._step = Program(_step, kernel, make_target, batch)
        self._generator, self._steps = generator, 0
        self._states: PyTree = None

    def restart(self, positions: PyTree, args: PyTree) -> None:
        """Put the particles at `positions`, under a new target."""
        states, metrics = to_host(self._init(positions, args))
        states = with_metrics(states, for_each(metrics, count_of(positions)))
        states = states if self._states is None else keep_tuning(states, self._states)
        self._args, self._states = args, schedule.begin(states)

    def step(self) -> PyTree:
        """Move every particle once, and return the positions."""
        seed = self._generator.integers(2**32, dtype=np.uint32)
        metrics = shared_metrics(self._states, always=True)
        states = without_metrics(self._states, metrics)
        states, seen = to_host(self._step(seed, states, metrics, self._args))
        states = with_metrics(states, for_each(metrics, count_of(states)))
        self._steps += 1
        seen = jax.tree.map(lambda leaf: leaf[:, None], seen)
        self._states = schedule.update(states, Window(seen, np.ones(1, bool), 1, self._steps, 1))
        return states.position
