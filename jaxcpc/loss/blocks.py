"""The loop over blocks of queries, and the matrix products of a block, that XLA's sweeps share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

LEFT_OUT = -1e30
"""The score of what is no candidate. It is finite, as -inf would make second derivatives NaN."""


def scan_blocks(step: Callable, carry: Any, per_query: Any, block_size: int) -> tuple[Any, Any]:
    """`jax.lax.scan` over equal blocks of the queries, the last of them padded with zeros."""
    count = len(jax.tree.leaves(per_query)[0])
    blocks = -(-count // block_size)
    rows = -(-count // blocks)
    if blocks == 1:
        return step(carry, per_query)

    def split(array: Array) -> Array:
        return padded(array, blocks * rows).reshape(blocks, rows, *array.shape[1:])

    def join(array: Array) -> Array:
        return array.reshape(blocks * rows, *array.shape[2:])[:count]

    # The gradient of the gradient would otherwise keep every block of scores. Each `grad` uses up
    # one checkpoint, even the first, which does not differentiate the step.
    step = jax.checkpoint(jax.checkpoint(step, prevent_cse=False), prevent_cse=False)
    carry, outputs = jax.lax.scan(step, carry, jax.tree.map(split, per_query))
    return carry, jax.tree.map(join, outputs)


def padded(array: Array, rows: int) -> Array:
    """The array with zeros after it, up to `rows` on its leading axis."""
    return jnp.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))


def varying_zero(inputs: Any, dtype: Any) -> Any:
    """A zero to start a carry from, which under `shard_map` must vary wherever an input does."""
    return sum(array.ravel()[:0].astype(dtype).sum() for array in jax.tree.leaves(inputs))


def product(left: Array, right: Array) -> Array:
    """A matrix product in the precision of `right`, summed in float32 or wider."""
    summed = jnp.promote_types(right.dtype, jnp.float32)
    return jnp.dot(left.astype(right.dtype), right, preferred_element_type=summed)


def transposed(array: Array) -> Array:
    """A transpose that XLA cannot fold into the product beside it.

    Its fast CPU products want the summed axis last on the left and first on the right, so the
    keys' gradient is summed as (features, keys).
    """
    return jax.lax.optimization_barrier(jax.lax.optimization_barrier(array).T)


def add_gradients(
    on_columns: list[Array], slopes: list[Array], queries: Array, keys: list[Array]
) -> tuple[list[Array], Any]:
    """Add a block's part to the transposed gradient in each array of keys, and give its own."""
    slopes, queries = [part.astype(keys[0].dtype) for part in slopes], transposed(queries)
    on_columns = [old + product(queries, new) for old, new in zip(on_columns, slopes, strict=True)]
    return on_columns, sum(map(product, slopes, keys))
