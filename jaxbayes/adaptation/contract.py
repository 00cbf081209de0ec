"""What an adaptation is, and how warm-up finds the ones in a kernel's state.

A kernel is tuned by putting two fields in its state, which must be a `NamedTuple`: `tuning`, with
the values to be set, and `adaptation`, which sets them. Warm-up finds such states however deeply
they are nested, so no combinator or wrapper has to pass anything on, and tuning compiles nothing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jaxtyping import Bool

from jaxbayes.core.trees import Array, PyTree, namespace


class Window(NamedTuple):
    """The recent past of all chains. Under `warm_up` its numbers are traced."""

    seen: PyTree
    """What `observe` gave after each recent step, with leading axes (chains, length)."""
    recorded: Bool[Array, " length"]
    """False for padding, which comes first. Only `warm_up` pads, to keep one shape."""
    steps: Any
    """How many of the last steps are new since the previous call."""
    elapsed: Any
    """Steps of warm-up so far."""
    remaining: Any
    """Steps of warm-up still to come, at most."""

    def last(self, steps: Any) -> Bool[Array, " length"]:
        """True for the last `steps` recorded steps."""
        xp, length = namespace(self.recorded), len(self.recorded)
        return self.recorded & (xp.arange(length) >= length - steps)

    def mean(self, values: Array, steps: Any = None) -> Array:
        """The mean of (chains, length, ...) values over all chains, and the last `steps` steps."""
        used = self.recorded if steps is None else self.last(steps)
        used = used.reshape(1, -1, *[1] * (values.ndim - 2))
        return namespace(values, used).mean(values, (0, 1), where=used)


class Assessment(NamedTuple):
    """What a window says about the course of warm-up."""

    settled: bool = False
    """Further tuning would gain little."""
    sources: Any = None
    """For each chain, the chain whose state it should take; None to leave all as they are."""
    runaway: int = -1
    """A coordinate whose scale has grown without bound, if any."""
    deficits: Any = None
    """With `sources`, for each chain, how many nats less mass it had around it than the others."""
    lagging: bool = False
    """Some chains are at a far lower density than others."""
    ceiling: float = math.inf
    """A chain that climbs above this log-density has left the region that it was tuned for."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Adaptation:
    """How a kernel's `tuning` is set. This base class leaves it as it is.

    A subclass is a frozen dataclass of options. `init`, `update` and `finish` get the states of
    all chains, along a leading axis, and return their new tuning. They get NumPy arrays from
    `sample` and traced ones from `warm_up`, so write them with `jax.numpy` and fixed shapes.
    """

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def observe(self, state: Any) -> PyTree:
        """What to record of one chain after each step. With None, there are no windows."""
        return None

    def track(self, tuning: PyTree, signal: Any) -> PyTree:
        """One chain's tuning after one step. The kernel calls this, with a signal of its choice."""
        return tuning

    def init(self, states: Any) -> PyTree:
        """The tuning that warm-up starts with. Only here may its structure change."""
        return states.tuning

    def update(self, states: Any, window: Window) -> PyTree:
        """The tuning after a window. A value without the axis of chains goes to every chain."""
        return states.tuning

    def finish(self, states: Any, window: Window) -> PyTree:
        """The tuning once the updates are over, and after each of the two closing windows.

        The kernel must stop adapting when `window.remaining` is zero.
        """
        return states.tuning

    def assess(self, states: Any, before: PyTree, window: Window) -> Assessment:
        """Judge the chains, just after `update` has replaced the tuning `before`.

        Only the host calls this, with NumPy arrays.
        """
        return Assessment()

    def for_particles(self) -> "Adaptation":
        """What SMC uses, whose window is one step of many particles. It calls no `finish`."""
        return self


def is_tuned(node: Any) -> bool:
    """Whether this node of a state holds an adaptation."""
    return isinstance(node, tuple) and any(isinstance(x, Adaptation) for x in node[::-1])


def tuned_parts(state: PyTree) -> list[Any]:
    """The states within `state` that hold an adaptation."""
    if is_tuned(state):
        return [state]
    return [node for node in jax.tree.leaves(state, is_leaf=is_tuned) if is_tuned(node)]


def map_tuned(function: Callable[..., Any], state: PyTree, *each: list[Any]) -> PyTree:
    """`state` with every tuned part replaced by `function(part, *items)`, taking items in turn."""
    items = iter(zip(tuned_parts(state), *each, strict=True))
    return jax.tree.map(
        lambda node: function(*next(items)) if is_tuned(node) else node, state, is_leaf=is_tuned
    )


def observe(state: PyTree) -> list[PyTree]:
    """What warm-up records of one chain after a step."""
    return [part.adaptation.observe(part) for part in tuned_parts(state)]


def keep_tuning(new: PyTree, old: PyTree) -> PyTree:
    """`new`, with the tuning of `old`."""

    def keep(part: Any, earlier: Any) -> Any:
        return part._replace(tuning=earlier.tuning, adaptation=earlier.adaptation)

    return map_tuned(keep, new, tuned_parts(old))


def retuned(states: Any, tuning: PyTree) -> Any:
    """`states` with this tuning, in the shapes and types of the one that it replaces."""

    def like(old: Array, new: Array) -> Array:
        xp = namespace(old)
        new = xp.asarray(new, old.dtype)
        return new if new.shape == old.shape else xp.broadcast_to(new, old.shape)

    return states._replace(tuning=jax.tree.map(like, states.tuning, tuning))
