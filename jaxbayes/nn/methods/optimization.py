"""Optimised networks: the baselines, and where every other method starts."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.keys import host_generator
from jaxbayes.kernels import Kernel
from jaxbayes.kernels.diffusion import cyclical
from jaxbayes.nn.methods.base import BATCH_SIZE, Method, Runner, Solution
from jaxbayes.nn.objective import Data, LogPosterior, Rows, minibatch
from jaxbayes.nn.task import Task

FULL_BATCH_WORK = 5e6  # multiplications for all rows: about a millisecond a gradient on one core


class Descent(NamedTuple):
    position: Any
    optimizer: Any
    step: jax.Array
    cursor: jax.Array


class DescentInfo(NamedTuple):
    loss: jax.Array


@dataclasses.dataclass(frozen=True)
class Adam(Kernel):
    """Adam with a cosine decay, as a kernel. Subclasses replace the loss."""

    objective: LogPosterior = dataclasses.field(compare=False)
    steps: int
    batch_size: int
    learning_rate: float

    label: ClassVar[str] = "Optimising"

    def loss(self, key: jax.Array, position: jax.Array, data: Data, rows: Rows) -> jax.Array:
        return -self.objective.estimate(position, data, rows)

    def init(self, target: Any, position: jax.Array) -> Descent:
        zero = jnp.zeros((), jnp.int32)
        return Descent(position, _adam().init(position), zero, zero)

    def step(self, key: jax.Array, target: Any, state: Descent) -> tuple[Descent, DescentInfo]:
        (batch_key, loss_key), data = jax.random.split(key), target.data
        rows, cursor = minibatch(batch_key, data, self.batch_size, state.step, state.cursor)
        loss, gradient = jax.value_and_grad(self.loss, 1)(loss_key, state.position, data, rows)
        direction, optimizer = _adam().update(gradient, state.optimizer)
        done = state.step.astype(direction.dtype) / self.steps
        rate = self.learning_rate * jnp.minimum(0.1 + 50 * done, cyclical(done))
        position = state.position - rate * self.stride(data) * direction
        return Descent(position, optimizer, state.step + 1, cursor), DescentInfo(loss)

    def stride(self, data: Data) -> jax.Array:
        return data.stride


def _adam() -> Any:
    import optax

    return optax.scale_by_adam(b2=0.99)


def default_batch_size(task: Task, batch_size: int | None) -> int:
    rows, cost = task.objective.rows, task.objective.forward.cost
    if batch_size is None:
        batch_size = rows if rows * cost <= FULL_BATCH_WORK else BATCH_SIZE if cost < 1e7 else 32
    return min(batch_size, task.data.size)


def default_steps(
    task: Task, batch_size: int, *, steps: int, epochs: int, work: float = 2e11
) -> int:
    """So many epochs; or more, up to `steps`, within `work` multiplications: a minute's worth."""
    cheap = min(steps, int(work / (batch_size * task.objective.forward.cost + 1)))
    return max(cheap, epochs * task.objective.rows // batch_size, 1)


def scattered_starts(key: jax.Array, task: Task, count: int) -> np.ndarray:
    """The module's own weights, and `count - 1` other starts.

    A module cannot be initialised again from outside. But shuffling an untrained array gives a
    new draw from the distribution that it came from. Trained weights are only jittered.
    """
    generator, starts = host_generator(key), np.tile(task.start, (count, 1))
    ends = np.cumsum([leaf.size for leaf in task.objective.forward.network.weights])
    for start in starts[1:]:
        for array in () if task.trained else np.split(start, ends)[:-1]:
            generator.shuffle(array)
        start += 0.1 * task.data.stride * generator.standard_normal(start.size)
    return starts


def descend(key: jax.Array, kernel: Adam, starts: np.ndarray, task: Task, run: Runner) -> Any:
    task = task.with_fixed_scales()
    kernel = dataclasses.replace(kernel, objective=task.objective)
    result = run(key, kernel, starts, task, kernel.label, warmup=kernel.steps - 1, draws=1)
    if not (np.isfinite(result.draws).all() and np.isfinite(result.stats["loss"]).all()):
        raise FloatingPointError(
            f"The optimiser diverged at a learning rate of {kernel.learning_rate}: its loss is not "
            "finite. Lower learning_rate, and check that the module's gradients are finite."
        )
    return result


def optimized_starts(
    key: jax.Array, task: Task, run: Runner, chains: int, steps: int | None, batch_size: int | None
) -> np.ndarray:
    """One briefly optimised network for each chain."""
    starts = scattered_starts(key, task, chains)
    batch_size = default_batch_size(task, batch_size)
    if steps is None:
        steps = default_steps(task, batch_size, steps=min(500, 100 + task.objective.rows), epochs=2)
    if steps == 0:
        return starts
    return descend(key, Adam(task.objective, steps, batch_size, 0.05), starts, task, run).draws[
        :, 0
    ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MAP(Method):
    """One network at its posterior mode, found by Adam: the baseline with no weight uncertainty.

    `learning_rate` is in units of each weight's prior standard deviation.
    """

    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float = 0.03

    def _optimize(self, key: jax.Array, task: Task, run: Runner, members: int) -> Solution:
        batch_size = default_batch_size(task, self.batch_size)
        steps = self.steps or default_steps(task, batch_size, steps=2000, epochs=20)
        kernel = Adam(task.objective, steps, batch_size, self.learning_rate)
        result = descend(key, kernel, scattered_starts(key, task, members), task, run)
        return Solution(task, result.draws, {"loss": result.stats["loss"][:, 0]})

    def _solve(self, key: jax.Array, task: Task, run: Runner) -> Solution:
        return self._optimize(key, task, run, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ensemble(MAP):
    """A deep ensemble (Lakshminarayanan et al., 2017): `MAP` from `members` different starts."""

    members: int = 5

    def _solve(self, key: jax.Array, task: Task, run: Runner) -> Solution:
        return self._optimize(key, task, run, self.members)
