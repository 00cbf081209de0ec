"""Check the user's start, and scatter the chains around it."""

from collections.abc import Callable

import jax
import numpy as np

from jaxbayes.adaptation.contract import tuned_parts
from jaxbayes.core.trees import Array, PyTree, named_leaves, namespace, stack, take, to_host
from jaxbayes.kernels.continuous import ContinuousState
from jaxbayes.kernels.program import ChainProgram
from jaxbayes.target import checks
from jaxbayes.target.supports import discrete, resolve

RADIUS = 1.0  # in unconstrained coordinates
TRIES = 12


def moved(
    position: PyTree, supports: PyTree, offsets: Callable[[tuple[int, ...]], Array]
) -> PyTree:
    """`position` with `offsets(shape)` added to each continuous leaf, in NumPy or in JAX."""
    leaves, structure = jax.tree.flatten(position)
    values = []
    for leaf, support in zip(leaves, resolve(position, supports), strict=True):
        value, xp = leaf, namespace(leaf)
        if support != discrete:
            free = support.unconstrain(leaf.astype(float))
            free = xp.asarray(free + offsets(np.shape(free)))
            value = xp.asarray(support.constrain(free)[0], leaf.dtype)
        values.append(xp.where(xp.all(support.contains(value)), value, leaf))
    return jax.tree.unflatten(structure, values)


def _uniform(generator: np.random.Generator, size: float) -> Callable[[tuple[int, ...]], Array]:
    return lambda shape: size * generator.uniform(-1, 1, shape)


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
        for attempt in range(TRIES):
            generator = np.random.default_rng([*words, number // 2, attempt])
            size = RADIUS * (-1) ** number * 0.5**attempt
            with np.errstate(all="ignore"):
                candidate = moved(position, supports, _uniform(generator, size))
            if usable(candidate):
                start = candidate
                break
        starts.append(start)
    return stack(starts)


def landmarks(position: PyTree, supports: PyTree) -> list[PyTree]:
    """Three points at which stored runs record their density, so they must stay where they are."""
    nearby = scatter([0], position, supports, 2, lambda position: True)
    return [position, take(nearby, 0), take(nearby, 1)]


def gradients(state: PyTree) -> list[Array]:
    """The gradients that a kernel's state holds."""
    return jax.tree.leaves(
        [p.gradient for p in tuned_parts(state) if isinstance(p, ContinuousState)]
    )


def _finite_gradients(program: ChainProgram, position: PyTree) -> bool:
    return all(np.isfinite(x).all() for x in gradients(program.start(stack([position]))))


def _check(program: ChainProgram) -> None:
    """Refuse a start at which the density or a gradient is not finite."""
    job = program.job
    checks.check_value(program.evaluate, job.position, job.data)
    if _finite_gradients(program, job.position):
        return
    leaves, structure = named_leaves(job.position), jax.tree.structure(job.position)
    supports = dict(zip(leaves, resolve(job.position, job.supports), strict=True))
    smooth = {name: leaf for name, leaf in leaves.items() if supports[name] != discrete}
    gradient = jax.grad(
        lambda x: job.target(job.data).inside(jax.tree.unflatten(structure, (leaves | x).values()))
    )(smooth)
    checks.check_gradient(to_host(gradient), smooth)
    raise ValueError("The gradient is not finite at init. Start further from the supports' bounds.")


def scattered_states(words: list[int], groups: int, program: ChainProgram) -> PyTree:
    """Each chain's first state. Equal runs of chains start from each of `groups` points."""

    def usable(position: PyTree) -> bool:
        return bool(np.isfinite(program.evaluate(position))) and _finite_gradients(
            program, position
        )

    _check(program)
    states = program.start(
        scatter(words, program.job.position, program.job.supports, groups, usable)
    )
    return jax.tree.map(lambda x: np.repeat(x, program.placement.chains // groups, 0), states)
