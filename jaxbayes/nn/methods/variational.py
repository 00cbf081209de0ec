"""Mean-field variational inference."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.estimation.elbo import negative_elbo
from jaxbayes.nn.methods.base import Method, Runner, Solution, affordable, normal_draws
from jaxbayes.nn.methods.optimization import Adam, default_batch_size, default_steps, descend
from jaxbayes.nn.objective import Data, Rows
from jaxbayes.nn.task import Task

_FIRST_STD = 0.01  # small, so that the means learn before the noise can drown the signal


@dataclasses.dataclass(frozen=True)
class EvidenceBound(Adam):
    """The position is the means, then the log standard deviations."""

    label: ClassVar[str] = "VI"

    def loss(self, key: jax.Array, position: jax.Array, data: Data, rows: Rows) -> jax.Array:
        mean, log_std = jnp.split(position, 2)
        noise = jax.random.normal(key, (1, len(mean)), mean.dtype)

        def logdensities(draws: jax.Array) -> jax.Array:
            return self.objective.estimate(draws[0], data, rows)[None]

        return negative_elbo(logdensities, mean, jnp.exp(log_std), noise)[0]

    def stride(self, data: Data) -> jax.Array:
        return jnp.concatenate([data.stride, jnp.ones_like(data.stride)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class VI(Method):
    """Bayes by backprop (Blundell et al., 2015): an independent Gaussian for every weight.

    It is cheap at any size, but it ignores correlations and tends to underfit.
    """

    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float = 0.03
    draws: int | None = None

    def _solve(self, key: jax.Array, task: Task, run: Runner) -> Solution:
        fit_key, draw_key = jax.random.split(key)
        batch_size = default_batch_size(task, self.batch_size)
        steps = self.steps or default_steps(task, batch_size, steps=6000, epochs=30)
        start = np.concatenate([task.start, np.log(_FIRST_STD * task.data.stride)])
        kernel = EvidenceBound(task.objective, steps, batch_size, self.learning_rate)
        result = descend(fit_key, kernel, start[None], task, run)
        mean, log_std = np.split(result.draws[0, 0], 2)
        noise = normal_draws(draw_key, affordable(self.draws, 200, task), mean.size)
        positions = mean + np.exp(log_std) * noise
        return Solution(task, positions[None], {"loss": result.stats["loss"][:, 0]})
