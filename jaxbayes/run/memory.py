"""Keep a run's memory to what it stores, and refuse at once a run whose draws cannot fit."""

import contextlib
import math
import os
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from jaxbayes.target.trees import PyTree

_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit() -> float:
    """This process's bytes of memory: the machine's or its container's. Infinite if unknown."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for name in _LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limits)


class TooManyDrawsError(MemoryError, ValueError):
    """A request that cannot fit in memory: a fault of the arguments, found before it happens."""


def size_of(tree: PyTree) -> int:
    """The bytes in a tree of arrays, or of their shapes and types. At least 1."""
    return max(1, sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree)))


def require_room(one_draw: PyTree, chains: int, draws: int) -> None:
    """`one_draw` has the shapes and types of what is stored for a draw."""
    needed, limit = size_of(one_draw) * chains * draws, memory_limit()
    if needed > 0.9 * limit:
        raise TooManyDrawsError(
            f"{chains} chains × {draws} draws need {needed / 1e9:.3g} GB, and this machine has "
            f"{limit / 1e9:.3g} GB of memory. Take fewer draws with a larger thin, or store only "
            "the quantities that you need with keep."
        )


class Keeper:
    """Applies the user's `keep` to host draws in batches of one size, so that it compiles once."""

    def __init__(self, keep: Callable[[PyTree], PyTree]) -> None:
        self._one = jax.jit(lambda position: keep(position))
        self._many = jax.jit(jax.vmap(self._one))

    def __call__(self, positions: PyTree) -> PyTree:
        """`positions` and the result lead with (chains, draws)."""
        chains, draws = jax.tree.leaves(positions)[0].shape[:2]
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), positions)
        shapes, count = self._one.eval_shape(one), chains * draws
        batch = int(np.clip(2**22 // size_of((one, shapes)), 1, 256))
        rows = jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), positions)
        kept = jax.tree.map(lambda x: np.empty((count, *x.shape), x.dtype), shapes)
        for first in range(0, count, batch):
            index = np.minimum(np.arange(first, first + batch), count - 1)
            values = self._many(jax.tree.map(lambda x, index=index: x[index], rows))
            for store, value in zip(*map(jax.tree.leaves, (kept, values)), strict=True):
                store[index] = value
        return jax.tree.map(lambda x: x.reshape(chains, draws, *x.shape[1:]), kept)
