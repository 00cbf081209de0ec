"""How a network's outputs become a distribution over targets."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.nn.distributions import Classes, Custom, Distribution, LogLikelihood, Normal, Poisson

NAMES = ("gaussian", "categorical", "bernoulli", "poisson")
# The noise, as a share of the targets' standard deviation, is log-normal: 0.005 to 16 at two sigma.
LOG_NOISE_MEAN, LOG_NOISE_STD = math.log(0.3), 2.0
_LEAST_NOISE = 1e-3  # for noise that depends on the input, whose likelihood is otherwise unbounded


@dataclasses.dataclass(frozen=True)
class Likelihood:
    name: str  # one of NAMES, or "custom"
    noise: str  # "learned", "known" or "per_input" for a Gaussian, and otherwise "none"
    function: LogLikelihood | None = dataclasses.field(default=None, repr=False)

    @property
    def has_classes(self) -> bool:
        return self.name in ("categorical", "bernoulli")

    @property
    def has_constant_noise(self) -> bool:
        return self.noise in ("learned", "known")

    def classes(self, output_shape: tuple[int, ...]) -> int | None:
        """How many values a target can take, if it is a class."""
        if self.name == "categorical":
            return max((2, *output_shape[-1:]))
        return 2 if self.has_classes else None

    def target_shape(self, output_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one row's targets, unless the likelihood is the user's own."""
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

    def __call__(self, outputs: jax.Array, log_noise: jax.Array) -> Distribution:
        if self.name == "custom":
            return Custom(outputs, self.function)
        if outputs.ndim == 1:
            outputs = outputs[:, None]
        if self.name == "poisson":
            return Poisson(outputs)
        if self.has_classes:
            logits = outputs[..., None] if self.name == "bernoulli" else outputs
            if logits.shape[-1] == 1:  # one logit, that of class 1
                logits = jnp.concatenate([jnp.zeros_like(logits), logits], axis=-1)
            return Classes(jax.nn.log_softmax(logits))
        if self.noise == "per_input":
            mean, level = jnp.split(outputs, 2, axis=-1)
            # Linear above zero, so that an input far from the data cannot overflow.
            unit = jnp.broadcast_to(jnp.exp(log_noise), mean.shape)
            return Normal(mean, unit * (_LEAST_NOISE + jax.nn.softplus(level)))
        return Normal(outputs, jnp.broadcast_to(jnp.exp(log_noise), outputs.shape))

    def constant_loss(
        self, targets: np.ndarray, counts: np.ndarray, log_noise: np.ndarray, classes: int | None
    ) -> float:
        """The mean negative log-likelihood of a prediction that ignores the inputs, if known."""
        if self.name == "custom":
            return math.nan
        if classes:
            return math.log(classes)
        mean = np.average(targets, weights=counts)
        constant: Any = Normal(mean, np.exp(log_noise))
        if self.name == "poisson":
            constant = Poisson(np.log(mean + 1e-9))
        return float(np.average(-constant.log_density(targets), weights=counts))


def choose(name: str | LogLikelihood, noise: object) -> Likelihood:
    if not callable(name) and name not in NAMES:
        raise ValueError(
            'likelihood must be "gaussian", "categorical", "bernoulli" (for several labels a row), '
            f'"poisson" or a function of the outputs and the targets, not {name!r}.'
        )
    if name != "gaussian":
        if noise is not None:
            raise ValueError('noise applies only to likelihood="gaussian". Leave it out.')
        return Likelihood("custom", "none", name) if callable(name) else Likelihood(name, "none")
    if isinstance(noise, str):
        if noise != "per_input":
            raise ValueError(f'noise must be None, "per_input" or a positive number: {noise!r}.')
        return Likelihood("gaussian", noise)
    return Likelihood("gaussian", "learned" if noise is None else "known")
