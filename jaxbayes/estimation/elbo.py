"""The evidence lower bound of a Gaussian, for variational fits of models and of networks."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxbayes.core.trees import Array


def spread(root: Array, rows: Float[Array, "draws size"]) -> Float[Array, "draws size"]:
    """`root` times each row. A `root` with one axis is a diagonal."""
    return rows * root[None] if root.ndim == 1 else rows @ root.T


def negative_elbo(
    logdensities: Callable[[Float[Array, "draws size"]], Float[Array, " draws"]],
    mean: Float[Array, " size"],
    root: Array,
    noise: Float[Array, "draws size"],
) -> Float[Array, " draws"]:
    """log q − log p at the draws mean + root @ noise, for a diagonal or a lower triangular root.

    The gradient leaves out the score term, so that its noise vanishes as the fit becomes exact
    (Roeder, Wu and Duvenaud, 2017).
    """
    draws = mean[None] + spread(root, noise)
    mean, root = jax.lax.stop_gradient((mean, root))
    if root.ndim == 1:
        white, diagonal = (draws - mean[None]) / root[None], root
    else:
        white = jax.scipy.linalg.solve_triangular(root, (draws - mean[None]).T, lower=True).T
        diagonal = jnp.diag(root)
    log_volume = jnp.log(diagonal).sum() + len(mean) / 2 * math.log(2 * math.pi)
    return -0.5 * (white**2).sum(1) - log_volume - logdensities(draws)
