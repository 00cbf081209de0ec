"""Check the user's start, and scatter the chains around it."""

from collections.abc import Callable

import jax
import numpy as np

from jaxbayes.run.placement import stack
from jaxbayes.target.supports import discrete, resolve
from jaxbayes.target.trees import PyTree

_RADIUS = 1.0  # in unconstrained coordinates
_TRIES = 12


def _moved(
    position: PyTree, supports: PyTree, generator: np.random.Generator, size: float
) -> PyTree:
    leaves, structure = jax.tree.flatten(position)
    moved = []
    for leaf, support in zip(leaves, resolve(position, supports), strict=True):
        value = leaf
        if support != discrete:
            free = support.unconstrain(leaf.astype(float))
            free = np.asarray(free + size * generator.uniform(-1, 1, np.shape(free)))
            value = np.asarray(support.constrain(free)[0], leaf.dtype)
        moved.append(value if np.all(support.contains(value)) else leaf)
    return jax.tree.unflatten(structure, moved)


def scatter(
    words: list[int],
    position: PyTree,
    supports: PyTree,
    count: int,
    usable: Callable[[PyTree], bool],
) -> PyTree:
    """`count` starts, in opposite pairs so that chains fall on both sides of a ridge.

    A start that is not `usable` is drawn again nearer to `position`, which is known to be.
    """
    starts = []
    for number in range(count):
        start = position
        for attempt in range(_TRIES):
            generator = np.random.default_rng([*words, number // 2, attempt])
            size = _RADIUS * (-1) ** number * 0.5**attempt
            with np.errstate(all="ignore"):
                candidate = _moved(position, supports, generator, size)
            if usable(candidate):
                start = candidate
                break
        starts.append(start)
    return stack(starts)
