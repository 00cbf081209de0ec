"""Elliptical slice sampling, through BlackJAX."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxbayes.core.trees import Array, PyTree
from jaxbayes.kernels.contract import Kernel
from jaxbayes.kernels.states import DensityState, as_position
from jaxbayes.target import Layout, as_target
from jaxbayes.target.density import LogDensity


class EllipticalInfo(NamedTuple):
    """What one slice took."""

    evaluations: Array
    logdensity: Array


@dataclass(frozen=True)
class EllipticalSlice(Kernel):
    mean: Any
    root: Any
    """Standard deviations, a Cholesky factor, or a function that gives the covariance."""

    def validate(self, position: PyTree, supports: PyTree) -> None:
        Layout.of(position, supports)

    def init(self, logdensity: LogDensity, position: PyTree) -> DensityState:
        position, target = as_position(position, float), as_target(logdensity)
        self.validate(position, target.supports)
        return DensityState(position, target(position))

    def _prior(self, whole: PyTree, flat: Array) -> tuple[Array, Array]:
        mean = ravel_pytree(self.mean(whole) if callable(self.mean) else self.mean)[0]
        root = _root(jnp.asarray(self.root(whole))) if callable(self.root) else self.root
        size = len(flat)
        if len(mean) not in (1, size) or root.shape not in ((), (size,), (size, size)):
            raise ValueError(
                f"elliptical_slice has {len(mean)} means and a cov of shape {root.shape}, but its "
                f"block has {size} values."
            )
        return mean.astype(flat.dtype), jnp.asarray(root, flat.dtype)

    def step(
        self, key: Array, logdensity: LogDensity, state: DensityState
    ) -> tuple[DensityState, EllipticalInfo]:
        from blackjax.mcmc import elliptical_slice as ellipse

        target = as_target(logdensity)
        flat, unravel = ravel_pytree(state.position)
        mean, root = self._prior(target.complete(state.position), flat)
        if root.ndim == 2:
            start = jax.scipy.linalg.solve_triangular(root, flat - mean, lower=True)
        else:
            start = (flat - mean) / root

        def position(white: Array) -> PyTree:
            move = white - start
            move = jnp.matmul(root, move, precision="highest") if root.ndim == 2 else root * move
            return unravel(flat + move)

        def prior_drop(white: Array) -> Array:
            return 0.5 * jnp.sum((white - start) * (white + start))

        # The likelihood is taken relative to the start, where it is exactly zero. Otherwise
        # rounding could put the start outside its own slice, which would shrink for ever.
        def log_likelihood(white: Array) -> Array:
            value = target(position(white)) - state.logdensity + prior_drop(white)
            return jnp.where(jnp.all(white == start), 0, value).astype(flat.dtype)

        kernel = ellipse.build_kernel(jnp.ones_like(flat), jnp.zeros_like(flat))
        zero = jnp.zeros((), flat.dtype)
        reached, info = kernel(key, ellipse.EllipSliceState(start, zero), log_likelihood)
        moved = position(reached.position)
        # Adding the change to the cached value instead would let rounding build up.
        value = target(moved)
        return DensityState(moved, value), EllipticalInfo(info.subiter + 1, value)


def _root(cov: Array) -> Array:
    return jnp.linalg.cholesky(cov) if cov.ndim == 2 else jnp.sqrt(cov)


def elliptical_slice(mean: Any, cov: Any) -> Kernel:
    """Elliptical slice sampling (Murray, Adams and MacKay 2010), for a Gaussian prior.

    As for every kernel, `logdensity` is the whole posterior, prior included; the kernel divides
    N(mean, cov) out. `cov` is a matrix, or variances, over the flattened block. Inside `gibbs`,
    either may be a function of the whole position that does not depend on the block itself.

    >>> kernel = elliptical_slice(np.zeros(2), np.eye(2))
    """
    mean = mean if callable(mean) else jax.tree.map(lambda x: x * 1.0, mean)
    if callable(cov):
        return EllipticalSlice(mean, cov)
    if isinstance(cov, jax.core.Tracer):
        return EllipticalSlice(mean, _root(cov))
    cov = np.asarray(cov, float)
    try:
        if cov.ndim == 2 and np.allclose(cov, cov.T, atol=1e-5 * abs(cov).max()):
            return EllipticalSlice(mean, np.linalg.cholesky(cov))
    except ValueError:
        pass
    if cov.ndim >= 2 or not (cov > 0).all():
        raise ValueError(
            "cov must be positive variances or a symmetric positive definite matrix. If it is "
            "singular only by rounding, add a little to its diagonal."
        )
    return EllipticalSlice(mean, np.sqrt(cov))
