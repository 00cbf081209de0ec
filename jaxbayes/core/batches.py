"""Evaluate a function over many draws in bounded memory, compiling it once.

A host loop runs over batches of one size, chosen from the widest array that the function makes.
"""

import functools
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxbayes.core.compile import Program
from jaxbayes.core.jaxprs import equations
from jaxbayes.core.trees import Array, PyTree, count_of, size_of, take, to_device, to_host

BATCH_VALUES = 2**22
"""Elements in a batch's widest array: 16 MB in float32."""
_BLOCK_BYTES = 2**19


def batch_size(program: Program, *args: Any) -> int:
    """How many calls of `program` fit in memory at once."""
    made = [v for e in equations(program.trace(*args).computation.jaxpr) for v in e.outvars]
    return max(
        1, BATCH_VALUES // max([1, *(math.prod(getattr(v.aval, "shape", ())) for v in made)])
    )


def even_size(count: int, most: int) -> int:
    """The batch size, at most `most`, that covers `count` items with the least padding."""
    return -(-count // -(-count // most))


def fold(
    combine: Callable[[Array, Array], Array], reduce: Callable[..., Array], values: Array
) -> Array:
    """`reduce(values, 0)`. Over a few long rows XLA's CPU reduction is slower than `combine`."""
    return functools.reduce(combine, values) if len(values) <= 16 else reduce(values, 0)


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


def padded(items: PyTree, size: int) -> Iterator[tuple[PyTree, int]]:
    """Batches of exactly `size` items, each with the number of them that are not padding."""
    for index, real in padded_ranges(0, count_of(items), size):
        yield take(items, index), real


def map_batches(function: Callable[[PyTree], PyTree], items: PyTree, size: int) -> PyTree:
    """`function` of each batch of `size` items, joined again as NumPy arrays."""
    count, first, results = count_of(items), 0, None
    for batch, real in padded(items, size):
        values = to_host(function(batch))
        if not first:
            results = jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), values)
        for result, part in zip(jax.tree.leaves(results), jax.tree.leaves(values), strict=True):
            result[first : first + real] = part[:real]
        first += real
    return results


def map_blocks(function: Callable[[PyTree], PyTree], items: PyTree, least: int = 1) -> PyTree:
    """A NumPy `function` that treats all items alike, on threads and in blocks that stay in cache.

    A block has at `least` so many items.
    """
    count = count_of(items)
    size = max(least, count * _BLOCK_BYTES // size_of(items))
    if count <= size:
        return function(items)

    @np.errstate(**np.geterr())  # type: ignore[arg-type]
    def block(first: int) -> PyTree:
        return function(take(items, slice(first, first + size)))

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        parts = list(pool.map(block, range(0, count, size)))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def _vectorised(program: Program, batch: PyTree, *args: Any) -> PyTree:
    return jax.vmap(lambda item: program(item, *args))(batch)


def map_draws(program: Program, items: PyTree, *args: Any, size: int | None = None) -> PyTree:
    """Stack `program(item, *args)` over the leading axis of `items`, as NumPy arrays.

    Calls with the same `size`, the most items in a batch, share one compiled program.
    """
    args, vectorised = to_device(args), Program(_vectorised, program)
    size = even_size(size or count_of(items), batch_size(program, take(items, 0), *args))
    return map_batches(lambda batch: vectorised(batch, *args), items, size)
