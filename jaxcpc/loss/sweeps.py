"""Sweeps in plain XLA: a scan over blocks of queries, on any back end."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcpc.loss.fused import Pulls, Softmax
from jaxcpc.loss.negatives import Rows, Rule, is_negative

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

    def product(left: Array, right: Array) -> Array:
        left, right = left.astype(keys.dtype), right.astype(keys.dtype)
        return jnp.dot(left, right, preferred_element_type=scale.dtype)

    def step(on_columns: Array | None, block: tuple) -> tuple[Array | None, tuple]:
        queries, weights, rows = block
        products = product(queries, columns)
        own = jnp.arange(len(queries)), rows.positives
        positive = products[own]
        if rule.mask is None and rule.groups is None:
            # In place, which saves a pass. Using `positive` orders the write after the read.
            products = products.at[own].set(jnp.minimum(positive, _LEFT_OUT), unique_indices=True)
        else:
            products = jnp.where(is_negative(rule, rows, len(keys)), products, _LEFT_OUT)
        softmax, odds = _softmax(positive, products, scale)
        if on_columns is None:
            return None, (softmax, None)
        odds = odds.at[own].set(-softmax.mass, unique_indices=True)
        share = (weights / softmax.normaliser)[:, None]
        on_columns += product(jax.lax.optimization_barrier((share * queries).T), odds)
        return on_columns, (softmax, share * product(odds, keys))

    softmax, pulls = _scan_blocks(step, (queries, weights, rows), columns, scale, rule, block_size)
    return softmax, pulls and Pulls(pulls.on_queries, jax.lax.optimization_barrier(pulls.on_keys).T)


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
        chosen = jnp.pad(negatives >= 0, ((0, 0), (1, 0)))
        candidates = keys[listed].astype(scale.dtype)
        products = jnp.einsum("qd,qkd->qk", queries, candidates)
        softmax, odds = _softmax(products[:, 0], jnp.where(chosen, products, _LEFT_OUT), scale)
        if on_keys is None:
            return None, (softmax, None)
        shares = odds.at[:, 0].set(-softmax.mass) * (weights / softmax.normaliser)[:, None]
        on_keys = on_keys.at[listed].add(shares[:, :, None] * queries[:, None, :])
        return on_keys, (softmax, jnp.einsum("qk,qkd->qd", shares, candidates))

    return _scan_blocks(step, (queries, weights, choice), keys, scale, None, block_size)


def _softmax(positive: Array, products: Array, scale: Array) -> tuple[Softmax, Array]:
    hardest = products.max(axis=1)
    odds = jnp.exp((products - jnp.maximum(positive, hardest)[:, None]) * scale)
    return Softmax((hardest - positive) * scale, odds.sum(axis=1)), odds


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
