"""One-way sweeps in plain XLA: a scan over blocks of queries, on any back end."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcpc.loss.blocks import (
    LEFT_OUT,
    add_gradients,
    product,
    scan_blocks,
    transposed,
    varying_zero,
)
from jaxcpc.loss.fused import Features, Softmax, Weights, normalised, with_positives
from jaxcpc.loss.negatives import Rows, Rule, is_allowed, is_row, is_same_group
from jaxcpc.loss.odds import SAFE_RANGE, is_large_on_cpu, norms, odds_of


def sweep_all(
    features: Features,
    scale: Array,
    weights: Weights | None,
    rule: Rule,
    rows: Rows,
    *,
    block_size: int,
) -> tuple[Softmax, Features | None]:
    """Score each block against every key, and mask those that are not its negatives."""
    # The shared keys stay an array of their own, so that a gradient in them that nobody asked
    # for, as with a queue, is never computed.
    keys = [array for array in features[1:] if array is not None]
    columns = [array.T for array in keys]
    longest = jnp.stack([norms(array).max() for array in keys]).max()

    def step(on_columns: list[Array], block: tuple) -> tuple[list[Array], tuple]:
        queries, weights, rows, bounds = block
        products = [product(queries, array) for array in columns]
        softmax, odds, factor = _softmax(*_scores(products, rule, rows), scale, bounds)
        if weights is None:
            return on_columns, (softmax, None)
        share = (weights.per_odds(softmax) * factor)[:, None]
        on_columns, on_queries = add_gradients(on_columns, odds, share * queries, keys)
        return on_columns, (softmax, share * on_queries)

    per_query = features.queries, weights, rows, longest * norms(features.queries)
    zero = varying_zero((features, scale, weights, rule, rows), scale.dtype)
    start = [] if weights is None else [jnp.broadcast_to(zero, array.shape) for array in columns]
    on_columns, (softmax, on_queries) = scan_blocks(step, start, per_query, block_size)
    if weights is None:
        return softmax, None
    gradients = Features(on_queries, *map(transposed, on_columns))
    slopes = -weights.per_odds(softmax) * softmax.mass
    return softmax, with_positives(gradients, features, rows.positives, slopes)


def sweep_whole(
    features: Features,
    scale: Array,
    weights: Weights | None,
    rule: Rule,
    rows: Rows,
    *,
    block_size: int,
) -> tuple[Softmax, Features | None]:
    """Score everything at once, with no pass over the features: for when they outnumber scores."""
    queries, keys, _ = features
    softmax, (odds,), _ = _softmax(*_scores([product(queries, keys.T)], rule, rows), scale)
    if weights is None:
        return softmax, None
    slopes = jnp.where(is_row(rows.positives, len(keys)), -softmax.mass[:, None], odds)
    slopes *= weights.per_odds(softmax)[:, None]
    return softmax, Features(product(slopes, keys), product(slopes.T, queries))


def sweep_sampled(
    features: Features,
    scale: Array,
    weights: Weights | None,
    rule: Rule,
    rows: Rows,
    *,
    block_size: int,
) -> tuple[Softmax, Features | None]:
    """Score each query against its own list of keys, so the cost does not grow with the keys."""
    queries, keys, _ = features

    def step(on_keys: Array, block: tuple) -> tuple[Array, tuple]:
        queries, weights, rows = block
        queries = queries.astype(scale.dtype)
        listed = jnp.concatenate([rows.positives[:, None], jnp.maximum(rows.sampled, 0)], axis=1)
        chosen = jnp.pad(rows.sampled >= 0, ((0, 0), (1, 0)))
        candidates = keys[listed].astype(scale.dtype)
        products = jnp.einsum("qd,qkd->qk", queries, candidates)
        softmax, (odds,), _ = _softmax([_Scores(products, chosen)], products[:, 0], scale)
        if weights is None:
            return on_keys, (softmax, None)
        slopes = odds.at[:, 0].set(-softmax.mass) * weights.per_odds(softmax)[:, None]
        on_keys = on_keys.at[listed].add(slopes[:, :, None] * queries[:, None, :])
        return on_keys, (softmax, jnp.einsum("qk,qkd->qd", slopes, candidates))

    zero = varying_zero((features, scale, weights, rows), scale.dtype)
    start = None if weights is None else jnp.broadcast_to(zero, keys.shape)
    on_keys, (softmax, on_queries) = scan_blocks(step, start, (queries, weights, rows), block_size)
    return softmax, None if weights is None else Features(on_queries, on_keys)


class _Scores(NamedTuple):
    """A block of queries against one array of keys, before the temperature."""

    products: Array
    allowed: Array | None = None
    own: Array | None = None
    """Where each query's positive is."""
    same_group: Array | None = None
    """Where its other positives are, if it has several."""


def _scores(products: list[Array], rule: Rule, rows: Rows) -> tuple[list[_Scores], Array]:
    """The products with the keys and with any shared keys under their masks, and the positives'."""
    count, num_keys = products[0].shape
    first = _Scores(
        products[0],
        is_allowed(rule, rows, num_keys),
        is_row(rows.positives, num_keys),
        is_same_group(rule, rows) if rule.several_positives else None,
    )
    return [first, *map(_Scores, products[1:])], products[0][jnp.arange(count), rows.positives]


def _softmax(
    parts: list[_Scores], positive: Array, scale: Array, bounds: Array | None = None
) -> tuple[Softmax, list[Array], Array | float]:
    """The softmax, the odds of all candidates but the positive, and a factor that they lack.

    Where `bounds` on each query's products show that no odds can overflow, as with cosine scores
    at common temperatures, they are measured from the positive. That saves the pass for a maximum.
    """
    # Made from the block, because `grad` would lift a constant out of the scan at full size.
    fill = jnp.minimum(jax.lax.stop_gradient(positive), LEFT_OUT)[:, None]
    masked = [
        part.products if part.allowed is None else jnp.where(part.allowed, part.products, fill)
        for part in parts
    ]

    def largest(positive: Array, masked: list[Array]) -> Array:
        return functools.reduce(jnp.maximum, [part.max(axis=1) for part in masked], positive)

    operands = jax.lax.stop_gradient((positive, masked))
    bounds = bounds if any(map(is_large_on_cpu, masked)) else None
    if bounds is not None:
        safe = jnp.all((bounds - positive) * scale < SAFE_RANGE)
        reference = jax.lax.cond(safe, lambda positive, _: positive, largest, *operands)
    else:
        reference = largest(*operands)

    gaps = [part - reference[:, None] for part in masked]
    if parts[0].own is not None:
        gaps[0] = jnp.where(parts[0].own, fill, gaps[0])
    odds = [odds_of(part, scale) for part in gaps]
    lead = (reference - positive) * scale
    mass = functools.reduce(jnp.add, [part.sum(axis=1) for part in odds])
    hits, best = _verdict(jax.lax.stop_gradient(odds), positive == reference, parts[0].same_group)
    best = None if best is None else jnp.maximum(jnp.log(best) + jax.lax.stop_gradient(lead), 0)
    if bounds is None:
        return Softmax(lead, mass, hits, best), odds, 1.0
    softmax, factor = normalised(lead, mass, hits, best)
    return softmax, odds, factor


def _verdict(
    odds: list[Array], is_reference: Array, same_group: Array | None
) -> tuple[Array, Array | None]:
    """Whether a positive beats every negative and, of several, the best one's odds."""
    best = is_reference.astype(odds[0].dtype)
    if same_group is not None:
        signed = jnp.where(same_group, -odds[0], odds[0])
        odds, best = [signed, *odds[1:]], jnp.maximum(best, -signed.min(axis=1))
    hits = best > functools.reduce(jnp.maximum, [part.max(axis=1) for part in odds])
    return hits, None if same_group is None else best
