"""Supports for covariance and correlation matrices, and the LKJ density."""

import math

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln

from jaxbayes.core.trees import Array, namespace
from jaxbayes.target.support import Builtin, Shape, tolerance


class CorrelationCholesky(Builtin):
    """Partial correlations through tanh. Densities are over the entries below the diagonal."""

    name = "correlation_cholesky"
    demand = "lower triangular, with a positive diagonal and rows of length 1, like the identity"
    _bounded = True

    def free_shape(self, shape: Shape) -> Shape:
        if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] < 2:
            raise ValueError("a square matrix of size 2 or more")
        return (*shape[:-2], shape[-1] * (shape[-1] - 1) // 2)

    def constrain(self, free: Array) -> tuple[Array, Array]:
        xp = namespace(free)
        size = (1 + math.isqrt(1 + 8 * free.shape[-1])) // 2
        below = np.tril_indices(size, -1)
        source = np.zeros((size, size), int)
        source[below] = np.arange(free.shape[-1])
        angles = xp.tril(free[..., source], -1)
        log_sech = math.log(2) - xp.logaddexp(angles, -angles)
        log_left = xp.cumsum(log_sech, -1) - log_sech
        identity = np.eye(size, dtype=free.dtype).reshape((1,) * (free.ndim - 1) + (size, size))
        value = (xp.tanh(angles) + identity) * xp.exp(log_left)
        return value, xp.tril(2 * log_sech + log_left, -1)

    def unconstrain(self, value: Array) -> Array:
        xp = namespace(value)
        rows, columns = np.tril_indices(value.shape[-1], -1)
        # Summing from the right avoids the cancellation in 1 - (the squares to the left).
        to_the_right = xp.cumsum(value[..., ::-1] ** 2, -1)[..., ::-1]
        return xp.arcsinh(value[..., rows, columns] / xp.sqrt(to_the_right[..., rows, columns + 1]))

    def contains(self, value: Array) -> Array:
        xp = namespace(value)
        unit = abs((value**2).sum(-1) - 1) < tolerance(value)
        return unit & (xp.diagonal(value, 0, -2, -1) > 0) & (xp.triu(value, 1) == 0).all(-1)


class Covariance(Builtin):
    """Σ = L Lᵀ, where L is a unit lower triangle whose rows are then scaled.

    The variables' units therefore only shift the coordinates of the diagonal. Densities are over
    the entries on and below the diagonal, and the Jacobian is ∏ᵢ 2 Lᵢᵢ^(size + 1).
    """

    name = "covariance"
    demand = "symmetric and positive definite, like the identity"

    def free_shape(self, shape: Shape) -> Shape:
        if len(shape) < 2 or shape[-1] != shape[-2]:
            raise ValueError("a square matrix")
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)

    def constrain(self, free: Array) -> tuple[Array, Array]:
        xp, size = namespace(free), (math.isqrt(1 + 8 * free.shape[-1]) - 1) // 2
        source = np.zeros((size, size), int)
        source[np.tril_indices(size, -1)] = np.arange(size, free.shape[-1])
        identity = np.eye(size, dtype=free.dtype).reshape((1,) * (free.ndim - 1) + (size, size))
        log_diagonal = free[..., :size]
        factor = xp.exp(log_diagonal)[..., None] * (xp.tril(free[..., source], -1) + identity)
        product = factor @ factor.mT
        return (product + product.mT) / 2, (size + 1) * log_diagonal + math.log(2)

    def unconstrain(self, value: Array) -> Array:
        xp, factor = namespace(value), _cholesky(value)
        diagonal, below = xp.diagonal(factor, 0, -2, -1), np.tril_indices(value.shape[-1], -1)
        return xp.concatenate([xp.log(diagonal), (factor / diagonal[..., None])[..., *below]], -1)

    def contains(self, value: Array) -> Array:
        xp = namespace(value)
        sd = xp.sqrt(abs(xp.diagonal(value, 0, -2, -1)))
        symmetric = abs(value - value.mT) <= tolerance(value) * sd[..., None] * sd[..., None, :]
        return symmetric.all(-1) & (xp.diagonal(_cholesky(value), 0, -2, -1) > 0)


def _cholesky(matrices: Array) -> Array:
    """NaN for a matrix that has no factor, where NumPy's own would fail the whole stack."""
    if namespace(matrices) is jnp:
        return jnp.linalg.cholesky(matrices)
    factor = np.zeros(matrices.shape, np.result_type(matrices, 0.0))
    with np.errstate(all="ignore"):
        for j in range(matrices.shape[-1]):
            column = matrices[..., j:, j] - (factor[..., j:, :j] * factor[..., j, None, :j]).sum(-1)
            factor[..., j:, j] = column / np.sqrt(column[..., :1])
    return factor


def lkj_logpdf(factor: Array, concentration: Array = 1.0) -> Array:
    """The normalised LKJ log-density of a `correlation_cholesky` factor, or of each in a stack.

    The correlation matrix `factor @ factor.T` then has a density proportional to its determinant
    to the power `concentration` − 1 (Lewandowski, Kurowicka and Joe, 2009). So 1 is uniform over
    correlation matrices, and larger values favour weak correlations.

    >>> f"{jnp.exp(lkj_logpdf(np.eye(2))):.2f}"  # One correlation, uniform between -1 and 1.
    '0.50'
    """
    factor = jnp.asarray(factor, float)
    if factor.ndim < 2 or factor.shape[-1] != factor.shape[-2]:
        raise ValueError(f"factor must be a square matrix, but its shape is {factor.shape}.")
    if namespace(concentration) is np and not np.all(np.asarray(concentration) > 0):
        raise ValueError(f"concentration must be positive, but it is {concentration}.")
    size = factor.shape[-1]
    rows: Array = np.arange(1, size)
    diagonal, rows, concentration = jnp.broadcast_arrays(
        jnp.diagonal(factor, 0, -2, -1)[..., 1:], rows, jnp.asarray(concentration, float)[..., None]
    )
    # Column k holds size − k partial correlations, each symmetric beta between -1 and 1.
    shape = concentration + (size - 1 - rows) / 2
    log_normaliser = (size - rows) * ((2 * shape - 1) * math.log(2) + betaln(shape, shape))
    return (2 * (shape - 1) * jnp.log(diagonal) - log_normaliser).sum(-1)
