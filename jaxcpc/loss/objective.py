"""The compiled loss: one or two directions around a sweep, and their metrics."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcpc.loss.checks import Inputs
from jaxcpc.loss.devices import on_automatic_axes, total
from jaxcpc.loss.direction import Direction, mirrored, only, prepare
from jaxcpc.loss.fused import Features, Softmax, weighted_loss
from jaxcpc.loss.options import Options
from jaxcpc.loss.plan import Plan


class InfoNCEMetrics(NamedTuple):
    """What `info_nce_with_metrics` reports. None of it carries a gradient.

    The scalars are weighted means over every device. The arrays hold this device's queries, and
    are 0 for a query that is left out. In the symmetric loss the keys are queries too, and follow
    them in each array.
    """

    accuracy: Float[Array, ""]
    """How often a positive scores above every negative. A tie is a miss."""
    bound: Float[Array, ""]
    """log N − loss in nats, where N counts a query's positives and its negatives."""
    losses: Float[Array, " queries"]
    hits: Bool[Array, " queries"]
    weights: Float[Array, " queries"]
    """The weights as given, but 0 for a query with no positive."""
    candidates: Int[Array, " queries"]
    """Each query's N."""


@partial(jax.jit, static_argnums=(2, 3))
def loss_alone(inputs: Inputs, key: Array | None, options: Options, plan: Plan) -> Array:
    return loss_and_metrics(inputs, key, options, plan)[0]


@partial(jax.jit, static_argnums=(2, 3))
def loss_and_metrics(
    inputs: Inputs, key: Array | None, options: Options, plan: Plan
) -> tuple[Array, InfoNCEMetrics]:
    return on_automatic_axes(partial(_objective, options, plan), plan.layout, inputs, key)


def _objective(
    options: Options, plan: Plan, inputs: Inputs, key: Array | None
) -> tuple[Array, InfoNCEMetrics]:
    scalars = {name: getattr(inputs, name) for name in ("temperature", "label_smoothing")}
    inputs = inputs._replace(**jax.tree.map(lambda value: value.astype(plan.dtype), scalars))
    sides = [inputs, mirrored(inputs)] if options.symmetric else [inputs]
    directions = [prepare(side, options, key) for side in sides]
    loss, softmaxes = _swept(inputs, directions, plan)
    per_query = zip(*map(_per_query, directions, softmaxes), strict=True)
    shares, corrections, losses, hits, weights, candidates = map(jnp.concatenate, per_query)

    def mean(values: Array) -> Array:
        return total(jnp.sum(shares * values), options.axis_name)

    loss = total(loss + jnp.sum(shares * corrections), options.axis_name)
    accuracy = jnp.where(jnp.isnan(loss), jnp.nan, mean(hits))
    bound = mean(jnp.log(jnp.maximum(candidates, 1).astype(plan.dtype))) - loss
    metrics = InfoNCEMetrics(accuracy, bound, losses, hits, weights, candidates)
    return loss, jax.lax.stop_gradient(metrics)


def _swept(inputs: Inputs, directions: list[Direction], plan: Plan) -> tuple[Array, list[Softmax]]:
    """This device's part of the loss before its corrections, and each direction's softmax."""
    forward, scale = directions[0], 1 / inputs.temperature

    def run(queries: Array, weights: Any, rows: Any) -> tuple[Array, Any]:
        features = Features(queries, forward.keys, inputs.shared_keys)
        features = jax.tree.map(lambda array: array.astype(plan.operand_dtype), features)
        return weighted_loss(plan.sweep, features, scale, weights, forward.rule, rows)

    if len(directions) == 1:
        loss, softmax = run(forward.queries, forward.weights, forward.rows)
        return loss, [softmax]
    # A query of weight 0 is still a negative of the keys, so only padding is zeroed.
    queries, reverse = only(forward.rows.mask, inputs.queries), directions[1]
    return run(queries, (forward.weights, reverse.weights), (forward.rows, reverse.rows))


def _per_query(direction: Direction, softmax: Softmax) -> tuple[Array, ...]:
    shares, counted = direction.weights.shares, direction.given_weights != 0
    losses = direction.weights.losses(softmax) + direction.corrections
    return (
        shares,
        direction.corrections,
        jnp.where(jnp.isnan(shares), jnp.nan, jnp.where(counted, losses, 0)),
        counted & direction.hits(softmax),
        direction.given_weights,
        jnp.where(counted, direction.candidates, 0),
    )
