"""IVON as a method of `fit`."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxbayes.kernels.diffusion import cyclical
from jaxbayes.nn.methods.base import Method, Runner, Solution, affordable, normal_draws
from jaxbayes.nn.methods.optimization import (
    Adam,
    Descent,
    DescentInfo,
    default_batch_size,
    default_steps,
    descend,
)
from jaxbayes.nn.objective import minibatch
from jaxbayes.nn.optimizers import ivon
from jaxbayes.nn.task import Task


@dataclasses.dataclass(frozen=True)
class OnlineNewton(Adam):
    """The position is the latest draw, in units of the prior."""

    temperature: float = 1.0

    label: ClassVar[str] = "IVON"

    def _optimizer(self, key: jax.Array) -> Any:
        rows, steps = self.objective.rows, self.steps

        def rate(step: jax.Array) -> jax.Array:
            return self.learning_rate * jnp.minimum(0.1 + 50 * step / steps, cyclical(step / steps))

        # The precision starts high, so that the means learn before noise can drown the signal.
        # The gains add up to enough to forget that start.
        gain = min(2 * (math.log(rows) + 3) / steps, 0.05)

        def decay(step: jax.Array) -> jax.Array:
            return 1 - gain * cyclical(step / steps)

        cold = 1 / self.temperature
        return ivon(key, rate, cold * rows, prior_precision=cold, b2=decay, clip=0.3)

    def init(self, target: Any, position: jax.Array) -> Descent:
        zero = jnp.zeros((), jnp.int32)
        return Descent(position, self._optimizer(jax.random.key(0)).init(position), zero, zero)

    def step(self, key: jax.Array, target: Any, state: Descent) -> tuple[Descent, DescentInfo]:
        (batch_key, noise_key), data = jax.random.split(key), target.data
        rows, cursor = minibatch(batch_key, data, self.batch_size, state.step, state.cursor)
        loss, gradient = jax.value_and_grad(self.loss, 1)(key, state.position, data, rows)
        # The optimiser adds a standard normal prior, and the loss holds the true one already.
        gradient = (gradient - state.position) / self.objective.rows
        keyed = state.optimizer._replace(key=jax.random.key_data(noise_key))
        update, optimizer = self._optimizer(key).update(gradient, keyed, state.position)
        return Descent(state.position + update, optimizer, state.step + 1, cursor), DescentInfo(
            loss
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class IVON(Method):
    """An independent Gaussian for every weight, by the Newton steps of `ivon` (Shen et al., 2024).

    It fits the same family as `VI`, in far fewer steps. `learning_rate` scales a Newton step.

    A `temperature` below one narrows the Gaussians. With far more weights than rows, their noise
    would otherwise make the network underfit, so the default is min(1, √(rows / weights)).
    """

    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float = 0.1
    temperature: float | None = None
    draws: int | None = None

    def _solve(self, key: jax.Array, task: Task, run: Runner) -> Solution:
        fit_key, draw_key = jax.random.split(key)
        batch_size = default_batch_size(task, self.batch_size)
        steps = self.steps or default_steps(task, batch_size, steps=10_000, epochs=12, work=1e10)
        temperature = self.temperature or min(1, (task.objective.rows / task.objective.size) ** 0.5)
        kernel = OnlineNewton(task.objective, steps, batch_size, self.learning_rate, temperature)
        result = descend(fit_key, kernel, task.start[None], task, run)
        optimizer = result.states.optimizer
        mean, std = result.draws[0, 0] - optimizer.offset[0], optimizer.precision[0] ** -0.5
        noise = normal_draws(draw_key, affordable(self.draws, 40, task), mean.size)
        stats = {"loss": result.stats["loss"][:, 0], "temperature": temperature}
        return Solution(task, (mean + std * noise)[None], stats)
