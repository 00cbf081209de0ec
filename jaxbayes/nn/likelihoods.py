"""How a network's outputs become a distribution over targets.

Targets have the shape of the distribution's first parameter, less the class axis.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

# The noise, as a share of the targets' standard deviation, is log-normal: 0.005 to 16 at two sigma.
LOG_NOISE_MEAN, LOG_NOISE_STD = math.log(0.3), 2.0
_LEAST_NOISE = 1e-3  # for noise that depends on the input, whose likelihood is otherwise unbounded


class Normal(NamedTuple):
    mean: Any
    std: Any

    def log_density(self, targets: jax.Array) -> jax.Array:
        errors = (targets - self.mean) / self.std
        return -0.5 * errors**2 - jnp.log(self.std) - 0.5 * math.log(2 * math.pi)

    def whitened(self) -> jax.Array:
        """Values whose Jacobian J makes JᵀJ the Fisher information; the last axis is new."""
        std = jax.lax.stop_gradient(self.std)
        return jnp.stack([self.mean / std, math.sqrt(2) * jnp.log(self.std)], axis=-1)


class Classes(NamedTuple):
    log_probabilities: Any

    def log_density(self, targets: jax.Array) -> jax.Array:
        return jnp.take_along_axis(self.log_probabilities, targets[..., None], axis=-1)[..., 0]

    def whitened(self) -> jax.Array:
        root = jax.lax.stop_gradient(jnp.exp(self.log_probabilities / 2))
        return root * self.log_probabilities


@dataclasses.dataclass(frozen=True)
class Likelihood:
    name: str  # "gaussian" or "categorical"
    noise: str  # "learned", "known", "per_input", or "none" for classes

    def target_shape(self, output_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one row's targets."""
        if self.name == "categorical":
            return output_shape[:-1]
        *steps, width = output_shape or (1,)
        if self.noise != "per_input":
            return (*steps, width)
        if width % 2:
            raise ValueError(
                'With noise="per_input" the module needs two outputs for each target, the means '
                f"and then the noise levels, but it has {width}."
            )
        return (*steps, width // 2)

    def __call__(self, outputs: jax.Array, log_noise: jax.Array) -> Normal | Classes:
        if outputs.ndim == 1:
            outputs = outputs[:, None]
        if self.name == "categorical":
            if outputs.shape[-1] == 1:  # one logit, that of class 1
                outputs = jnp.concatenate([jnp.zeros_like(outputs), outputs], axis=-1)
            return Classes(jax.nn.log_softmax(outputs))
        if self.noise == "per_input":
            mean, level = jnp.split(outputs, 2, axis=-1)
            # Linear above zero, so that an input far from the data cannot overflow.
            unit = jnp.broadcast_to(jnp.exp(log_noise), mean.shape)
            return Normal(mean, unit * (_LEAST_NOISE + jax.nn.softplus(level)))
        return Normal(outputs, jnp.broadcast_to(jnp.exp(log_noise), outputs.shape))


def choose(name: str, noise: object) -> Likelihood:
    if name == "categorical":
        if noise is not None:
            raise ValueError('noise applies only to likelihood="gaussian". Leave it out.')
        return Likelihood(name, "none")
    if name != "gaussian":
        raise ValueError(f'likelihood must be "gaussian" or "categorical", not {name!r}.')
    if isinstance(noise, str):
        if noise != "per_input":
            raise ValueError(f'noise must be None, "per_input" or a positive number: {noise!r}.')
        return Likelihood(name, noise)
    return Likelihood(name, "learned" if noise is None else "known")
