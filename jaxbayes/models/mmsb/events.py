"""The latent events behind a network, and the groups in which their two ends took part."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxbayes.core.noise import Stream

_BLOCK = 2**17
"""Events × groups that are weighed at once: a few blocks of this size stay in cache."""
_TILE = 2**12


class Tally(NamedTuple):
    by_node: Array
    """(nodes, groups): how often each node took part as a member of each group."""
    by_block: Array
    """(groups, groups): events by the groups of their source and their target."""


def poisson_counts(noise: Stream, rates: Array, at_least_one: Array) -> Array:
    """Poisson draws, conditioned on not being 0 where `at_least_one` is set.

    They count a unit process's arrivals before the rate. Tiles keep one large rate from
    lengthening the loop for all.
    """
    size, dtype = len(rates), rates.dtype
    tile = min(size, _TILE)
    chance = jnp.where(at_least_one, -jnp.expm1(-rates), 1)
    left = rates + jnp.log1p(-noise.fork(0).uniform((size,), dtype) * chance)
    left = jnp.where(at_least_one, jnp.maximum(left, 0), left)

    def count(part: tuple[Array, Array]) -> Array:
        def arrive(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            step, left, counts = carry
            wait = noise.fork(1 + part[0]).fork(step).exponential((tile,), dtype)
            return step + 1, left - wait, counts + (left >= 0)

        start = jnp.int32(0), part[1], jnp.zeros(tile, jnp.int32)
        # The bound is never met by a sound chain; it stops one that has overflowed.
        return lax.while_loop(lambda c: (c[1] >= 0).any() & (c[0] < 2**14), arrive, start)[2]

    tiles = jnp.pad(left, (0, -size % tile), constant_values=-1).reshape(-1, tile)
    return lax.map(count, (jnp.arange(len(tiles)), tiles)).ravel()[:size]


def _choose(weights: Array, uniform: Array) -> Array:
    """One column a row, in proportion to the weights. A product is a CPU's fastest running sum."""
    size = weights.shape[1]
    sums = jnp.matmul(weights, jnp.tri(size, dtype=weights.dtype).T, precision="highest")
    return (sums[:, :-1] < uniform[:, None] * sums[:, -1:]).sum(1, dtype=jnp.int32)


def assign(
    noise: Stream, sources: Array, targets: Array, counts: Array, memberships: Array, blocks: Array
) -> Tally:
    """Draw the groups (k, l) of each event, ∝ π[source, k] blocks[k, l] π[target, l]."""
    groups = len(blocks)
    block = min(len(counts), max(256, _BLOCK // groups))
    ends = jnp.cumsum(counts)
    affinities = jnp.matmul(memberships, blocks.T, precision="highest")

    def add(number: Array, tally: Tally) -> Tally:
        events = number * block + jnp.arange(block, dtype=jnp.int32)
        pairs = jnp.minimum(jnp.searchsorted(ends, events, side="right"), len(ends) - 1)
        source, target, real = sources[pairs], targets[pairs], (events < ends[-1]).astype(jnp.int32)
        uniform = noise.fork(number).uniform((2, block), blocks.dtype)
        sent = _choose(memberships[source] * affinities[target], uniform[0])
        received = _choose(blocks[sent] * memberships[target], uniform[1])
        by_node = tally.by_node.at[source, sent].add(real).at[target, received].add(real)
        return Tally(by_node, tally.by_block.at[sent, received].add(real))

    empty = Tally(jnp.zeros(memberships.shape, jnp.int32), jnp.zeros(blocks.shape, jnp.int32))
    return lax.fori_loop(0, -(-ends[-1] // block), add, empty)
