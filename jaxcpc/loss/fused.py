"""The weighted sum of InfoNCE losses, with its gradients made in the same pass.

The loss is a scalar, so its derivative is an inner product with gradients that a sweep can make
while a block of scores is in cache. That takes three matrix products, as the unfused loss does,
where recomputing the scores takes four. The rule is a `custom_jvp`: JAX transposes it to a
scaling, and forward mode works too, which a `custom_vjp` would forbid.

A sweep sums over the negatives alone. The positive joins afterwards, so that a loss near zero
and its gradient are not differences of large numbers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcpc.loss.negatives import Rule


class Features(NamedTuple):
    """What a sweep scores, or the gradients in it before they are divided by the temperature."""

    queries: Array
    keys: Array
    shared_keys: Array | None = None


class Softmax(NamedTuple):
    """Each query's softmax, with scores measured from a reference that no score exceeds."""

    lead: Array
    """The reference less the positive's score."""
    mass: Array
    """The sum over the other candidates of exp(score − the reference)."""
    hits: Array
    """Whether a positive scores above every negative."""
    best_positive: Array | None = None
    """With several positives, the best one's score less that of the one which the sweep used."""

    @property
    def normaliser(self) -> Array:
        return self.mass + jnp.exp(-self.lead)

    @property
    def losses(self) -> Array:
        return self.lead + jnp.log1p(self.mass + jnp.expm1(-self.lead))


def normalised(lead: Array, mass: Array, hits: Array, best: Array | None) -> tuple[Softmax, Array]:
    """The softmax from any reference, and the factor by which moving that reference scales odds."""
    move = jnp.maximum(jnp.log(jax.lax.stop_gradient(mass)), -jax.lax.stop_gradient(lead))
    factor = jnp.exp(-move)
    return Softmax(lead + move, mass * factor, hits, best), factor


class Weights(NamedTuple):
    """How each query's softmax enters the loss."""

    shares: Array
    """The weights, over their sum."""
    hard_log_odds: Array | None
    """log Σ exp(score − the positive's) over the hard negatives, which no sweep sees."""

    def losses(self, softmax: Softmax) -> Array:
        if self.hard_log_odds is None:
            return softmax.losses
        return jnp.logaddexp(softmax.losses, self.hard_log_odds)

    def per_odds(self, softmax: Softmax) -> Array:
        """What turns a candidate's odds into the derivative of the loss in its score."""
        if self.hard_log_odds is None:
            return self.shares / softmax.normaliser
        swept = jax.nn.sigmoid(softmax.losses - self.hard_log_odds)
        return self.shares * swept / softmax.normaliser


def with_positives(
    gradients: Features, features: Features, positives: Array, slopes: Array
) -> Features:
    """Add the positives' part, given the derivative of the loss in each positive's score."""
    return gradients._replace(
        queries=gradients.queries + slopes[:, None] * features.keys[positives],
        keys=gradients.keys.at[positives].add(slopes[:, None] * features.queries),
    )


# sweep(features, scale, weights, rule, rows) -> (softmax, gradients): no weights, no gradients.
# The symmetric sweep has a pair of weights, of rows and of softmaxes, one for each direction.
Sweep = Callable[[Features, Array, Any, Rule, Any], tuple[Any, Features | None]]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def weighted_loss(
    sweep: Sweep, features: Features, scale: Array, weights: Any, rule: Rule, rows: Any
) -> tuple[Array, Any]:
    """Return Σ weight × loss, and the softmax, which carries no gradient."""
    softmax, _ = sweep(features, scale, None, rule, rows)
    return _total(softmax, weights), softmax


@weighted_loss.defjvp
def _weighted_loss_jvp(sweep: Sweep, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    features, scale, weights, rule, rows = primals
    softmax, gradients = sweep(features, scale, weights, rule, rows)
    assert gradients is not None

    def inner(gradient: Array, tangent: Array) -> Array:
        return jnp.sum(gradient * tangent.astype(scale.dtype))

    loss, change = jax.jvp(partial(_total, softmax), (weights,), (tangents[2],))
    change += inner(gradients.queries, features.queries) * tangents[1]
    for gradient, tangent in zip(gradients, tangents[0], strict=True):
        if gradient is not None:
            change += inner(scale * gradient, tangent)
    still = jax.tree.map(jax.custom_derivatives.zero_from_primal, softmax)
    return (loss, softmax), (change, still)


def _total(softmax: Any, weights: Any) -> Array:
    if isinstance(weights, Weights):
        return jnp.sum(weights.shares * weights.losses(softmax))
    return _total(softmax[0], weights[0]) + _total(softmax[1], weights[1])
