"""The linear map A that turns a standard normal into the posterior's shape.

Kernels move in whitened coordinates, so the inverse mass matrix is A Aᵀ. A is a diagonal `scale`
times a symmetric correction, which is absent, dense, or the identity plus a few directions.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jaxbayes.core.backend import on_cpu
from jaxbayes.core.trees import Array, row

RANK_BLOCK = 8
"""A CPU applies directions this many at a time, so that unused ones cost nothing."""
_LARGEST_MATRIX = 256


def _dot(a: Array, b: Array) -> Array:
    # TF32 would round a strongly correlated metric into another one.
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


class Dense(NamedTuple):
    """A symmetric matrix and its inverse."""

    matrix: Float[Array, "size size"]
    inverse: Float[Array, "size size"]

    def apply(self, vector: Array, inverse: bool) -> Array:
        return _dot(self.inverse if inverse else self.matrix, vector)


class LowRank(NamedTuple):
    """I + Uᵀ diag(stretch − 1) U, of which the first `blocks` blocks of directions count."""

    directions: Float[Array, "most_blocks RANK_BLOCK size"]
    """Orthonormal, or zero."""
    stretch: Float[Array, "most_blocks RANK_BLOCK"]
    """1 for a direction that does not count."""
    blocks: Int[Array, ""]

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

    scale: Float[Array, " size"]
    correction: Dense | LowRank | None = None

    def _correct(self, vector: Array, inverse: bool = False) -> Array:
        return vector if self.correction is None else self.correction.apply(vector, inverse)

    def spread(self, move: Float[Array, " size"]) -> Float[Array, " size"]:
        """A whitened move, as a move of the point: A @ move."""
        return self.scale * self._correct(move)

    def whiten(self, gradient: Float[Array, " size"]) -> Float[Array, " size"]:
        """A gradient at the point, as one in whitened coordinates: Aᵀ @ gradient."""
        return self._correct(self.scale * gradient)

    def unwhiten(self, gradient: Float[Array, " size"]) -> Float[Array, " size"]:
        """The inverse of `whiten`."""
        return self._correct(gradient, inverse=True) / self.scale

    @classmethod
    def of(cls, inverse_mass: Any, size: int, dtype: Any) -> "Metric":
        """The metric of a user's vector or matrix, or the identity for None."""
        if inverse_mass is None:
            return cls(np.ones(size, dtype))
        if isinstance(inverse_mass, Metric):
            _require_shape(inverse_mass.scale.shape, size)
            return jax.tree.map(lambda x: x.astype(dtype) if x.ndim else x, inverse_mass)
        xp = jnp if isinstance(inverse_mass, jax.core.Tracer) else np
        matrix = xp.asarray(inverse_mass, float)
        _require_shape(matrix.shape, size)
        variances = xp.diag(matrix) if matrix.ndim == 2 else xp.broadcast_to(matrix, size)
        _require_positive(xp is jnp or (np.isfinite(matrix).all() and (variances > 0).all()))
        scale = xp.sqrt(variances)
        if matrix.ndim < 2:
            return cls(scale.astype(dtype))
        correlation = matrix / xp.outer(scale, scale)
        values, vectors = xp.linalg.eigh(correlation)
        _require_positive(
            xp is jnp or (values.min() > 0 and np.allclose(correlation, correlation.T, atol=1e-5))
        )
        roots = [((vectors * values[None] ** p) @ vectors.T).astype(dtype) for p in (0.5, -0.5)]
        return cls(scale.astype(dtype), Dense(*roots))

    def root(self) -> np.ndarray:
        """A, as a NumPy matrix."""
        scale, correction = np.asarray(self.scale, float), self.correction
        if isinstance(correction, LowRank):
            directions = np.asarray(correction.directions, float).reshape(-1, len(scale))
            stretched = directions.T * (correction.stretch.ravel() - 1) @ directions
            return scale[:, None] * (np.eye(len(scale)) + stretched)
        return np.diag(scale) if correction is None else scale[:, None] * correction.matrix

    def log_determinant(self) -> float:
        """Of A, on the host."""
        correction, total = self.correction, np.log(np.asarray(self.scale, float)).sum()
        if isinstance(correction, Dense):
            return total + np.linalg.slogdet(np.asarray(correction.matrix, float))[1]
        return total + (0.0 if correction is None else np.log(correction.stretch).sum())

    def inverse_mass(self) -> Any:
        """A Aᵀ in NumPy: a matrix, or its diagonal if that is all; or itself if it is too large."""
        correction = self.correction
        if correction is None or (isinstance(correction, LowRank) and not correction.blocks):
            return np.asarray(self.scale, float) ** 2
        if isinstance(correction, LowRank) and len(self.scale) > _LARGEST_MATRIX:
            return self
        return (root := self.root()) @ root.T


def _require_shape(shape: tuple[int, ...], size: int) -> None:
    if shape not in ((), (size,), (size, size)):
        raise ValueError(
            f"inverse_mass has shape {shape}, but there are {size} unconstrained "
            f"coordinates. Pass shape ({size},) or ({size}, {size})."
        )


def _require_positive(holds: Any) -> None:
    if not holds:
        raise ValueError("inverse_mass must be positive, or a symmetric positive definite matrix.")
