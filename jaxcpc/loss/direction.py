"""One direction of the loss: queries that pick keys, with all that needs no matrix of scores."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcpc.loss.checks import Inputs
from jaxcpc.loss.devices import device_count, device_index, gather, total
from jaxcpc.loss.fused import Softmax, Weights
from jaxcpc.loss.negatives import Rows, Rule, sample_negatives
from jaxcpc.loss.options import Options
from jaxcpc.loss.targets import (
    Segments,
    any_positive,
    find_segments,
    sum_candidates,
    sum_positives,
)


class Direction(NamedTuple):
    """This device's queries and every device's keys, with zeros for whatever is left out."""

    queries: Array
    keys: Array
    rule: Rule
    rows: Rows
    given_weights: Array
    """0 for a query that is left out, and NaN after a bad value."""
    weights: Weights
    candidates: Array
    corrections: Array
    """The score of the positive that the sweep uses, less the score against the target."""
    hardest: Array | None
    """The best hard negative's score less that positive's."""

    def hits(self, softmax: Softmax) -> Array:
        if self.hardest is None:
            return softmax.hits
        best = 0 if softmax.best_positive is None else softmax.best_positive
        return softmax.hits & (best > self.hardest)


def mirrored(inputs: Inputs) -> Inputs:
    """The inputs of the symmetric loss's other direction, which has no extra negatives."""
    return inputs._replace(
        queries=inputs.keys,
        keys=inputs.queries,
        query_groups=inputs.key_groups,
        key_groups=inputs.key_groups if inputs.query_groups is None else inputs.query_groups,
        shared_keys=None,
        hard_negatives=None,
    )


def prepare(inputs: Inputs, options: Options, key: Array | None) -> Direction:
    """Choose each query's positives and negatives. The temperature's dtype is that of scores."""
    axis_name = options.axis_name
    mask = None if inputs.key_mask is None else inputs.key_mask.astype(bool)
    rule, rows, segments, counted = _choose(inputs, mask, options)
    weights = _weights(inputs, counted, options)
    weight = total(weights.sum(), axis_name)
    shares = weights / jnp.where(weight == 0, 1, weight) / (2 if options.symmetric else 1)

    kept = None if inputs.weights is None and counted is None else weights != 0
    queries, keys = only(kept, inputs.queries), gather(only(mask, inputs.keys), axis_name)
    shared, hard = inputs.shared_keys, only(kept, inputs.hard_negatives)
    ones = only(rule.mask, jnp.ones((len(keys), 1), jnp.int32))
    candidates = sum_candidates(ones, rule, rows, segments)[:, 0]
    if options.num_negatives is not None:
        assert key is not None
        place = device_index(axis_name), device_count(axis_name)
        sampled = sample_negatives(key, rule, rows, len(keys), options.num_negatives, *place)
        rows = rows._replace(sampled=sampled)
        candidates = jnp.minimum(candidates, options.num_negatives + 1)
    candidates += sum(extra.shape[-2] for extra in (shared, hard) if extra is not None)

    scaled = queries.astype(shares.dtype) / inputs.temperature
    wide = keys.astype(shares.dtype)
    corrections, hard_log_odds, hardest = jnp.zeros_like(shares), None, None
    if hard is not None:
        score = partial(jnp.einsum, "qd,qkd->qk", scaled, precision="highest")
        positive = wide[rows.positives][:, None]
        hard_log_odds = jax.nn.logsumexp(score(hard) - score(positive), axis=1)
        # Only the metrics pay for this difference, in which a copy of the positive ties exactly.
        hardest = score(hard - positive).max(axis=1)
    if rule.several_positives or inputs.label_smoothing is not None:
        extras = inputs._replace(keys=wide, hard_negatives=hard)
        offsets = _from_targets(extras, rule, rows, segments, ones, candidates)
        corrections = jnp.sum(scaled * offsets, axis=1)
    return Direction(
        queries, keys, rule, rows, weights, Weights(shares, hard_log_odds), candidates,
        corrections, hardest,
    )  # fmt: skip


def _from_targets(
    inputs: Inputs,
    rule: Rule,
    rows: Rows,
    segments: Segments | None,
    ones: Array,
    candidates: Array,
) -> Array:
    """The positive that the sweep uses, less each query's target; see `targets`."""
    # Without their mean, sums of keys lose no digits to what all of them have in common.
    centre = jax.lax.stop_gradient(inputs.keys.sum(0, keepdims=True) / jnp.maximum(ones.sum(), 1))
    keys = only(rule.mask, inputs.keys - centre)
    targets = positives = keys[rows.positives]
    if rule.several_positives:
        counts, sums = (sum_positives(values, rows, segments) for values in (ones, keys))
        targets = jnp.where(counts > 1, sums / jnp.maximum(counts, 1), positives)
    if inputs.label_smoothing is not None:
        sums = sum_candidates(keys, rule, rows, segments)
        if inputs.shared_keys is not None:
            sums += jnp.sum(inputs.shared_keys - centre, axis=0, keepdims=True)
        if inputs.hard_negatives is not None:
            sums += jnp.sum(inputs.hard_negatives - centre[None], axis=1)
        means = sums / jnp.maximum(candidates, 1)[:, None]
        return positives - targets + inputs.label_smoothing * (targets - means)
    return positives - targets


def only(kept: Array | None, rows: Any) -> Any:
    """Zero the other rows, which may hold NaN."""
    if kept is None or rows is None:
        return rows
    return jnp.where(kept.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)


def _choose(
    inputs: Inputs, mask: Array | None, options: Options
) -> tuple[Rule, Rows, Segments | None, Array | None]:
    """The rule over all devices' keys, and which queries have a positive. None means all."""
    axis_name, several = options.axis_name, options.several_positives
    numbers = jnp.arange(len(inputs.queries), dtype=jnp.int32)
    offset = device_index(axis_name) * len(inputs.keys)
    paired = numbers
    if inputs.positives is not None:
        paired = jnp.clip(inputs.positives.astype(int), 0, len(inputs.keys) - 1).astype(jnp.int32)
    rows = Rows(paired + offset, itself=numbers + offset if options.exclude_self else None)
    if options.symmetric:
        rows = rows._replace(mask=jnp.ones(len(numbers), bool) if mask is None else mask)
    counted = None if mask is None else mask[paired]
    if not options.uses_groups:
        return Rule(gather(mask, axis_name), None, "all"), rows, None, counted

    key_groups = inputs.key_groups.astype(int)
    groups = key_groups[paired] if inputs.query_groups is None else inputs.query_groups.astype(int)
    rows = rows._replace(groups=groups)
    key_groups = gather(key_groups, axis_name)
    rule = Rule(gather(mask, axis_name), key_groups, options.negatives, several)
    segments = find_segments(key_groups, groups)
    if not several:
        return rule, rows, segments, counted
    positives, found = any_positive(segments, rule.mask, rows.itself)
    # A query that takes its group from a padded key, or is paired with one, is padding too.
    if counted is not None and (inputs.query_groups is None or options.symmetric):
        found &= counted
    return rule, rows._replace(positives=positives), segments, found


def _weights(inputs: Inputs, counted: Array | None, options: Options) -> Array:
    """Each query's weight: 0 if it is left out, and NaN if a traced value is bad."""
    count, temperature = len(inputs.queries), inputs.temperature
    weights = jnp.ones(count) if inputs.weights is None else inputs.weights
    weights = weights.astype(temperature.dtype)
    fine = (temperature > 0) & (temperature < jnp.inf) & (weights >= 0)
    if inputs.positives is not None:
        positives = inputs.positives.astype(int)
        valid = (positives >= 0) & (positives < len(inputs.keys))
        if options.exclude_self:
            valid &= positives != jnp.arange(count)
        fine &= (weights == 0) | valid
    if inputs.key_mask is not None:
        fine &= jnp.all((inputs.key_mask == 0) | (inputs.key_mask == 1))
    if inputs.label_smoothing is not None:
        fine &= (inputs.label_smoothing >= 0) & (inputs.label_smoothing <= 1)
    if counted is not None:
        weights = jnp.where(counted, weights, 0)
    return jnp.where(fine, jnp.where(weights == 0, 0, weights), jnp.nan)
