"""The compiled program that steps any kernel, for warm-up and for sampling alike.

Its lengths are run-time values, and step i of a chain always gets the same key, so neither the
draws nor the program depend on how a run is cut into chunks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.adaptation import warmup
from jaxbayes.adaptation.tuner import MOST_OWN_METRICS
from jaxbayes.kernels.continuous import ContinuousKernel, ContinuousState
from jaxbayes.kernels.metric import Metric
from jaxbayes.kernels.protocol import Kernel, merge_infos
from jaxbayes.run.memory import size_of
from jaxbayes.run.native import Program
from jaxbayes.run.placement import Placement, chain_of, to_host
from jaxbayes.target import Target
from jaxbayes.target.trees import Array, PyTree, plain_path, set_row


def buffer_bytes(chains: int) -> int:
    """The size of a chain's buffer, unless a single draw is larger. Every call returns it whole."""
    return min(2**20, 2**24 // chains)


def take_metric(states: ContinuousState) -> tuple[Metric | None, ContinuousState]:
    """Take out the metric that many chains share, so that it is one matrix product for them all."""
    if len(states.point) <= MOST_OWN_METRICS:
        return None, states
    return chain_of(states.tuning.metric, 0), with_metric(states, None)


def with_metric(state: ContinuousState, metric: Any) -> ContinuousState:
    """`state` with this metric."""
    return state._replace(tuning=state.tuning._replace(metric=metric))


class Records(NamedTuple):
    """What a stretch of a run leaves behind. Leaves have leading axes (chains, draws)."""

    kept: PyTree
    stats: dict[str, np.ndarray]
    seen: list[warmup.History]


def join(parts: list[Records]) -> Records:
    """Consecutive records as one."""
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *x: np.concatenate(x, 1), *parts)


@jax.tree_util.register_pytree_node_class
@dataclass
class _StoredKey:
    """A PRNG key in a state, as numbers that NumPy and a checkpoint can hold."""

    bits: Array
    implementation: Any

    def tree_flatten(self) -> tuple[tuple[Array], Any]:
        return (self.bits,), self.implementation

    @classmethod
    def tree_unflatten(cls, implementation: Any, leaves: tuple[Array]) -> "_StoredKey":
        return cls(leaves[0], implementation)


def pack(state: PyTree) -> PyTree:
    """A state with plain arrays for all its leaves."""

    def plain(leaf: Any) -> Any:
        leaf = jnp.asarray(leaf)
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return _StoredKey(jax.random.key_data(leaf), jax.random.key_impl(leaf))
        return leaf

    return jax.tree.map(plain, state)


def _unpack(state: PyTree) -> PyTree:
    def stored(node: Any) -> bool:
        return isinstance(node, _StoredKey)

    return jax.tree.map(
        lambda x: jax.random.wrap_key_data(x.bits, impl=x.implementation) if stored(x) else x,
        state,
        is_leaf=stored,
    )


def _statistics(info: PyTree) -> dict[str, Array]:
    """An info's leaves by name, such as `beta.acceptance`."""
    named = {}
    for path, leaf in jax.tree.flatten_with_path(info)[0]:
        keys = [k for k in path if k != jax.tree_util.GetAttrKey("parts")]
        named[".".join(map(str, plain_path(keys))) or "info"] = jnp.asarray(leaf)
    return named


class Stepper:
    """Runs chains of any kernel."""

    def __init__(
        self,
        kernel: Kernel,
        target: Callable[[PyTree], Target],
        keep: Callable[[Any], PyTree],
        placement: Placement,
        *,
        report_density: bool,
    ) -> None:
        self.placement = placement
        self._program: Any = None
        self._lone = isinstance(kernel, ContinuousKernel)

        @jax.jit
        def step(data: PyTree, state: PyTree, seed: Array, number: Array) -> tuple[PyTree, PyTree]:
            key = jax.random.fold_in(jax.random.wrap_key_data(seed, dtype="threefry2x32"), number)
            result = kernel.step(key, target(data), _unpack(state))
            if not isinstance(result, tuple) or len(result) != 2 or hasattr(result, "position"):
                raise TypeError("A kernel's step must return a pair: (state, info).")
            return pack(result[0]), _statistics(result[1])

        @jax.jit
        def record(data: PyTree, state: PyTree, stats: dict[str, Array]) -> Records:
            if report_density and "logdensity" not in stats:
                stats = stats | {"logdensity": target(data).inside(_unpack(state).position)}
            return Records(pack(keep(_unpack(state))), stats, warmup.observe(state))

        self._step, self._record = step, record

    def example(self, data: PyTree, states: PyTree) -> Records:
        """The shapes of one draw's record. It traces, and compiles nothing."""
        if not hasattr(self, "_example"):
            state = chain_of(states, 0)
            stats = self._step.eval_shape(data, state, np.zeros(2, np.uint32), np.uint32(0))[1]
            self._stats, self._example = stats, self._record.eval_shape(data, state, stats)
            room = buffer_bytes(self.placement.chains)
            self.capacity = int(np.clip(room // size_of(self._example), 1, 256))
        return self._example

    def chunk(self, shared: PyTree, own: PyTree) -> tuple[PyTree, Records]:
        """One chain's program: `rows` draws, `thin` steps apart, from step `first` on."""
        (data, metric, first, rows, thin), (state, seed) = shared, own

        def whole(state: PyTree) -> PyTree:
            return state if metric is None else with_metric(state, metric)

        def zeros(shapes: PyTree, *leading: int) -> PyTree:
            return jax.tree.map(lambda x: jnp.zeros((*leading, *x.shape), x.dtype), shapes)

        def draw(row: Array, carry: tuple[PyTree, Records]) -> tuple[PyTree, Records]:
            def step(number: Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
                state, stats = self._step(data, whole(carry[0]), seed, number)
                state = state if metric is None else with_metric(state, None)
                return state, merge_infos(carry[1], stats)

            start = first + row * thin
            state, stats = lax.fori_loop(start, start + thin, step, (carry[0], zeros(self._stats)))
            return state, jax.tree.map(
                lambda buffer, value: set_row(buffer, row, value),
                carry[1],
                self._record(data, whole(state), stats),
            )

        return lax.fori_loop(np.uint32(0), rows, draw, (state, zeros(self._example, self.capacity)))

    def lower(self, data: PyTree, states: PyTree) -> Program:
        """The program, which is traced only the first time."""
        if self._program is None:
            self.example(data, states)
            chunk = jax.vmap(self.chunk, (None, 0)) if self.placement.batched else self.chunk
            seeds = np.zeros((self.placement.chains, 2), np.uint32)
            metric, states = take_metric(states) if self._lone else (None, states)
            shared = (data, metric, *np.zeros(3, np.uint32))
            self._program = self.placement.lower(chunk, shared, (states, seeds))
        return self._program

    def advance(
        self,
        data: PyTree,
        states: PyTree,
        seeds: np.ndarray,
        first: int,
        rows: int,
        thin: int,
        *,
        brief: bool,
        warming: bool,
    ) -> tuple[PyTree, Records]:
        """Take `rows` draws, `thin` steps apart, from step `first` on.

        Warm-up gets what was `seen`, and sampling what is `kept`.
        """
        metric, own = take_metric(states) if self._lone else (None, states)
        counts = [min(self.capacity, rows - done) for done in range(0, rows, self.capacity)]
        parts: list[Records] = []
        for number, count in enumerate(counts):
            start = first + number * self.capacity * thin
            shared = (data, metric, *np.array([start, count, thin], np.uint32))
            own, records = self.placement.call(self._program, shared, (own, seeds), brief=brief)
            parts[-1:] = to_host(parts[-1:])  # The device is at work on the next part meanwhile.
            parts.append(records._replace(kept=None) if warming else records._replace(seen=[]))
        own, parts = to_host((own, parts))
        parts[-1] = jax.tree.map(lambda leaf: leaf[:, : counts[-1]], parts[-1])
        return own if metric is None else with_metric(own, states.tuning.metric), join(parts)
