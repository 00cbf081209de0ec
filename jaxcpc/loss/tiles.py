"""The arithmetic of one tile of scores, which the GPU and TPU kernels share.

A kernel keeps a tile of its *own* rows on chip and streams the *other* rows past it, as flash
attention does. With x = own · other − shift over the pairs that are negatives, it returns for each
own row the largest x, and the sums of odds = factor × exp(scale × (x − largest)) and of
odds × other. The queries are the own rows for the loss and its gradient in the queries; the same
kernel with the roles swapped gives the gradient in the keys.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcpc.loss.negatives import Negatives

LOWEST = float(jnp.finfo(jnp.float32).min)
"""Where a running maximum starts. It is finite, so that -inf less it is not NaN."""


class Own(NamedTuple):
    """One value for each own row."""

    index: Any
    """A key's row, or the row of a query's positive."""
    group: Any
    scale: Any


class Other(NamedTuple):
    """One value for each other row."""

    index: Any
    group: Any
    shift: Any
    """+inf leaves the row out."""
    factor: Any


class Totals(NamedTuple):
    """What each own row has seen so far."""

    largest: Any
    mass: Any
    positive: Any
    """own · other where their indices match."""


def fold(
    totals: Totals, products: Array, own: Own, other: Other, negatives: Negatives
) -> tuple[Totals, Array, Array]:
    """Take a tile into the online log-sum-exp.

    Returns the totals, the tile's odds, and the factor by which earlier odds have shrunk.
    A TPU keeps a value a row as (rows, 1) and a GPU as (rows,); `totals` sets which.
    """
    keepdims = totals.largest.ndim == 2

    def spread(vector: Array, axis: int) -> Array:
        return jax.lax.broadcast_in_dim(vector, products.shape, (0, 1) if keepdims else (axis,))

    match = spread(own.index, 0) == spread(other.index, 1)
    shifted = jnp.where(match, -jnp.inf, products - spread(other.shift, 1))
    if negatives == "same_group":
        shifted = jnp.where(spread(own.group, 0) == spread(other.group, 1), shifted, -jnp.inf)
    elif negatives == "other_groups":
        shifted = jnp.where(spread(own.group, 0) == spread(other.group, 1), -jnp.inf, shifted)
    largest = jnp.maximum(totals.largest, shifted.max(axis=1, keepdims=keepdims))
    shrink = jnp.exp((totals.largest - largest) * own.scale)
    odds = jnp.exp((shifted - spread(largest, 0)) * spread(own.scale, 0)) * spread(other.factor, 1)
    mass = totals.mass * shrink + odds.sum(axis=1, keepdims=keepdims)
    positive = totals.positive + jnp.where(match, products, 0.0).sum(axis=1, keepdims=keepdims)
    return Totals(largest, mass, positive), odds, shrink


def pad(rows: Array, values: Any, tile: int, lanes: int) -> tuple[Array, Any]:
    """Pad to whole tiles, with rows that match nothing and weigh nothing."""
    extra = -len(rows) % tile
    fills = {"index": -1, "shift": jnp.inf, "scale": 1}
    padded = (
        jnp.pad(vector, (0, extra), constant_values=fills.get(name, 0))
        for name, vector in values._asdict().items()
    )
    return jnp.pad(rows, ((0, extra), (0, -rows.shape[1] % lanes))), type(values)(*padded)
