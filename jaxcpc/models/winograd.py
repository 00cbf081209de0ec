"""Winograd's minimal filter F(4, 2), for convolutions whose kernel is twice their stride.

Cut into frames of one stride, such a convolution is y[t] = x[t − 1] @ w₀ + x[t] @ w₁. Four
outputs are then the middle of a product of polynomials, which five matrix products give where
the plain form takes eight. All of the paper's audio encoder has this shape.

Later frames cancel from an output only up to rounding, so this is used in training alone, and
`encode` stays exactly causal.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

_POINTS = (0.0, 1.0, -1.0, 0.5)


def suits(inputs: Array, kernel: Array, stride: int) -> bool:
    """Whether the products outweigh the transforms, in a type that can bear them."""
    wide = min(kernel.shape[1:]) >= 256 and kernel.dtype == jnp.float32
    return wide and len(kernel) == 2 * stride and inputs.shape[1] >= 4 * stride


def causal_convolution(inputs: Array, kernel: Array, stride: int) -> Array:
    """Of inputs (batch, time, channels), padded on the left by one stride."""
    size, time, channels = inputs.shape
    outputs, width = time // stride, stride * channels
    whole = jnp.pad(inputs[:, : outputs * stride], ((0, 0), (0, -outputs % 4 * stride), (0, 0)))
    frames = jnp.unstack(whole.reshape(size, -1, 4, width), axis=2)
    before = jnp.pad(frames[-1][:, :-1], ((0, 0), (1, 0), (0, 0)))
    data = _combine(np.linalg.inv(_evaluation(5)).T, [before, *frames])
    weights = _combine(_evaluation(2), jnp.unstack(kernel.reshape(2, width, -1)))
    products = [x.reshape(-1, width) @ w for x, w in zip(data, weights, strict=True)]
    tiles = jnp.stack(_combine(_evaluation(4).T, products), axis=1)
    return tiles.reshape(size, -1, kernel.shape[-1])[:, :outputs]


def _evaluation(coefficients: int) -> np.ndarray:
    """The matrix that evaluates a polynomial at the four points and at infinity."""
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


def _combine(matrix: np.ndarray, parts: Sequence[Array]) -> list:
    return [
        sum(float(factor) * part for factor, part in zip(row, parts, strict=True) if factor)
        for row in matrix.round(12)
    ]
