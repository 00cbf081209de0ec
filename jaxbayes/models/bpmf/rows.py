"""Draw every user's vector given the items, or the reverse.

A vector is a bias followed by the factors. Its conditional is a Bayesian linear regression whose
features are (1, the partner's factors) and whose target is the rating less the partner's bias.
All that the regression needs is the Gram matrix of (features, target).

Ratings are sorted by row and cut into short segments, so cost is linear however skewed the rows
are. A CPU takes the rows in turn, with each Gram matrix in cache. An accelerator multiplies
many segments at once.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes.core.native import native
from jaxbayes.core.trees import row, set_row
from jaxbayes.models.common.loops import dot

_LANES = 64
"""Rows that a CPU solves side by side."""
_CACHE_BYTES = 2**20
"""A larger table of partners outgrows a core's own cache."""
_TILE = 2**22
"""The most values that the accelerator's pass gathers at once."""


class Side(NamedTuple):
    """The ratings of each user, or of each item, in segments of equal length."""

    partners: Array
    """(segments, length). Padding is the number of partners."""
    values: Array
    starts: Array
    """(rows + 1,): each row's first segment."""


def arrange(
    rows: np.ndarray, partners: np.ndarray, values: np.ndarray, shape: tuple[int, int], length: int
) -> Side:
    """Lay ratings out by row."""
    order = np.argsort(rows, kind="stable")
    sizes = np.bincount(rows, minlength=shape[0])
    starts = np.concatenate([[0], np.cumsum(-(-sizes // length))])
    places = np.repeat(starts[:-1] * length - (np.cumsum(sizes) - sizes), sizes)
    places += np.arange(len(rows))
    laid = np.full((starts[-1], length), shape[1], np.int32)
    laid_values = np.zeros(laid.shape, values.dtype)
    laid.ravel()[places], laid_values.ravel()[places] = partners[order], values[order]
    return Side(laid, laid_values, starts.astype(np.int32))  # type: ignore[arg-type]


def owners(side: Side) -> Array:
    """The row of each segment."""
    marks = jnp.zeros(len(side.partners), jnp.int32).at[side.starts[1:-1]].add(1, mode="drop")
    return jnp.cumsum(marks)


def _table(others: Array, width: int) -> Array:
    """(1, factors, −bias) for each partner, and a last row of zeros for padding."""
    table = jnp.concatenate([jnp.ones_like(others[:, :1]), others[:, 1:], -others[:, :1]], 1)
    return jnp.pad(table, ((0, 1), (0, width - table.shape[1])))


def _solve(system: Array, noise: Array) -> Array:
    """Draws from N(P⁻¹b, P⁻¹) by Gaussian elimination, each followed by −1.

    `system` is P beside b. Its last axis runs over independent problems, and is what vectorises.
    """
    size = len(system)

    def eliminate(j: Array, system: Array) -> Array:
        pivots = row(system, j)
        factors = pivots / row(pivots, j)[None]

        def subtract(i: Array, system: Array) -> Array:
            return set_row(system, i, row(system, i) - row(factors, i)[None] * pivots)

        return lax.fori_loop(j + 1, size, subtract, system)

    system = lax.fori_loop(0, size - 1, eliminate, system)

    def substitute(step: Array, vectors: Array) -> Array:
        line = row(system, j := size - 1 - step)
        pivot = row(line, j)
        return set_row(
            vectors, j, (jnp.sqrt(pivot) * row(noise, j) - dot(line, vectors, j + 1)) / pivot
        )

    start = jnp.pad(jnp.zeros_like(noise), ((0, 1), (0, 0)), constant_values=-1)
    return lax.fori_loop(0, size, substitute, start)


def _prefetch(side: Side, table: Array, span: tuple[Array, Array]) -> Array:
    """Zero, computed so that the partners of these segments come into the cache.

    A loop that only reads has many misses in flight at once, where the Gram loop waits for each.
    """
    zero = jnp.zeros((), table.dtype)
    if table.size * table.dtype.itemsize <= _CACHE_BYTES:
        return zero

    def read(segment: Array, total: Array) -> Array:
        return total + sum(row(table, partner)[0] for partner in row(side.partners, segment))

    return zero * lax.fori_loop(*span, read, zero)


def _each_row(
    side: Side, table: Array, prior: Array, precision: Array, noise: Array
) -> tuple[Array, Array]:
    size, width = len(prior), table.shape[1]
    target = (jnp.arange(width) == size).astype(table.dtype)

    def add_segment(segment: Array, gram: Array) -> Array:
        partners, values = row(side.partners, segment), row(side.values, segment)
        lines = jnp.stack(
            [row(table, p) + v * target for p, v in zip(partners, values, strict=True)]
        )
        return gram + sum(line[: size + 1, None] * line[None] for line in lines)

    def draw(first: Array, noise: Array) -> tuple[Array, tuple[Array, Array]]:
        def add_row(lane: Array, grams: Array) -> Array:
            span = row(side.starts, first + lane), row(side.starts, first + lane + 1)
            zeros = jnp.full((size + 1, width), _prefetch(side, table, span))
            gram = lax.fori_loop(*span, add_segment, zeros)
            return set_row(grams, lane, gram[:, : size + 1], axis=2)

        empty = jnp.zeros((size + 1, size + 1, _LANES), table.dtype)
        grams = lax.fori_loop(0, _LANES, add_row, empty)
        vectors = _solve(prior[..., None] + precision * grams[:size], noise.T)
        errors = dot(dot(grams, vectors[:, None]), vectors)
        return first + _LANES, (vectors[:size].T, errors)

    return lax.scan(draw, jnp.int32(0), noise)[1]


def in_turn(
    side: Side, others: Array, prior: Array, precision: Array, noise: Array
) -> tuple[Array, Array]:
    """New vectors, and each row's sum of squared residuals under its new vector.

    `prior` is the prior's precision matrix beside its product with the prior mean, `precision`
    is that of a rating, and `noise` holds one standard normal for each value drawn.
    """
    count, size = noise.shape
    table = _table(others, -(-(size + 1) // 8) * 8)
    noise = jnp.pad(noise, ((0, -count % _LANES), (0, 0))).reshape(-1, _LANES, size)
    vectors, errors = native(_each_row)(side, table, prior, precision, noise)
    return vectors.reshape(-1, size)[:count], errors.ravel()[:count]


def in_tiles(
    side: Side, others: Array, prior: Array, precision: Array, noise: Array
) -> tuple[Array, Array]:
    """The same as `in_turn`, by batched matrix products and Cholesky factors."""
    (count, size), (segments, length) = noise.shape, side.partners.shape
    table = _table(others, size + 1)
    # TF32 and bfloat16 products would leave these matrices indefinite.
    einsum = functools.partial(jnp.einsum, precision="highest")
    tile = min(segments, max(1, _TILE // ((size + 1) * max(length, size + 1))))

    def tiles(values: Array, fill: int) -> Array:
        padding = [(0, -segments % tile)] + [(0, 0)] * (values.ndim - 1)
        return jnp.pad(values, padding, constant_values=fill).reshape(-1, tile, *values.shape[1:])

    def add_tile(gram: Array, parts: tuple[Array, Array, Array]) -> tuple[Array, None]:
        partners, values, rows = parts
        lines = table[partners].at[..., size].add(values)
        return gram.at[rows].add(
            einsum("sli,slj->sij", lines, lines), indices_are_sorted=True
        ), None

    parts = tiles(side.partners, len(others)), tiles(side.values, 0), tiles(owners(side), count - 1)
    gram, _ = lax.scan(add_tile, jnp.zeros((count, size + 1, size + 1), noise.dtype), parts)
    system = prior[None] + precision * gram[:, :size]
    lower = jnp.linalg.cholesky(system[..., :size])
    solve = functools.partial(jax.scipy.linalg.solve_triangular, lower, lower=True)
    vectors = solve(solve(system[..., size:]) + noise[..., None], trans=1)[..., 0]
    extended = jnp.pad(vectors, ((0, 0), (0, 1)), constant_values=-1)
    return vectors, einsum("ri,rij,rj->r", extended, gram, extended)
