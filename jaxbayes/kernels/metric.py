"""The linear map A that turns a standard normal into the posterior's shape.

Kernels move in whitened coordinates, so the inverse mass matrix is A Aᵀ. A is a diagonal `scale`
times a symmetric correction, which is absent, dense, or the identity plus a few directions.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.target.inputs import on_cpu
from jaxbayes.target.trees import Array, row

RANK_BLOCK = 8
"""A CPU applies directions this many at a time, so that unused ones cost nothing."""


def _dot(a: Array, b: Array) -> Array:
    # TF32 would round a strongly correlated metric into another one.
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


class Dense(NamedTuple):
    """A symmetric matrix and its inverse."""

    matrix: Array
    inverse: Array

    def apply(self, vector: Array, inverse: bool) -> Array:
        return _dot(self.inverse if inverse else self.matrix, vector)


class LowRank(NamedTuple):
    """I + Uᵀ diag(stretch − 1) U, of which the first `blocks` blocks of directions count."""

    directions: Array
    """(most blocks, RANK_BLOCK, size), orthonormal or zero."""
    stretch: Array
    """1 for a direction that does not count."""
    blocks: Array

    def apply(self, vector: Array, inverse: bool) -> Array:
        stretch = 1 / self.stretch if inverse else self.stretch
        if on_cpu():
            return _stretched(self._replace(stretch=stretch), vector)
        # A GPU asks the host at each turn of a loop, which costs more than the unused directions.
        directions = self.directions.reshape(-1, len(vector))
        return vector + _dot((stretch.ravel() - 1) * _dot(directions, vector), directions)


@jax.custom_vjp
def _stretched(matrix: LowRank, vector: Array) -> Array:
    def add(block: Array, result: Array) -> Array:
        directions, stretch = (row(x, block) for x in matrix[:2])
        return result + _dot((stretch - 1) * _dot(directions, vector), directions)

    return lax.fori_loop(jnp.zeros_like(matrix.blocks), matrix.blocks, add, vector)


# JAX cannot reverse a loop of run-time length, but a symmetric map is its own transpose.
_stretched.defvjp(
    lambda matrix, vector: (_stretched(matrix, vector), matrix),
    lambda matrix, cotangent: (None, _stretched(matrix, cotangent)),
)


class Metric(NamedTuple):
    """A = diag(scale) @ correction."""

    scale: Array
    correction: Dense | LowRank | None = None

    def _correct(self, vector: Array, inverse: bool = False) -> Array:
        return vector if self.correction is None else self.correction.apply(vector, inverse)

    def spread(self, move: Array) -> Array:
        """A whitened move, as a move of the point: A @ move."""
        return self.scale * self._correct(move)

    def whiten(self, gradient: Array) -> Array:
        """A gradient at the point, as one in whitened coordinates: Aᵀ @ gradient."""
        return self._correct(self.scale * gradient)

    def unwhiten(self, gradient: Array) -> Array:
        """The inverse of `whiten`."""
        return self._correct(gradient, inverse=True) / self.scale


def from_inverse_mass(inverse_mass: Any, size: int, dtype: Any) -> Metric:
    """The metric of a user's vector or matrix, or the identity for None."""
    if inverse_mass is None:
        return Metric(np.ones(size, dtype))
    matrix = np.asarray(inverse_mass, float)
    if matrix.shape not in ((), (size,), (size, size)):
        raise ValueError(
            f"inverse_mass has shape {matrix.shape}, but there are {size} unconstrained "
            f"coordinates. Pass shape ({size},) or ({size}, {size})."
        )
    variances = np.diag(matrix) if matrix.ndim == 2 else np.broadcast_to(matrix, size)
    if np.isfinite(matrix).all() and (variances > 0).all():
        scale = np.sqrt(variances)
        if matrix.ndim < 2:
            return Metric(scale.astype(dtype))
        correlation = matrix / np.outer(scale, scale)
        values, vectors = np.linalg.eigh(correlation)
        if values.min() > 0 and np.allclose(correlation, correlation.T, atol=1e-5):
            roots = [((vectors * values**power) @ vectors.T).astype(dtype) for power in (0.5, -0.5)]
            return Metric(scale.astype(dtype), Dense(*roots))
    raise ValueError("inverse_mass must be positive, or a symmetric positive definite matrix.")
