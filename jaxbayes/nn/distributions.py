"""What one network predicts for a batch of rows, in JAX while fitting and in NumPy afterwards.

Each has a `log_density` of targets, and `whitened` values: their Jacobian J with respect to the
weights makes JᵀJ the Gauss-Newton matrix. `whitened` adds a last axis to the shape of the density.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # Its submodules load on first use, which keeps our import quick.

from jaxbayes.core.trees import Array, namespace

LogLikelihood = Callable[[jax.Array, jax.Array], jax.Array]


class Normal(NamedTuple):
    mean: Any
    std: Any

    def log_density(self, targets: Array) -> Array:
        errors = (targets - self.mean) / self.std
        return -0.5 * errors**2 - namespace(errors).log(self.std) - 0.5 * math.log(2 * math.pi)

    def whitened(self, targets: jax.Array) -> jax.Array:
        std = jax.lax.stop_gradient(self.std)
        return jnp.stack([self.mean / std, math.sqrt(2) * jnp.log(self.std)], axis=-1)

    def at_most(self, value: np.ndarray) -> np.ndarray:
        return scipy.special.ndtr((value - self.mean) / self.std)

    def below(self, value: np.ndarray) -> np.ndarray:
        return self.at_most(value)

    def bracket(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Values on either side of a quantile."""
        quantile = self.mean + self.std * scipy.special.ndtri(level)
        return quantile, quantile


class Poisson(NamedTuple):
    log_rate: Any

    @property
    def mean(self) -> np.ndarray:
        return np.exp(self.log_rate)

    @property
    def std(self) -> np.ndarray:
        return np.exp(self.log_rate / 2)

    def log_density(self, targets: Array) -> Array:
        xp = namespace(self.log_rate)
        special = scipy.special if xp is np else jax.scipy.special
        return targets * self.log_rate - xp.exp(self.log_rate) - special.gammaln(targets + 1)

    def whitened(self, targets: jax.Array) -> jax.Array:
        return 2 * jnp.exp(self.log_rate / 2)[..., None]

    def at_most(self, value: np.ndarray) -> np.ndarray:
        return np.where(value < 0, 0, scipy.special.pdtr(np.maximum(value, 0), self.mean))

    def below(self, value: np.ndarray) -> np.ndarray:
        return self.at_most(value - 1)

    def bracket(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        reach = self.std / math.sqrt(min(level, 1 - level))  # by Chebyshev's inequality
        return self.mean - reach, self.mean + reach


class Classes(NamedTuple):
    log_probabilities: Any

    def log_density(self, targets: Array) -> Array:
        xp = namespace(self.log_probabilities)
        return xp.take_along_axis(self.log_probabilities, targets[..., None], axis=-1)[..., 0]

    def whitened(self, targets: jax.Array) -> jax.Array:
        root = jax.lax.stop_gradient(jnp.exp(self.log_probabilities / 2))
        return root * self.log_probabilities


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Custom:
    """A user's own likelihood."""

    outputs: Any
    function: Any = dataclasses.field(metadata={"static": True})

    def log_density(self, targets: Array) -> Array:
        return self.function(self.outputs, targets)

    def whitened(self, targets: jax.Array) -> jax.Array:
        """Each term's Hessian in the outputs stands in for its information, less negative parts."""
        flat = self.outputs.ravel()

        def terms(flat: jax.Array) -> jax.Array:
            return self.function(flat.reshape(self.outputs.shape), targets)

        values, vectors = jnp.linalg.eigh(-jax.hessian(terms)(jax.lax.stop_gradient(flat)))
        return jnp.sqrt(jnp.maximum(values, 0)) * jnp.einsum("...ij,i->...j", vectors, flat)


Distribution: TypeAlias = Normal | Poisson | Classes | Custom
