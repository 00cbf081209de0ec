"""Evaluate a function over many draws in bounded memory, compiling it once.

A host loop runs over batches of one size, chosen from the widest array that the function makes.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxbayes.target.identity import ProgramCache
from jaxbayes.target.trees import Array, PyTree

_BUDGET = 2**22  # elements in a batch's widest array
_PROGRAMS = ProgramCache(32)


class Program:
    """A jitted function. As a fixed argument of another program, it is known by its identity."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._jitted = jax.jit(function)
        self.eval_shape, self.trace = self._jitted.eval_shape, self._jitted.trace

    def __call__(self, *args: Any) -> Any:
        return self._jitted(*args)


def compiled(function: Callable[..., Any], *static: Any) -> Program:
    """`jit` with fixed leading arguments, reused until anything that they reach has changed."""
    identity = (function, *static)

    def traced(*args: Any) -> Any:
        # Tracing may change what a function reaches, such as a counter, so file it again after.
        with _PROGRAMS.entry(identity):
            return function(*static, *args)

    with _PROGRAMS.entry(identity) as entry:
        if not entry:
            entry["program"] = Program(traced)
        return entry["program"]


def _widest(jaxpr: Any) -> int:
    widest = 1
    for equation in jaxpr.eqns:
        sizes = [math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars]
        widest = max([widest, *sizes, *map(_widest, core.jaxprs_in_params(equation.params))])
    return widest


def batch_size(program: Any, *args: Any) -> int:
    """How many calls of the jitted `program` fit in memory at once."""
    return max(1, _BUDGET // _widest(program.trace(*args).jaxpr.jaxpr))


def even_size(count: int, most: int) -> int:
    """The batch size, at most `most`, that covers `count` items with the least padding."""
    return -(-count // -(-count // most))


def fold(
    combine: Callable[[Array, Array], Array], reduce: Callable[..., Array], values: Array
) -> Array:
    """`reduce(values, 0)`. Over a few long rows XLA's CPU reduction is slower than `combine`."""
    return functools.reduce(combine, values) if len(values) <= 16 else reduce(values, 0)


def count_of(items: PyTree) -> int:
    """The length of the leading axis."""
    return len(jax.tree.leaves(items)[0])


def take(items: PyTree, index: Any) -> PyTree:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], items)


def pooled(draws: PyTree, axes: int = 2) -> PyTree:
    """NumPy leaves with their first `axes` axes, (chains, draws) as a rule, merged into one."""
    return jax.tree.map(
        lambda x: np.reshape(np.asarray(x), (math.prod(x.shape[:axes]), *x.shape[axes:])), draws
    )


def one_chain(items: PyTree) -> PyTree:
    """Independent draws with the leading axes of a fit."""
    return take(items, None)


def padded_ranges(start: int, stop: int, size: int) -> Iterator[tuple[np.ndarray, int]]:
    """Indices in batches of exactly `size`, each with the number of them that are not padding."""
    for first in range(start, stop, size):
        yield np.minimum(np.arange(first, first + size), stop - 1), min(size, stop - first)


def _vectorised(program: Any, batch: PyTree, *args: Any) -> PyTree:
    return jax.vmap(lambda item: program(item, *args))(batch)


def map_draws(program: Any, items: PyTree, *args: Any, size: int | None = None) -> PyTree:
    """Stack `program(item, *args)` over the leading axis of `items`, as NumPy arrays.

    Calls with the same `size`, the most items in a batch, share one compiled program.
    """
    count, args = count_of(items), jax.device_put(args)
    first = take(items, 0)
    size = even_size(size or count, batch_size(program, first, *args))
    results = jax.tree.map(
        lambda x: np.empty((count, *x.shape), x.dtype), program.eval_shape(first, *args)
    )
    for index, real in padded_ranges(0, count, size):
        batch = compiled(_vectorised, program)(take(items, index), *args)
        for result, values in zip(jax.tree.leaves(results), jax.tree.leaves(batch), strict=True):
            result[index[0] : index[0] + real] = np.asarray(values)[:real]
    return results
