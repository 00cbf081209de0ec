"""Operations for the loops that `core.native` compiles as one function."""

import jax.numpy as jnp
from jax import Array, lax

from jaxbayes.core.trees import row


def window(array: Array, start: Array, size: int) -> Array:
    """`array[start : start + size]`."""
    return lax.dynamic_slice_in_dim(array, start, size, allow_negative_indices=False)


def dot(left: Array, right: Array, first: Array | int = 0) -> Array:
    """`(left * right)[first:].sum(0)`, as a loop that `native` takes at any size."""

    def add(index: Array, total: Array) -> Array:
        return total + row(left, index) * row(right, index)

    return lax.fori_loop(first, len(left), add, jnp.zeros_like(left[0]))
