"""The sweep of the symmetric loss, in which each key must also pick its query.

Both directions read one matrix of scores, by rows and by columns. A column's normaliser needs
every block, so a first pass finds all normalisers, and a second scores again and makes both
gradients: four matrix products, where two one-way sweeps take six.

A lone positive is kept out of the sums, as in the other sweeps. Several positives stay in, because
the one that stands for them is not the same entry in both directions.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcpc.loss.blocks import (
    LEFT_OUT,
    add_gradients,
    padded,
    product,
    scan_blocks,
    transposed,
    varying_zero,
)
from jaxcpc.loss.devices import device_count, device_index, gather, maximum, total
from jaxcpc.loss.fused import Features, Softmax, Weights, normalised, with_positives
from jaxcpc.loss.negatives import Rows, Rule, is_allowed, is_row, is_same_group
from jaxcpc.loss.odds import SAFE_RANGE, is_large_on_cpu, norms, odds_of


class _Sums(NamedTuple):
    """An online log-sum-exp: the mass is Σ exp(scale × (product − reference))."""

    reference: Array
    mass: Array

    def moved(self, reference: Array, scale: Array) -> "_Sums":
        return _Sums(reference, self.mass * jnp.exp((self.reference - reference) * scale))

    def plus(self, other: "_Sums", scale: Array) -> "_Sums":
        reference = jnp.maximum(self.reference, other.reference)
        mass = self.moved(reference, scale).mass + other.moved(reference, scale).mass
        return _Sums(reference, mass)


class _Totals(NamedTuple):
    """What the first pass finds for each row, or for each column."""

    sums: _Sums
    positive: Array
    best_positive: Array
    best_negative: Array


class _Setting(NamedTuple):
    """What both passes share."""

    features: Features
    scale: Array
    rule: Rule
    rows: Rows
    safe: Array
    """Whether all scores are so near 0 that rows and columns can share their exponentials."""
    zero: Array
    block_size: int


def sweep_symmetric(
    features: Features,
    scale: Array,
    weights: tuple[Weights, Weights] | None,
    rule: Rule,
    rows: tuple[Rows, Rows],
    *,
    block_size: int,
    axis_name: Hashable | None,
) -> tuple[tuple[Softmax, Softmax], Features | None]:
    """Score this device's queries against all keys, and give the softmax of its share of each."""
    query_rows, key_rows = rows
    count, num_keys, own_keys = len(features.queries), len(features.keys), len(key_rows.positives)
    device = device_index(axis_name)
    picked = gather(key_rows.positives, axis_name)[:num_keys] - device * count

    def own_part(column_values: Array) -> Array:
        everyone = padded(column_values, own_keys * device_count(axis_name))
        return jax.lax.dynamic_slice_in_dim(everyone, device * own_keys, own_keys)

    zero = varying_zero((features, scale, weights, rule, rows), scale.dtype)
    bound = maximum(norms(features.queries).max(), axis_name) * norms(features.keys).max()
    safe = bound * scale < SAFE_RANGE
    setting = _Setting(features, scale, rule, query_rows, safe, zero, block_size)
    by_row, by_column = _totals(setting, picked)
    by_column = jax.tree.map(own_part, _across_devices(by_column, scale, axis_name))
    directions = [_softmax(totals, scale, rule) for totals in (by_row, by_column)]
    (forward, *_), (reverse, *_) = directions
    if weights is None:
        return (forward, reverse), None

    sides, slopes = [], []
    for given, (softmax, reference, factor) in zip(weights, directions, strict=True):
        share = given.per_odds(softmax)
        sides.append((reference, share * factor))
        slopes.append(-share * (softmax.normaliser if rule.several_positives else softmax.mass))
    *columns, key_slopes = (gather(part, axis_name)[:num_keys] for part in (*sides[1], slopes[1]))
    gradients = _gradients(setting, sides[0], columns)
    gradients = with_positives(gradients, features, query_rows.positives, slopes[0])
    key_slopes *= (picked >= 0) & (picked < count)
    picked = jnp.clip(picked, 0, count - 1)
    gradients = _swapped(
        with_positives(_swapped(gradients), _swapped(features), picked, key_slopes)
    )
    return (forward, reverse), gradients


def _swapped(features: Features) -> Features:
    return features._replace(queries=features.keys, keys=features.queries)


def _is_summed(rule: Rule, rows: Rows, num_keys: int) -> Array:
    allowed = is_allowed(rule, rows, num_keys)
    assert allowed is not None
    return allowed if rule.several_positives else allowed & ~is_row(rows.positives, num_keys)


def _masked(products: Array, rule: Rule, rows: Rows) -> Array:
    return jnp.where(_is_summed(rule, rows, products.shape[1]), products, LEFT_OUT)


def _either(safe: Array, shortcut: Callable, general: Callable, products: Array, *rest: Any) -> Any:
    if not is_large_on_cpu(products):
        return general(products, *rest)
    return jax.lax.cond(safe, shortcut, general, products, *rest)


def _totals(setting: _Setting, picked: Array) -> tuple[_Totals, _Totals]:
    """The first pass. `picked` is the row of each column's positive, which may be out of range."""
    (queries, keys, shared_keys), scale, rule, rows, safe, zero, block_size = setting

    def step(so_far: _Totals, block: tuple) -> tuple[_Totals, _Totals]:
        queries, rows, numbers = block
        products = product(queries, keys.T)
        place = picked - numbers[0]
        held = (place >= 0) & (place < len(queries))
        positives = (
            products[jnp.arange(len(queries)), rows.positives],
            jnp.where(held, products[jnp.where(held, place, 0), jnp.arange(len(keys))], 0),
        )
        sums = _either(safe, _sums_from_zero, _sums_from_largest, products, scale, rule, rows)
        best = _best(jax.lax.stop_gradient(products), rule, rows)
        by_row, by_column = (_Totals(sums[i], positives[i], *best[i]) for i in range(2))
        if shared_keys is not None:
            shared = _sums(product(queries, shared_keys.T), scale, axis=1)
            by_row = by_row._replace(
                sums=by_row.sums.plus(shared, scale),
                best_negative=jnp.maximum(by_row.best_negative, shared.reference),
            )
        return _Totals(
            so_far.sums.plus(by_column.sums, scale),
            so_far.positive + by_column.positive,
            *map(jnp.maximum, so_far[2:], by_column[2:]),
        ), by_row

    zeros = jnp.broadcast_to(zero, len(keys))
    lowest = jax.lax.stop_gradient(zeros) + LEFT_OUT
    start = _Totals(_Sums(lowest, zeros), zeros, lowest, lowest)
    per_query = queries, rows, jnp.arange(len(queries))
    by_column, by_row = scan_blocks(step, start, per_query, block_size)
    return by_row, by_column


def _sums(products: Array, scale: Array, axis: int) -> _Sums:
    largest = jax.lax.stop_gradient(products).max(axis, keepdims=True)
    return _Sums(largest.squeeze(axis), odds_of(products - largest, scale).sum(axis))


def _sums_from_largest(products: Array, scale: Array, rule: Rule, rows: Rows) -> list[_Sums]:
    products = _masked(products, rule, rows)
    return [_sums(products, scale, axis) for axis in (1, 0)]


def _sums_from_zero(products: Array, scale: Array, rule: Rule, rows: Rows) -> list[_Sums]:
    odds = odds_of(_masked(products, rule, rows), scale)
    masses = odds.sum(axis=1), odds.sum(axis=0)
    return [_Sums(jax.lax.stop_gradient(mass) * 0, mass) for mass in masses]


def _best(products: Array, rule: Rule, rows: Rows) -> list[tuple[Array, Array]]:
    """The largest products of positives and of negatives, by row and by column."""
    summed = _is_summed(rule, rows, products.shape[1])
    same = is_same_group(rule, rows) if rule.several_positives else jnp.zeros((1, 1), bool)
    positives, negatives = (jnp.where(summed & kind, products, LEFT_OUT) for kind in (same, ~same))
    return [(positives.max(axis), negatives.max(axis)) for axis in (1, 0)]


def _across_devices(totals: _Totals, scale: Array, axis_name: Hashable | None) -> _Totals:
    reference, mass = totals.sums.moved(maximum(totals.sums.reference, axis_name), scale)
    return _Totals(
        _Sums(reference, total(mass, axis_name)),
        total(totals.positive, axis_name),
        maximum(totals.best_positive, axis_name),
        maximum(totals.best_negative, axis_name),
    )


def _softmax(totals: _Totals, scale: Array, rule: Rule) -> tuple[Softmax, Array, Array]:
    """The softmax, a product from which to measure odds, and a factor that those odds lack."""
    positive = jax.lax.stop_gradient(totals.positive)
    reference, mass = totals.sums.moved(jnp.maximum(totals.sums.reference, positive), scale)
    lead = (reference - totals.positive) * scale
    if not rule.several_positives:
        softmax, factor = normalised(lead, mass, positive > totals.best_negative, None)
        return softmax, reference, factor
    hits = totals.best_positive > totals.best_negative
    softmax, factor = normalised(lead, mass, hits, (totals.best_positive - positive) * scale)
    others = jnp.maximum(softmax.mass - jnp.exp(-softmax.lead), 0)
    return softmax._replace(mass=others), reference, factor


def _gradients(setting: _Setting, by_row: Any, by_column: Any) -> Features:
    """The second pass, given each row's and each column's reference and the weight of its odds."""
    features, scale, rule, rows, safe, zero, block_size = setting
    keys = [array for array in features[1:] if array is not None]

    def weighted(products: Array, side: Any, axis: int) -> Array:
        reference, share = (jnp.expand_dims(vector, axis) for vector in side)
        return share * odds_of(products - reference, scale)

    def from_references(products: Array, rows: Rows, by_row: Any) -> Array:
        products = _masked(products, rule, rows)
        return weighted(products, by_row, 1) + weighted(products, by_column, 0)

    def from_zero(products: Array, rows: Rows, by_row: Any) -> Array:
        shares = [share * jnp.exp(-reference * scale) for reference, share in (by_row, by_column)]
        odds = odds_of(_masked(products, rule, rows), scale)
        return odds * (shares[0][:, None] + shares[1][None, :])

    def step(on_columns: list[Array], block: tuple) -> tuple[list[Array], Any]:
        queries, rows, by_row = block
        first, *shared = (product(queries, array.T) for array in keys)
        slopes = [_either(safe, from_zero, from_references, first, rows, by_row)]
        slopes += [weighted(products, by_row, 1) for products in shared]
        return add_gradients(on_columns, slopes, queries, keys)

    start = [jnp.broadcast_to(zero, array.T.shape) for array in keys]
    on_columns, on_queries = scan_blocks(step, start, (features.queries, rows, by_row), block_size)
    return Features(on_queries, *map(transposed, on_columns))
