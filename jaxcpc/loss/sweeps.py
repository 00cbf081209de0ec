"""Sweeps in plain XLA: a scan over blocks of queries, on any back end."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcpc.loss.fused import Pulls, Softmax, with_positives
from jaxcpc.loss.negatives import Rows, Rule, is_allowed
from jaxcpc.loss.odds import odds_of

# Finite, because -inf would make second derivatives NaN.
_LEFT_OUT = -1e30


def sweep_all(
    queries: Array,
    keys: Array,
    scale: Array,
    weights: Array | None,
    choice: tuple[Rule, Rows],
    *,
    block_size: int,
) -> tuple[Softmax, Pulls | None]:
    """Score each block against every key, and mask those that are not its negatives."""
    rule, rows = choice
    # XLA's fast CPU products want the summed axis last on the left and first on the right, so
    # the keys and their pull are held transposed, behind barriers that stop XLA undoing it.
    columns = keys.T

    def step(on_columns: Array | None, block: tuple) -> tuple[Array | None, tuple]:
        queries, weights, rows = block
        softmax, odds, _ = _score(queries, columns, scale, rule, rows)
        if on_columns is None:
            return None, (softmax, None)
        share = (weights / softmax.normaliser)[:, None]
        shared = jax.lax.optimization_barrier((share * queries).astype(keys.dtype).T)
        on_columns += _product(shared, odds.astype(keys.dtype))
        return on_columns, (softmax, share * _product(odds.astype(keys.dtype), keys))

    softmax, pulls = _scan_blocks(step, (queries, weights, rows), columns, scale, rule, block_size)
    if pulls is None or weights is None:
        return softmax, None
    pulls = Pulls(pulls.on_queries, jax.lax.optimization_barrier(pulls.on_keys).T)
    return softmax, with_positives(pulls, softmax, queries, keys, weights, rows.positives)


def sweep_whole(
    queries: Array,
    keys: Array,
    scale: Array,
    weights: Array | None,
    choice: tuple[Rule, Rows],
    *,
    block_size: int,
) -> tuple[Softmax, Pulls | None]:
    """Score everything at once, with no pass over the features: for when they outnumber scores."""
    softmax, odds, own = _score(queries, keys.T, scale, *choice)
    if weights is None:
        return softmax, None
    slopes = jnp.where(own, -softmax.mass[:, None], odds) * (weights / softmax.normaliser)[:, None]
    slopes = slopes.astype(keys.dtype)
    return softmax, Pulls(_product(slopes, keys), _product(slopes.T, queries))


def sweep_sampled(
    queries: Array,
    keys: Array,
    scale: Array,
    weights: Array | None,
    choice: tuple[Array, Array],
    *,
    block_size: int,
) -> tuple[Softmax, Pulls | None]:
    """Score each query against its own list of keys, so the cost does not grow with the keys."""

    def step(on_keys: Array | None, block: tuple) -> tuple[Array | None, tuple]:
        queries, weights, (positives, negatives) = block
        queries = queries.astype(scale.dtype)
        listed = jnp.concatenate([positives[:, None], jnp.maximum(negatives, 0)], axis=1)
        own = jnp.arange(listed.shape[1])[None, :] == 0
        chosen = jnp.pad(negatives >= 0, ((0, 0), (1, 0)))
        candidates = keys[listed].astype(scale.dtype)
        products = jnp.einsum("qd,qkd->qk", queries, candidates)
        softmax, odds = _softmax(products, products[:, 0], own, chosen, scale)
        if on_keys is None:
            return None, (softmax, None)
        shares = odds.at[:, 0].set(-softmax.mass) * (weights / softmax.normaliser)[:, None]
        on_keys = on_keys.at[listed].add(shares[:, :, None] * queries[:, None, :])
        return on_keys, (softmax, jnp.einsum("qk,qkd->qd", shares, candidates))

    return _scan_blocks(step, (queries, weights, choice), keys, scale, None, block_size)


def _product(left: Array, right: Array) -> Array:
    return jnp.dot(left, right, preferred_element_type=jnp.promote_types(left.dtype, jnp.float32))


def _score(
    queries: Array, columns: Array, scale: Array, rule: Rule, rows: Rows
) -> tuple[Softmax, Array, Array]:
    """The softmax over all keys, the odds of the negatives, and where the positives are."""
    products = _product(queries, columns)
    positive = products[jnp.arange(len(queries)), rows.positives]
    # A comparison, since a scatter would stop XLA from writing the odds over the products.
    own = jnp.arange(columns.shape[1])[None, :] == rows.positives[:, None]
    return *_softmax(products, positive, own, is_allowed(rule, rows), scale), own


def _softmax(
    products: Array, positive: Array, own: Array, allowed: Array | None, scale: Array
) -> tuple[Softmax, Array]:
    """The softmax over the `allowed` keys and the query's `own`, and the odds of its negatives."""
    # Made from the block, because `grad` would lift a constant out of the scan at full size.
    fill = jnp.minimum(positive, _LEFT_OUT)[:, None]
    if allowed is not None:
        products = jnp.where(allowed, products, fill)
    peak = jax.lax.stop_gradient(jnp.maximum(products.max(axis=1), positive))
    odds = odds_of(jnp.where(own, fill, products - peak[:, None]), scale)
    hits = (positive == peak) & (odds.max(axis=1) < 1)
    return Softmax((peak - positive) * scale, odds.sum(axis=1), hits), odds


def _scan_blocks(
    step: Callable, per_query: tuple, keys: Array, scale: Array, rule: Any, block_size: int
) -> tuple[Softmax, Pulls | None]:
    queries, weights, _ = per_query
    count = len(queries)
    blocks = -(-count // block_size)
    rows = -(-count // blocks)

    def split(array: Array) -> Array:
        padding = [(0, blocks * rows - count)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(blocks, rows, *array.shape[1:])

    def join(array: Array) -> Array:
        return array.reshape(blocks * rows, *array.shape[2:])[:count]

    on_keys = None
    if weights is not None:
        # Under shard_map a carry must vary over every mesh axis that an input varies over.
        # An empty sum is a zero that does.
        inputs = jax.tree.leaves((per_query, keys, scale, rule))
        zero = sum(array.ravel()[:0].astype(scale.dtype).sum() for array in inputs)
        on_keys = jnp.broadcast_to(zero, keys.shape)
    if blocks == 1:
        on_keys, (softmax, on_queries) = step(on_keys, per_query)
        return softmax, None if on_keys is None else Pulls(on_queries, on_keys)
    on_keys, outputs = jax.lax.scan(step, on_keys, jax.tree.map(split, per_query))
    softmax, on_queries = jax.tree.map(join, outputs)
    return softmax, None if on_keys is None else Pulls(on_queries, on_keys)
