"""Redraw each node in turn, given the groups of its events.

A node's memberships π have the conditional Dirichlet(π; a) × exp(−π·c), or nearly that, where a
is the prior plus its events and c[k] is the events that it would have as a pure member of k.
The proposal divides gamma draws by rates w and normalises them, so its density is
Dirichlet(π; a) / (π·w)^Σa. With w = c + a constant, that matches the conditional's slope, and a
Metropolis-Hastings test makes the draw exact.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxbayes.core.backend import on_cpu
from jaxbayes.core.native import native
from jaxbayes.core.trees import row, set_row
from jaxbayes.models.common.loops import dot

LEAST_DEGREE = 1e-12


class Variates(NamedTuple):
    """What is random in a pass, drawn beforehand, with a row for each node."""

    concentration: Array
    gammas: Array
    slack: Array
    """Standard exponentials, for the tests."""


def _propose(variates: Variates, node: Array, old: Array, cost: Array) -> tuple[Array, Array]:
    """A proposal, and the log-likelihood ratio that it must exceed to be accepted."""
    concentration = row(variates.concentration, node)
    total = concentration.sum()
    shift = jnp.maximum(total - (concentration * cost).sum() / total, (concentration - cost).max())
    rates = jnp.maximum(cost + shift, concentration)
    new = row(variates.gammas, node) / rates
    new /= new.sum()
    hastings = total * jnp.log((new * rates).sum() / (old * rates).sum())
    return new, -hastings - row(variates.slack, node)


def _poisson_pass(
    variates: Variates,
    memberships: Array,
    degrees: Array,
    totals: Array,
    blocks: Array,
    degree_prior: tuple[Array, Array] | None,
    *,
    assortative: bool,
) -> tuple[Array, Array, Array]:
    sides = degrees.shape[1]
    views = [blocks.T, blocks][:sides]
    between = blocks[0, -1] * (len(blocks) > 1)
    within = blocks.ravel()[:: len(blocks) + 1]

    def expected(view: Array, others: Array) -> Array:
        if assortative:
            return within * others + between * jnp.maximum(others.sum() - others, 0)
        return dot(view, others) if on_cpu() else jnp.matmul(others, view, precision="highest")

    def update(node: Array, carry: tuple) -> tuple:
        drawn, drawn_degrees, totals, accepted = carry
        old, degree = row(memberships, node), row(degrees, node)
        others = jnp.maximum(totals - degree[:, None] * old[None], 0)
        costs = [expected(view, others[-1 - side]) for side, view in enumerate(views)]
        cost = functools.reduce(jnp.add, [degree[side] * costs[side] for side in range(sides)])
        new, threshold = _propose(variates, node, old, cost)
        accept = ((old - new) * cost).sum() > threshold
        new = jnp.where(accept, new, old)
        if degree_prior is not None:
            exposure = jnp.stack([(new * cost).sum() for cost in costs])
            degree = row(degree_prior[1], node) / (degree_prior[0] + exposure)
            degree = jnp.maximum(degree, LEAST_DEGREE)
        totals = others + degree[:, None] * new[None]
        return (
            set_row(drawn, node, new),
            set_row(drawn_degrees, node, degree),
            totals,
            accepted + accept,
        )

    start = jnp.zeros_like(memberships), jnp.zeros_like(degrees), totals, jnp.int32(0)
    drawn, drawn_degrees, _, accepted = lax.fori_loop(0, len(memberships), update, start)
    return drawn, drawn_degrees, accepted


def poisson_pass(
    variates: Variates,
    memberships: Array,
    degrees: Array,
    blocks: Array,
    degree_prior: tuple[Array, Array] | None,
    assortative: bool,
) -> tuple[Array, Array, Array]:
    """New memberships and degrees, and how many proposals were accepted.

    All non-links enter through each group's total, which is why the cost follows the links.
    `degree_prior` is the prior's rate and a gamma draw for each degree, or None to keep them.
    """
    totals = jnp.matmul(degrees.T, memberships, precision="highest")
    loop = native(functools.partial(_poisson_pass, assortative=assortative))
    return loop(variates, memberships, degrees, totals, blocks, degree_prior)


def bernoulli_pass(
    variates: Variates, memberships: Array, absent: list[Array], blocks: Array
) -> tuple[Array, Array]:
    """New memberships, and how many proposals were accepted.

    `absent` marks each node's non-links as a source and, if directed, as a target.
    """
    product = functools.partial(jnp.matmul, precision="highest")
    views = list(zip(absent, [blocks, blocks.T], strict=False))

    def update(node: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        memberships, accepted = carry
        old = row(memberships, node)
        masks = [(row(marks, node).astype(old.dtype), view) for marks, view in views]
        cost = jnp.stack([product(view, product(mask, memberships)) for mask, view in masks]).sum(0)
        new, threshold = _propose(variates, node, old, cost)
        gain = jnp.zeros((), old.dtype)
        for mask, view in masks:
            after, before = (product(memberships, product(shares, view)) for shares in (new, old))
            gain += (mask * jnp.log1p((before - after) / (1 - before))).sum()
        accept = gain > threshold
        return set_row(memberships, node, jnp.where(accept, new, old)), accepted + accept

    return lax.fori_loop(0, len(memberships), update, (memberships, jnp.int32(0)))
