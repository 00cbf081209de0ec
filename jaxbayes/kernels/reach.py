"""Whether `categorical`'s values, 0 to n − 1, are the ones that the density gives mass to.

Many densities are finite beyond them only because they leave the range to the kernel. So a value
beyond counts only if the density shows that it knows its own range, by being zero somewhere else.
"""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxbayes.core.problems import Problem
from jaxbayes.core.trees import Array, PyTree, element_name, named_leaves
from jaxbayes.kernels.categorical import Categorical
from jaxbayes.kernels.contract import Kernel
from jaxbayes.kernels.gibbs import Gibbs, block_of
from jaxbayes.kernels.program import Job
from jaxbayes.target.checks import check_density

_FAR = 2**20
_NEGLIGIBLE = np.log(1e-3)
"""A value's chance, over that of the chain's own value."""
_MOST_ELEMENTS = 8


def _ranges(kernel: Kernel, places: PyTree) -> Iterator[tuple[int, int]]:
    """Each leaf that `categorical` moves, by its place among the leaves, with its range."""
    if isinstance(kernel, Categorical):
        yield from ((place, kernel.num_values) for place in jax.tree.leaves(places))
    elif isinstance(kernel, Gibbs):
        for block, part in kernel.blocks:
            yield from _ranges(part, block_of(places, block))
    else:
        for part in kernel.parts():
            yield from _ranges(part, places)


def _changed(position: PyTree, place: int, index: tuple[int, ...], value: int) -> PyTree:
    leaves, structure = jax.tree.flatten(position)
    leaves[place] = np.array(leaves[place])
    leaves[place][index] = value
    return jax.tree.unflatten(structure, leaves)


def _missed(density: Callable[[int], float], current: int, count: int) -> int | None:
    """A value just outside 0 to `count` − 1 that has mass."""
    for value, elsewhere in ((count, (-1, 0, _FAR)), (-1, (-_FAR,))):
        has_mass = density(value) > density(current) + _NEGLIGIBLE
        if has_mass and any(not density(other) > -np.inf for other in elsewhere):
            return value
    return None


def reach_problems(
    kernel: Kernel, job: Job, evaluate: Callable[[PyTree], Array], positions: list[PyTree]
) -> Iterator[Problem]:
    """What is wrong with the range of each `categorical`, as seen from these positions."""
    names = list(named_leaves(job.position))
    places = jax.tree.unflatten(jax.tree.structure(job.position), range(len(names)))

    def problems(position: PyTree, place: int, count: int) -> Iterator[Problem]:
        leaf = jax.tree.leaves(position)[place]
        opening = f"categorical({count}) draws 0 to {count - 1}"
        chosen = np.unique(np.linspace(0, leaf.size - 1, min(leaf.size, _MOST_ELEMENTS), dtype=int))
        for index in (tuple(map(int, np.unravel_index(n, leaf.shape))) for n in chosen):

            def density(value: int, index: tuple[int, ...] = index) -> float:
                return float(evaluate(_changed(position, place, index, value)))

            if (value := _missed(density, int(leaf[index]), count)) is not None:
                yield Problem(
                    "unreachable",
                    f'{opening}, but "{element_name(names[place], index)}" also has mass at '
                    f"{value}, so the draws are from a truncated posterior. Count its values from "
                    "0, and give categorical their full number.",
                )
            if position is positions[0] and not any(index) and np.isfinite(density(count - 1)):
                try:
                    assert job.logdensity is not None
                    last = _changed(position, place, index, count - 1)
                    check_density(job.logdensity, last, job.data)
                except ValueError as error:
                    yield Problem("index", f"{opening}, too many. {str(error).splitlines()[0]}")

    for place, count in dict(sorted(_ranges(kernel, places))).items():
        found = (problem for x in positions for problem in problems(x, place, count))
        if problem := next(found, None):
            yield problem
