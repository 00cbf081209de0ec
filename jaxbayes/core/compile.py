"""The one cache of compiled programs, in which a function is known by what it computes.

`jax.jit` knows a function by identity, so it goes on using the old value of a global or an array
that has changed, as happens in every notebook. Here each call of the library traces the user's
functions again, which takes a few milliseconds. Programs are kept under the jaxpr, and the arrays
that a function closes over are passed as arguments, so new values of them compile nothing.
"""

import dataclasses
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxbayes.core import jaxprs
from jaxbayes.core.backend import full_precision
from jaxbayes.core.trees import Array, PyTree

T = TypeVar("T")
MOST_KEPT = 128
"""Entries in the cache. A call of `sample` makes about five."""
_CACHE: OrderedDict[Hashable, Any] = OrderedDict()
_LOCK = threading.Lock()


def cached(key: Hashable, build: Callable[[], T]) -> T:
    """What `build` returned when `key` was last asked for, if that is recent."""
    with _LOCK:
        value = _CACHE.pop(key, None)
    value = build() if value is None else value
    with _LOCK:
        _CACHE[key] = value
        while len(_CACHE) > MOST_KEPT:
            _CACHE.popitem(last=False)
    return value


def signature(tree: PyTree) -> Hashable:
    """What a trace depends on, of its arguments and of JAX's settings."""
    leaves, structure = jax.tree.flatten(tree)
    types = tuple(x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x) for x in leaves)
    return structure, types, jax.enable_x64.value, jax.default_matmul_precision.value


class Computation:
    """A jaxpr whose first inputs are its constants. Equal jaxprs share one of these."""

    def __init__(self, jaxpr: Any, results: PyTree, key: Hashable) -> None:
        self.jaxpr, self.results, self.key = jaxpr, results, key
        self.run = jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr, []))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Traced:
    """A function for arguments of certain shapes. It is a pytree, so a program can take it."""

    constants: list[Array]
    computation: Computation = dataclasses.field(metadata={"static": True})

    @property
    def results(self) -> PyTree:
        """The shapes and types of what it returns."""
        return self.computation.results

    def same_as(self, other: "Traced") -> bool:
        """Whether both have the same operations, and constants of the same values."""
        ours, theirs = (list(map(jaxprs.digest, x.constants)) for x in (self, other))
        return self.computation.key == other.computation.key and ours == theirs

    def __call__(self, *args: Any) -> Any:
        leaves = self.computation.run(*self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.results), leaves)


def fresh_jaxpr(function: Callable[..., Any], *args: Any) -> tuple[Any, PyTree]:
    """The closed jaxpr of `function`, with its products in full precision, and its results."""
    with full_precision():
        # The lambda keeps JAX from answering out of its own cache.
        return jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)


def trace(function: Callable[..., Any], *args: Any) -> Traced:
    """What `function` computes now, for arguments like these."""
    closed, results = fresh_jaxpr(function, *args)
    jaxpr = closed.jaxpr
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    jaxpr = jaxpr.replace(constvars=[], invars=inputs, eqns=jaxprs.live_equations(jaxpr))
    # JAX reuses its float32 copy of a NumPy array, changed or not, while anything holds the copy.
    constants = [np.array(x) if isinstance(x, np.ndarray) else x for x in closed.consts]
    key = jaxprs.key_of(jaxpr), jax.tree.structure(results)
    return Traced(constants, cached(key, lambda: Computation(jaxpr, results, key)))


class Program:
    """`jit` of a function with fixed leading arguments, traced once for each shape of the rest.

    Make a new one in each call of the library, so that it sees what the user has changed since.
    """

    def __init__(self, function: Callable[..., Any], *fixed: Any) -> None:
        self._function = functools.partial(function, *fixed)
        self._traces: dict[Hashable, Traced] = {}

    def trace(self, *args: Any) -> Traced:
        with full_precision():  # So a call inside another trace has the same signature.
            key = signature(args)
        if key not in self._traces:
            traced = trace(self._function, *args)
            with jax.ensure_compile_time_eval():
                constants = [
                    jax.device_put(x) if isinstance(x, np.ndarray) else x for x in traced.constants
                ]
            self._traces[key] = Traced(constants, traced.computation)
        return self._traces[key]

    def eval_shape(self, *args: Any) -> PyTree:
        return self.trace(*args).results

    def __call__(self, *args: Any) -> Any:
        return self.trace(*args)(*args)
