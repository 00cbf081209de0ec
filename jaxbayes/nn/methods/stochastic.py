"""SGLD and SGHMC for a network's weights, on the dynamics of `jaxbayes.sgld` and `sghmc`.

Those kernels take a gradient over all rows for each draw, and pool a metric over chains. A network
can afford neither: its chains lie in different modes, and move too far for a control variate.

No step size needs tuning. Near equilibrium, a minibatch gradient g has E[ggᵀ] ≈ H · rows / batch,
where H is the Hessian. That gives a diagonal preconditioner, and by Oja's rule the largest
curvature that remains, which bounds a stable step. Both are held fixed in the half of each cycle
that leads to its draw.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.adaptation.contract import Adaptation
from jaxbayes.kernels import Kernel
from jaxbayes.kernels.diffusion import Dynamics, cyclical
from jaxbayes.nn.methods.base import Method, Runner, Solution, affordable, chain_solution
from jaxbayes.nn.methods.optimization import default_batch_size, optimized_starts
from jaxbayes.nn.objective import LogPosterior, minibatch
from jaxbayes.nn.task import Task

_HEAT = 0.5  # what gradient noise may add to the temperature of a typical weight, at a cycle's peak


class Curvature(NamedTuple):
    diagonal: jax.Array
    stiffest: jax.Array  # a unit vector, after preconditioning
    stiffness: jax.Array  # the curvature along it


class Diffusion(NamedTuple):
    position: jax.Array
    momentum: jax.Array
    step: jax.Array
    cursor: jax.Array
    tuning: Curvature
    adaptation: Adaptation


@dataclasses.dataclass(frozen=True)
class CurvatureAdaptation(Adaptation):
    """Each chain learns the curvature from its own gradients, at every step."""

    share: float
    """Of the rows, in a minibatch."""
    first_steps: int = 100
    """In which it learns throughout a cycle, since it starts from a guess."""

    def track(self, tuning: Any, signal: Any) -> Curvature:
        """The signal is the minibatch gradient, the step's number and the phase of its cycle."""
        gradient, time, phase = signal
        gain = jnp.where((phase < 0.5) | (time < self.first_steps), 0.01 + 0.1 / (1 + time / 50), 0)
        force = jax.lax.rsqrt(tuning.diagonal) * gradient
        along = force @ tuning.stiffest
        stiffest = tuning.stiffest + 5 * gain * self.share * along * force / tuning.stiffness
        return Curvature(
            # The prior alone has a curvature of one.
            tuning.diagonal + gain * (1 + self.share * gradient**2 - tuning.diagonal),
            stiffest / jnp.linalg.norm(stiffest),
            jnp.maximum(tuning.stiffness + gain * (self.share * along**2 - tuning.stiffness), 1),
        )


class DiffusionInfo(NamedTuple):
    logdensity: jax.Array
    step_size: jax.Array


@dataclasses.dataclass(frozen=True)
class CyclicalKernel(Kernel):
    objective: LogPosterior = dataclasses.field(compare=False)
    with_momentum: bool
    cycle: int
    batch_size: int
    step_size: float | None
    temperature: float

    def init(self, target: Any, position: jax.Array) -> Diffusion:
        zeros, count = jnp.zeros_like(position), jnp.zeros((), jnp.int32)
        direction = zeros + position.size**-0.5
        # Pessimistic: as if every row bore fully on every weight.
        tuning = Curvature(zeros + self.objective.rows, direction, zeros[0] + 1)
        adaptation = CurvatureAdaptation(self.batch_size / self.objective.rows)
        return Diffusion(position, zeros, count, count, tuning, adaptation)

    def step(
        self, key: jax.Array, target: Any, state: Diffusion
    ) -> tuple[Diffusion, DiffusionInfo]:
        batch_key, noise_key = jax.random.split(key)
        share = self.batch_size / self.objective.rows
        time = state.step.astype(state.position.dtype)
        phase = (state.step % self.cycle).astype(time.dtype) / self.cycle
        peak = self.step_size or self._largest_step(share, state.tuning.stiffness)
        # The first steps are short while the curvature is being learned.
        rate = peak * cyclical(phase) * jnp.minimum((time + 1) / 50, 1) ** 2
        scale = jax.lax.rsqrt(state.tuning.diagonal)
        rows, cursor = minibatch(batch_key, target.data, self.batch_size, state.step, state.cursor)

        def force(move: jax.Array) -> tuple[jax.Array, Any]:
            estimate = jax.value_and_grad(self.objective.estimate)
            density, gradient = estimate(state.position + scale * move, target.data, rows)
            return scale * gradient, (density, gradient)

        dynamics = Dynamics(self.with_momentum, self.temperature)
        move, momentum, (density, gradient) = dynamics.step(noise_key, force, state.momentum, rate)
        tuning = state.adaptation.track(state.tuning, (gradient, time, phase))
        position = state.position + scale * move
        state = Diffusion(position, momentum, state.step + 1, cursor, tuning, state.adaptation)
        return state, DiffusionInfo(density, jnp.asarray(peak, time.dtype))

    def _largest_step(self, share: float, stiffness: jax.Array) -> jax.Array:
        friction = Dynamics(self.with_momentum).friction
        return jnp.minimum(min(2 * _HEAT * friction * share, 0.1), 0.5 / stiffness)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Cyclical(Method):
    _with_momentum: ClassVar[bool]

    chains: int = 2
    draws: int | None = None
    warmup: int = 10
    cycle: int = 100
    batch_size: int | None = None
    step_size: float | None = None
    temperature: float = 1.0
    optimizer_steps: int | None = None

    def _solve(self, key: jax.Array, task: Task, run: Runner) -> Solution:
        # A learned scale would turn a slight bias in temperature, summed over thousands of
        # weights, into a large drift.
        task, name = task.with_fixed_scales(), type(self).__name__
        start_key, key = jax.random.split(key)
        size = default_batch_size(task, self.batch_size)
        starts = optimized_starts(start_key, task, run, self.chains, self.optimizer_steps, size)
        kernel = CyclicalKernel(
            task.objective, self._with_momentum, self.cycle, size, self.step_size, self.temperature
        )
        draws, warmup = affordable(self.draws, 40, task, self.chains), self.warmup * self.cycle
        result = run(key, kernel, starts, task, name, warmup=warmup, draws=draws, thin=self.cycle)
        stiffness = np.max(result.states.tuning.stiffness)
        unstable = self.step_size and self.step_size * stiffness > (4 if self._with_momentum else 2)
        if unstable or not np.isfinite(result.draws).all():
            raise FloatingPointError(
                f"{name} diverged with step_size={self.step_size}. Lower it, or leave it at None "
                "for a stable one; if it is None already, raise batch_size."
            )
        return chain_solution(task, result, dict(result.stats))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SGHMC(_Cyclical):
    """Stochastic gradient Hamiltonian Monte Carlo (Chen et al., 2014) with cyclical steps.

    Each chain runs `warmup + draws` cycles of `cycle` minibatches. `step_size` is the largest
    learning rate of a cycle, after preconditioning; None finds a stable one. A `temperature`
    below one gives a cold posterior.
    """

    _with_momentum = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class SGLD(_Cyclical):
    """Stochastic gradient Langevin dynamics (Welling and Teh, 2011), with `SGHMC`'s options."""

    _with_momentum = False
