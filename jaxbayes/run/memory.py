"""Keep a run's memory to what it stores, and refuse at once a run whose draws cannot fit."""

import contextlib
import math
import os
from pathlib import Path

from jaxbayes.core.trees import PyTree, size_of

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
    needed, limit = size_of(one_draw) * chains * draws, memory_limit()
    if needed > 0.9 * limit:
        raise TooManyDrawsError(
            f"{chains} chains × {draws} draws need {needed / 1e9:.3g} GB, and this machine has "
            f"{limit / 1e9:.3g} GB of memory. Take fewer draws with a larger thin, or store only "
            "the quantities that you need with keep."
        )
