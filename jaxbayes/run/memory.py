"""Refuse a run whose draws cannot fit in memory before it starts."""

import contextlib
import math
import os
from pathlib import Path

import jax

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


def require_room(one_draw: PyTree, chains: int, draws: int) -> None:
    """`one_draw` has the shapes and types of what is stored for a draw."""
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(one_draw))
    needed, limit = size * chains * draws, memory_limit()
    if needed > 0.9 * limit:
        raise TooManyDrawsError(
            f"{chains} chains × {draws} draws need {needed / 1e9:.3g} GB, and this machine has "
            f"{limit / 1e9:.3g} GB of memory. Take fewer draws with a larger thin, or store only "
            "the quantities that you need with keep."
        )
