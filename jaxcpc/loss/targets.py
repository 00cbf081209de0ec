"""Sums over a query's positives or its candidates, without a queries × keys mask.

A score is linear in its key, so the mean of −log softmax over several keys is the log-sum-exp less
the score against their mean. Several positives and label smoothing therefore change only that
mean key, the target, which sums by group give in time that grows with Q + N.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcpc.loss.negatives import Rows, Rule


class Segments(NamedTuple):
    """The groups renumbered below N. A query whose group has no key gets N."""

    of_keys: Array
    of_queries: Array


def find_segments(key_groups: Array, query_groups: Array) -> Segments:
    ordered = jnp.sort(key_groups)
    of_keys, of_queries = (jnp.searchsorted(ordered, ids) for ids in (key_groups, query_groups))
    found = ordered[jnp.minimum(of_queries, len(ordered) - 1)] == query_groups
    return Segments(of_keys, jnp.where(found, of_queries, len(ordered)))


def any_positive(
    segments: Segments, mask: Array | None, itself: Array | None
) -> tuple[Array, Array]:
    """The row of a real key in each query's group other than itself, and whether there is one."""
    count = len(segments.of_keys)
    rows = jnp.arange(count, dtype=jnp.int32)
    of_keys = segments.of_keys if mask is None else jnp.where(mask, segments.of_keys, -1)
    first, last = (
        pick(rows, of_keys, count + 1)[segments.of_queries]
        for pick in (jax.ops.segment_min, jax.ops.segment_max)
    )
    if itself is None:
        return jnp.minimum(first, count - 1), first < count
    chosen = jnp.where(first == itself, last, first)
    return jnp.minimum(chosen, count - 1), (first < count) & (chosen != itself)


def sum_positives(values: Array, rows: Rows, segments: Segments | None) -> Array:
    """Each query's sum of `values` over its several positives. Masked keys hold zeros."""
    assert segments is not None
    sums = _sum_group(values, segments)
    if rows.itself is None:
        return sums
    return sums - _in_group(rows.itself, segments) * values[rows.itself]


def sum_candidates(values: Array, rule: Rule, rows: Rows, segments: Segments | None) -> Array:
    """Each query's sum of `values` over its positives and negatives. Masked keys hold zeros."""
    everything = values.sum(axis=0, keepdims=True)
    if rule.negatives == "all":
        sums = jnp.broadcast_to(everything, (len(rows.positives), values.shape[1]))
        return sums if rows.itself is None else sums - values[rows.itself]

    assert segments is not None
    within = rule.negatives == "same_group"
    sums = _sum_group(values, segments) if within else everything - _sum_group(values, segments)
    sums += (_in_group(rows.positives, segments) != within) * values[rows.positives]
    if rows.itself is None:
        return sums
    return sums - (_in_group(rows.itself, segments) == within) * values[rows.itself]


def _sum_group(values: Array, segments: Segments) -> Array:
    return jax.ops.segment_sum(values, segments.of_keys, len(values) + 1)[segments.of_queries]


def _in_group(key_rows: Array, segments: Segments) -> Array:
    return (segments.of_keys[key_rows] == segments.of_queries)[:, None]
