"""Move many particles with one kernel, tuned from the particles themselves.

All particles share each kernel's tuning, so it is taken out of their states and passed beside
them. It changes only between steps, and by averages over the whole population.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.kernels import Kernel
from jaxbayes.kernels.continuous import ContinuousState, Tuning
from jaxbayes.kernels.metric import from_inverse_mass
from jaxbayes.montecarlo import batches
from jaxbayes.target import Target
from jaxbayes.target.trees import Array, PyTree

_LONGEST = 32  # leapfrog steps
_LARGEST_DENSE = 500

MakeTarget = Callable[[PyTree], Target]


def _is_tunable(node: Any) -> bool:
    return isinstance(node, ContinuousState)


def _tunables(state: PyTree) -> list[ContinuousState]:
    return [node for node in jax.tree.leaves(state, is_leaf=_is_tunable) if _is_tunable(node)]


def _with_tunings(state: PyTree, tunings: list[Any]) -> PyTree:
    rest = iter(tunings)
    return jax.tree.map(
        lambda node: node._replace(tuning=next(rest)) if _is_tunable(node) else node,
        state,
        is_leaf=_is_tunable,
    )


def _split_off_tunings(state: PyTree) -> tuple[PyTree, list[Tuning]]:
    tunings = [node.tuning for node in _tunables(state)]
    return _with_tunings(state, [None] * len(tunings)), tunings


def _map(function: Callable[..., Any], most: int, *items: PyTree) -> Any:
    """`vmap` over at most `most` items at once. Batches that divide evenly compile once."""
    count = batches.count_of(items)
    if count <= most:
        return jax.vmap(function)(*items)
    size = next(size for size in range(most, 0, -1) if count % size == 0)
    return jax.lax.map(lambda item: function(*item), items, batch_size=size)


def _init(
    kernel: Kernel, make_target: MakeTarget, batch: int, positions: PyTree, args: PyTree
) -> Any:
    def one(position: PyTree) -> Any:
        return _split_off_tunings(kernel.init(make_target(args), position))

    states, tunings = _map(one, batch, positions)
    return states, batches.take(tunings, 0)


def _step(
    kernel: Kernel,
    make_target: MakeTarget,
    batch: int,
    seed: Array,
    states: PyTree,
    tunings: list[Tuning],
    args: PyTree,
) -> tuple[PyTree, list[Array]]:
    """One step of each particle, and the mean of the log step sizes that they ask for next."""

    def one(key: Array, state: PyTree) -> Any:
        state, _ = kernel.step(key, make_target(args), _with_tunings(state, tunings))
        state, adapted = _split_off_tunings(state)
        return state, [jnp.log(tuning.step_size) for tuning in adapted]

    keys = jax.random.split(jax.random.key(seed), batches.count_of(states))
    states, asked = _map(one, batch, keys, states)
    return states, [jnp.nanmean(values) for values in asked]


def _from_spread(tuning: Tuning, points: np.ndarray) -> Tuning:
    """The tuning with the particles' covariance for a metric."""
    points = points[np.isfinite(points).all(1)].astype(float)
    count, size = points.shape
    # A floor keeps a coordinate mobile after resampling has left it one value.
    spread = points.var(0) + 1e-14 * points.mean(0) ** 2 + 1e-30
    if 1 < size <= min(_LARGEST_DENSE, count / 8):
        spread = np.cov(points.T, bias=True) * (1 - np.eye(size)) * (1 - 1e-9) + np.diag(spread)
    dtype = tuning.step_size.dtype
    tuning = tuning._replace(metric=from_inverse_mass(spread, size, dtype))
    if tuning.policy.target_acceptance is None:
        return tuning
    wanted = np.asarray(tuning.policy.target_acceptance, dtype)
    return tuning._replace(target_acceptance=wanted, gain=np.ones((), dtype))


class Population:
    """Particles under a target, `make_target(args)`, that changes from time to time."""

    def __init__(
        self, kernel: Kernel, make_target: MakeTarget, batch: int, generator: np.random.Generator
    ) -> None:
        self._init = batches.compiled(_init, kernel, make_target, batch)
        self._step = batches.compiled(_step, kernel, make_target, batch)
        self._generator = generator
        self._tunings: list[Tuning] = []

    def restart(self, positions: PyTree, args: PyTree) -> None:
        """Put the particles at `positions`, under a new target."""
        self._args = args
        self._states, first = self._init(positions, args)
        self._tunings = [
            _from_spread(tuning, np.asarray(node.point)) if tuning.policy.adapt else tuning
            for tuning, node in zip(
                self._tunings or jax.device_get(first), _tunables(self._states), strict=True
            )
        ]

    def step(self) -> PyTree:
        """Move every particle once, and return the positions."""
        for number, tuning in enumerate(self._tunings):
            if tuning.policy.adapt and tuning.policy.tune_length:
                half_period = min(_LONGEST, math.ceil(math.pi / float(tuning.step_size)))
                self._tunings[number] = tuning._replace(length=np.asarray(half_period, np.int32))
        seed = self._generator.integers(2**32, dtype=np.uint32)
        self._states, asked = self._step(seed, self._states, self._tunings, self._args)
        self._tunings = [
            t if t.gain is None else t._replace(step_size=np.asarray(np.exp(np.asarray(log_size))))
            for t, log_size in zip(self._tunings, asked, strict=True)
        ]
        return jax.device_get(self._states.position)
