"""Gibbs sampling of a discrete block, by enumeration."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core.trees import Array, PyTree, describe, named_leaves
from jaxbayes.kernels.contract import Kernel
from jaxbayes.kernels.states import DensityState, as_position
from jaxbayes.target import as_target
from jaxbayes.target.density import LogDensity
from jaxbayes.target.inputs import whole_number


class CategoricalInfo(NamedTuple):
    """What one sweep did."""

    changed: Array
    """The share of the block's elements that took a new value."""
    logdensity: Array


@dataclass(frozen=True)
class Categorical(Kernel):
    num_values: int

    def validate(self, position: PyTree, supports: PyTree) -> None:
        for name, leaf in named_leaves(position).items():
            if leaf.dtype.kind not in "biu":
                raise ValueError(
                    f'categorical needs integers, but "{name}" is continuous. Start it at integers '
                    f'and pass supports={{"{name}": jaxbayes.discrete}}.'
                )
            known = not isinstance(leaf, jax.core.Tracer)
            if known and not np.isin(np.asarray(leaf), np.arange(self.num_values)).all():
                raise ValueError(
                    f'"{name}" is {describe(leaf)} in init, but categorical({self.num_values}) '
                    f"takes the values 0 to {self.num_values - 1}."
                )

    def init(self, logdensity: LogDensity, position: PyTree) -> DensityState:
        position = as_position(position)
        self.validate(position, None)
        return DensityState(position, as_target(logdensity)(position))

    def step(
        self, key: Array, logdensity: LogDensity, state: DensityState
    ) -> tuple[DensityState, CategoricalInfo]:
        target = as_target(logdensity)
        leaves, structure = jax.tree.flatten(state.position)
        start = jnp.concatenate([leaf.ravel().astype(jnp.int32) for leaf in leaves])
        splits = np.cumsum([leaf.size for leaf in leaves])[:-1]

        def unravel(flat: Array) -> PyTree:
            pairs = zip(jnp.split(flat, splits), leaves, strict=True)
            return jax.tree.unflatten(
                structure, [x.reshape(old.shape).astype(old.dtype) for x, old in pairs]
            )

        def update(carry: tuple[Array, Array], given: tuple[Array, Array]) -> tuple[PyTree, None]:
            (flat, current), (index, gumbels) = carry, given

            # The density at the present value is known, so only the others are evaluated.
            def consider(shift: Array, best: tuple[Array, ...]) -> tuple[Array, ...]:
                value = ((flat[index] + shift) % self.num_values).astype(jnp.int32)
                density = target(unravel(lax.dynamic_update_index_in_dim(flat, value, index, 0)))
                score = density - current + gumbels[shift]
                better = score > best[0]
                new = (score.astype(gumbels.dtype), value, density)
                return tuple(jnp.where(better, a, b) for a, b in zip(new, best, strict=True))

            stay = (gumbels[0], flat[index], current)
            _, value, density = lax.fori_loop(1, self.num_values, consider, stay)
            return (lax.dynamic_update_index_in_dim(flat, value, index, 0), density), None

        gumbels = jax.random.gumbel(key, (len(start), self.num_values))
        (flat, value), _ = lax.scan(
            update, (start, state.logdensity), (jnp.arange(len(start)), gumbels)
        )
        return DensityState(unravel(flat), value), CategoricalInfo(jnp.mean(flat != start), value)


def categorical(num_values: int) -> Kernel:
    """Draw each element of a block in turn from its conditional over 0, ..., num_values − 1.

    A sweep evaluates the density num_values − 1 times for each element. Where the elements are
    conditionally independent, as a mixture's labels are, `exact` draws them all at once.
    `sample` warns if the density has mass just outside these values.

    >>> kernel = categorical(3)
    """
    return Categorical(whole_number("num_values", num_values))
