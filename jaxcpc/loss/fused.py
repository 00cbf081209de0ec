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


class Softmax(NamedTuple):
    """Each query's softmax, in two numbers and a verdict."""

    lead: Array
    """The largest score, the positive's included, less the positive's."""
    mass: Array
    """The sum over the negatives of exp(score − the largest score)."""
    hits: Array
    """Whether the positive scores above every negative."""

    @property
    def normaliser(self) -> Array:
        return self.mass + jnp.exp(-self.lead)

    @property
    def losses(self) -> Array:
        return self.lead + jnp.log1p(self.mass + jnp.expm1(-self.lead))


class Pulls(NamedTuple):
    """With c = weight × (probability − 1 at the positive): `c @ keys` and `c.T @ queries`."""

    on_queries: Array
    on_keys: Array


def with_positives(
    pulls: Pulls, softmax: Softmax, queries: Array, keys: Array, weights: Array, positives: Array
) -> Pulls:
    """Add the positives' part to pulls that were summed over the negatives."""
    missed = (weights * softmax.mass / softmax.normaliser)[:, None]
    return Pulls(
        pulls.on_queries - missed * keys[positives],
        pulls.on_keys.at[positives].add(-missed * queries),
    )


# sweep(queries, keys, scale, weights, choice): no weights, no pulls.
Sweep = Callable[[Array, Array, Array, Array | None, Any], tuple[Softmax, Pulls | None]]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def weighted_loss(
    sweep: Sweep,
    queries: Array,
    keys: Array,
    scale: Array,
    weights: Array,
    choice: Any,
) -> tuple[Array, Softmax]:
    """Return Σ weight × loss, and the softmax, which carries no gradient."""
    softmax, _ = sweep(queries, keys, scale, None, choice)
    return jnp.sum(weights * softmax.losses), softmax


@weighted_loss.defjvp
def _weighted_loss_jvp(sweep: Sweep, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    queries, keys, scale, weights, choice = primals
    softmax, pulls = sweep(queries, keys, scale, weights, choice)
    assert pulls is not None
    on_queries, on_keys = pulls
    gradients = (
        scale * on_queries,
        scale * on_keys,
        jnp.sum(on_queries * queries.astype(scale.dtype)),
        softmax.losses,
    )
    change = sum(
        jnp.sum(gradient * tangent.astype(scale.dtype))
        for gradient, tangent in zip(gradients, tangents[:4], strict=True)
    )
    still = jax.tree.map(jax.custom_derivatives.zero_from_primal, softmax)
    return (jnp.sum(weights * softmax.losses), softmax), (change, still)
