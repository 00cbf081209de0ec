"""What the host loop needs of the compiled program that runs some chains."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.adaptation.contract import tuned_parts
from jaxbayes.core import batches
from jaxbayes.core.backend import float_dtype
from jaxbayes.core.compile import Program, Traced, trace
from jaxbayes.core.keys import ON_THE_HOST
from jaxbayes.core.native import Executable
from jaxbayes.core.placement import Placement
from jaxbayes.core.trees import Array, PyTree, set_row, to_host, varying_like, zeros
from jaxbayes.kernels.statistics import merge_infos
from jaxbayes.target import Layout, Target, checks
from jaxbayes.target.density import LogDensity

DENSITY_ERRORS = jax.errors.JaxRuntimeError, ValueError
"""What a compiled density raises when a callback or a solver in it gives up."""
_KEPT_AT_ONCE = 256


def _no_density(*_: Any) -> Any:
    raise ValueError("This kernel needs a logdensity, and none was given.")


@dataclass(frozen=True)
class Job:
    """What some chains sample, where they run, and what they keep."""

    position: PyTree
    """One point, as NumPy arrays."""
    placement: Placement
    data: PyTree
    """On the devices."""
    logdensity: LogDensity | None
    """None for a kernel that needs only the data."""
    supports: PyTree = None
    keep: Callable[[PyTree], PyTree] | None = None
    """What a draw records, from the position; by default all of it."""
    keep_state: Callable[[Any], PyTree] | None = None
    """In place of `keep`, for a model that records more than its position."""
    tuned: bool = True

    def target(self, data: PyTree) -> Target:
        """What kernels get as their density. However often they call it, it is traced once."""
        return Target(self._traced_value, data, self.supports)

    @functools.cached_property
    def layout(self) -> Layout:
        """For a job whose parameters are all continuous."""
        return Layout.of(self.position, self.supports)

    @functools.cached_property
    def _traced_value(self) -> Program:
        return Program(checks.scalar_value, self.logdensity or _no_density)


class Records(NamedTuple):
    """What a stretch of a run leaves behind. Leaves have leading axes (chains, draws)."""

    kept: PyTree
    stats: dict[str, np.ndarray]
    seen: list[PyTree]
    """For warm-up: what each tuned part observed."""


def join(parts: list[Records]) -> Records:
    """Consecutive records as one."""
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *x: np.concatenate(x, 1), *parts)


class ChainProgram(abc.ABC):
    """Runs a job's chains in chunks. States are NumPy arrays that lead with an axis of chains.

    A step's randomness depends only on its chain's seed and its number, so the draws do not depend
    on how a run is cut into chunks.
    """

    capacity: int
    """The draws that one compiled call can return."""
    executable: Executable

    def __init__(self, job: Job) -> None:
        self.job, self.placement = job, job.placement

    @abc.abstractmethod
    def evaluate(self, position: PyTree) -> Array:
        """The log-density that the chains follow, at one position."""

    @abc.abstractmethod
    def start(self, positions: PyTree) -> PyTree:
        """The state at each of these positions."""

    @abc.abstractmethod
    def positions(self, states: PyTree) -> PyTree:
        """The inverse of `start`."""

    @abc.abstractmethod
    def prepare(self, states: PyTree) -> Records:
        """Lower `executable` for states like these, and return the shapes of one draw's record."""

    @abc.abstractmethod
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
        """Take `rows` draws, `thin` steps apart, from step `first` on.

        While `warming`, the records hold what was `seen`, and otherwise what is `kept`.
        """

    def states_at(self, points: np.ndarray) -> PyTree:
        """The states whose flat `point`s are these, for a kernel that has such."""
        positions = self.job.layout.unflatten(points)[0]
        return self.start(jax.tree.map(lambda leaf: leaf.astype(float_dtype()), positions))

    def value_and_gradient(self, point: np.ndarray) -> tuple[Array, Array]:
        """What the state at one such point holds, for a kernel that follows the gradient."""
        part = tuned_parts(self.states_at(point[None]))[0]
        return part.logdensity[0], part.gradient[0]

    def probe(self, point: np.ndarray) -> tuple[Array, Array]:
        """The same far from the chains, where a solver in the user's density may give up."""
        try:
            return self.value_and_gradient(point)
        except DENSITY_ERRORS:
            return np.nan, np.full_like(point, np.nan)

    def probe_gradients(self, points: np.ndarray) -> np.ndarray:
        """The gradient that `probe` gives at each row."""
        return np.array([self.probe(point)[1] for point in points])

    def compile_ahead(self) -> None:  # noqa: B027
        """Begin to compile `executable` in the background, if it is lowered before `prepare`."""

    def use(self, coordinates: Any) -> None:  # noqa: B027
        """For a program whose coordinates change in warm-up: those that its states are in."""

    def replace_data(self, data: PyTree) -> None:
        """Go on with other data of the same shapes."""
        self.job = dataclasses.replace(self.job, data=data)

    @functools.cached_property
    def _keep(self) -> Program | None:
        return Program(self.job.keep) if self.job.keep else None

    def kept(self, positions: PyTree) -> PyTree:
        """The job's `keep` of (chains, draws) positions, in batches of one size to compile once."""
        if not self._keep:
            return positions
        leading = jax.tree.leaves(positions)[0].shape[:2]
        if leading[1]:
            kept = batches.map_draws(self._keep, batches.pooled(positions), size=_KEPT_AT_ONCE)
            return jax.tree.map(lambda x: x.reshape(leading + x.shape[1:]), kept)
        shapes = self._keep.eval_shape(self.job.position)
        return jax.tree.map(lambda x: np.empty(leading + x.shape, x.dtype), shapes)

    def room_for(self, row_bytes: int) -> int:
        """The rows in a chain's buffer, which every call returns whole."""
        return min(2**20, 2**24 // self.placement.chains) // row_bytes

    def traced(self, function: Callable[..., Any], *args: Any) -> Traced:
        """`function(data, *args)`, ready to be an argument of a program."""
        # Without its sharding, the trace also serves inside `shard_map`.
        data = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.job.data)
        with checks.hints():
            traced = trace(function, data, *args)
        if any(isinstance(constant, jax.core.Tracer) for constant in traced.constants):
            raise TypeError(ON_THE_HOST)
        return self.placement.share(traced)

    def set_up(self, function: Callable[..., Any], example: PyTree) -> Callable[[PyTree], PyTree]:
        """`function(data, argument)` for the host to call a few times, with one like `example`."""
        traced, data = self.traced(function, example), self.job.data
        executable = self.placement.lower_once(Traced.__call__, traced, data, example)
        return lambda argument: to_host(executable(traced, self.job.data, argument))


def record_steps(
    step: Callable[[Any, Array], tuple[Any, Any]],
    record: Callable[[Any, Any], PyTree],
    state: Any,
    first: Any,
    rows: Any,
    thin: Any,
    capacity: int,
) -> tuple[Any, PyTree]:
    """One chain's loop: `rows` records, `thin` steps apart, from step number `first` on."""
    first, rows, thin = (jnp.asarray(x, np.uint32) for x in (first, rows, thin))
    info = jax.eval_shape(step, state, first)[1]

    def one_step(number: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        moved, info = step(carry[0], number)
        return varying_like((moved, merge_infos(carry[1], info)), state)

    def one_row(row: Array, carry: tuple[Any, PyTree]) -> tuple[Any, PyTree]:
        start, nothing = first + row * thin, varying_like(zeros(info), state)
        moved, merged = lax.fori_loop(start, start + thin, one_step, (carry[0], nothing))
        values = record(moved, merged)
        return moved, jax.tree.map(lambda rows, new: set_row(rows, row, new), carry[1], values)

    buffers = zeros(jax.eval_shape(record, state, info), capacity)
    return lax.fori_loop(np.uint32(0), rows, one_row, varying_like((state, buffers), state))
