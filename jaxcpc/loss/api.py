"""The public loss: masks, weights and devices around the fused sweep."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxcpc.loss.checks import Inputs, check_count, check_negatives, checked
from jaxcpc.loss.fused import weighted_loss
from jaxcpc.loss.negatives import Negatives, Rows, Rule, count_negatives, sample_negatives
from jaxcpc.loss.plan import Implementation, Plan, make_plan


class InfoNCEMetrics(NamedTuple):
    """What `info_nce_with_metrics` reports. None of it carries a gradient.

    The scalars are weighted means over every device. The arrays hold this device's queries, and
    are 0 for a query that is left out.
    """

    accuracy: Float[Array, ""]
    """How often the positive scores above every negative. A tie is a miss."""
    bound: Float[Array, ""]
    """log N − loss in nats, where N counts a query's positive and its negatives."""
    losses: Float[Array, " queries"]
    hits: Bool[Array, " queries"]
    weights: Float[Array, " queries"]
    """The weights as given, but 0 where the positive is masked."""
    candidates: Int[Array, " queries"]
    """Each query's N."""


def info_nce(
    queries: ArrayLike,
    keys: ArrayLike,
    positives: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    axis_name: Hashable | None = None,
    *,
    weights: ArrayLike | None = None,
    key_mask: ArrayLike | None = None,
    query_groups: ArrayLike | None = None,
    key_groups: ArrayLike | None = None,
    negatives: Negatives = "all",
    num_negatives: int | None = None,
    key: Array | None = None,
    implementation: Implementation = "xla",
    block_size: int | None = None,
) -> Float[Array, ""]:
    """The InfoNCE loss (van den Oord, Li and Vinyals 2018), without the matrix of scores.

    With `s = queries @ keys.T / temperature`, query i loses
    `log Σ_j exp(s[i, j]) − s[i, positives[i]]`, where j runs over its positive and its
    negatives. The result is the weighted mean, in float32 or wider, and 0 if no query counts.

    A bad value raises `ValueError` when it is known, and makes the loss and its gradients NaN
    when it is traced.

    Args:
        queries: Shape (Q, D). They are not normalised.
        keys: Shape (N, D).
        positives: The row of this device's `keys` that each query must pick. Default: i.
        temperature: A positive scalar, which may be learned.
        axis_name: A `pmap`, `shard_map` or `vmap` axis. Keys from every device are then
            negatives, and every device gets the mean over all queries. Reduce the gradients
            of replicated parameters with `jax.lax.pmean`.
        weights: One weight a query. A weight of 0 leaves the query out, whatever it holds.
        key_mask: False for a padded key. It is no one's negative, and a query that has it as
            its positive is left out.
        query_groups: One integer id a query. Default: the group of its positive.
        key_groups: One integer id a key. An id means the same on every device.
        negatives: "all" keys, those in the query's "same_group", or those in "other_groups".
            The positive always counts.
        num_negatives: Sample this many of those negatives for each query, uniformly and without
            replacement. A query that has fewer uses all that it has.
        key: The random key for `num_negatives`; the same one on every device.
        implementation: "xla", or "pallas" for the opt-in GPU and TPU kernels.
        block_size: How many queries are scored at once. Default: chosen for the back end.

    >>> import jax.numpy as jnp
    >>> print(f"{info_nce(jnp.zeros((4, 8)), jnp.ones((4, 8))):.4f}")  # log 4
    1.3863
    >>> print(f"{info_nce(jnp.eye(4), jnp.eye(4), temperature=0.1):.4f}")
    0.0001
    """
    inputs = Inputs(
        queries, keys, positives, temperature, weights, key_mask, query_groups, key_groups
    )
    options = axis_name, negatives, num_negatives, key, implementation, block_size
    return _call(_loss, inputs, *options)


def info_nce_with_metrics(
    queries: ArrayLike,
    keys: ArrayLike,
    positives: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    axis_name: Hashable | None = None,
    *,
    weights: ArrayLike | None = None,
    key_mask: ArrayLike | None = None,
    query_groups: ArrayLike | None = None,
    key_groups: ArrayLike | None = None,
    negatives: Negatives = "all",
    num_negatives: int | None = None,
    key: Array | None = None,
    implementation: Implementation = "xla",
    block_size: int | None = None,
) -> tuple[Float[Array, ""], InfoNCEMetrics]:
    """`info_nce` and its `InfoNCEMetrics`, from the same pass. It suits `has_aux=True`.

    >>> import jax.numpy as jnp
    >>> loss, metrics = info_nce_with_metrics(jnp.eye(4), jnp.eye(4), temperature=0.1)
    >>> print(f"{metrics.accuracy:.0%}, {metrics.bound:.2f} nats")
    100%, 1.39 nats
    """
    inputs = Inputs(
        queries, keys, positives, temperature, weights, key_mask, query_groups, key_groups
    )
    options = axis_name, negatives, num_negatives, key, implementation, block_size
    return _call(_loss_and_metrics, inputs, *options)


def _call(
    function: Any,
    inputs: Inputs,
    axis_name: Hashable | None,
    negatives: Any,
    num_negatives: Any,
    key: Any,
    implementation: Any,
    block_size: Any,
) -> Any:
    inputs = checked(inputs)
    check_negatives(inputs, negatives, num_negatives, key)
    if block_size is not None:
        check_count("block_size", block_size)
    num_keys = len(inputs.keys) * (1 if axis_name is None else jax.lax.axis_size(axis_name))
    if num_negatives is not None and num_negatives >= num_keys - 1:
        num_negatives = None
    plan = make_plan(inputs, num_keys, num_negatives, implementation, block_size)
    return function(inputs, key, axis_name, negatives, num_negatives, plan)


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _loss(inputs: Inputs, key: Array | None, *options: Any) -> Array:
    return _loss_and_metrics(inputs, key, *options)[0]


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _loss_and_metrics(
    inputs: Inputs,
    key: Array | None,
    axis_name: Hashable | None,
    negatives: Negatives,
    num_negatives: int | None,
    plan: Plan,
) -> tuple[Array, InfoNCEMetrics]:
    def gather(local: Any) -> Any:
        return local if axis_name is None else jax.lax.all_gather(local, axis_name, tiled=True)

    def total(local: Array) -> Array:
        return local if axis_name is None else jax.lax.psum(local, axis_name)

    inputs = _without_padding(inputs, plan)
    device = 0 if axis_name is None else jax.lax.axis_index(axis_name)
    keys = gather(inputs.keys).astype(plan.operand_dtype)
    queries = inputs.queries.astype(plan.operand_dtype)
    query_groups, key_groups = (None, None) if negatives == "all" else _groups(inputs)
    rows = Rows(inputs.positives + device * len(inputs.keys), query_groups)
    rule = Rule(gather(inputs.key_mask), gather(key_groups), negatives)
    counts = count_negatives(rule, rows, len(keys))
    choice: tuple = rule, rows
    if num_negatives is not None:
        assert key is not None
        devices = len(keys) // len(inputs.keys)
        sampled = sample_negatives(key, rule, rows, len(keys), num_negatives, device, devices)
        choice, counts = (rows.positives, sampled), jnp.minimum(counts, num_negatives)

    weight = total(inputs.weights.sum())
    shares = inputs.weights / jnp.where(weight == 0, 1, weight)
    loss, softmax = weighted_loss(plan.sweep, queries, keys, 1 / inputs.temperature, shares, choice)
    loss = total(loss)

    counted = inputs.weights != 0
    hits = counted & softmax.hits
    metrics = InfoNCEMetrics(
        accuracy=jnp.where(jnp.isnan(loss), jnp.nan, total(jnp.sum(shares * hits))),
        bound=total(jnp.sum(shares * jnp.log1p(counts.astype(plan.dtype)))) - loss,
        losses=jnp.where(jnp.isnan(shares), jnp.nan, jnp.where(counted, softmax.losses, 0)),
        hits=hits,
        weights=inputs.weights,
        candidates=jnp.where(counted, counts + 1, 0),
    )
    return loss, jax.lax.stop_gradient(metrics)


def _without_padding(inputs: Inputs, plan: Plan) -> Inputs:
    """Fill in defaults, zero what is left out, and turn a bad value into NaN weights."""
    queries, keys, positives, temperature, weights, key_mask, *_ = inputs
    temperature = temperature.astype(plan.dtype)
    weights = jnp.ones(len(queries), plan.dtype) if weights is None else weights.astype(plan.dtype)
    fine = (temperature > 0) & (temperature < jnp.inf) & (weights >= 0)
    if positives is None:
        positives = jnp.arange(len(queries), dtype=jnp.int32)
    else:
        positives = positives.astype(int)
        fine &= (weights == 0) | (positives >= 0) & (positives < len(keys))
        positives = jnp.clip(positives, 0, len(keys) - 1).astype(jnp.int32)
    if key_mask is not None:
        fine &= jnp.all((key_mask == 0) | (key_mask == 1))
        key_mask = key_mask.astype(bool)
        keys = jnp.where(key_mask[:, None], keys, 0)
        weights = jnp.where(key_mask[positives], weights, 0)
    if inputs.weights is not None or key_mask is not None:
        weights = jnp.where(weights == 0, 0, weights)
        queries = jnp.where(weights[:, None] == 0, 0, queries)
    return Inputs(
        queries, keys, positives, temperature, jnp.where(fine, weights, jnp.nan), key_mask,
        inputs.query_groups, inputs.key_groups,
    )  # fmt: skip


def _groups(inputs: Inputs) -> tuple[Array, Array]:
    key_groups = inputs.key_groups.astype(int)
    if inputs.query_groups is None:
        return key_groups[inputs.positives], key_groups
    return inputs.query_groups.astype(int), key_groups
