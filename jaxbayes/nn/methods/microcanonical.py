"""Microcanonical Langevin dynamics for a network's weights, and its adaptation."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbayes.adaptation.contract import Adaptation
from jaxbayes.kernels import Kernel
from jaxbayes.nn.objective import LogPosterior


class MicrocanonicalTuning(NamedTuple):
    log_step_size: jax.Array
    curvature: jax.Array  # the mean squared gradient, which estimates the Hessian's diagonal
    mean: jax.Array
    variance: jax.Array


class Microcanonical(NamedTuple):
    position: jax.Array
    momentum: jax.Array
    logdensity: jax.Array
    gradient: jax.Array
    step: jax.Array
    undone: jax.Array  # steps since warm-up whose energy error was too large to keep
    tuning: MicrocanonicalTuning
    adaptation: Adaptation


class MicrocanonicalInfo(NamedTuple):
    logdensity: jax.Array
    step_size: jax.Array
    undone: jax.Array


@dataclasses.dataclass(frozen=True)
class EnergyAdaptation(Adaptation):
    """Each chain tunes itself at every step, since a network's chains lie in different modes.

    The preconditioner comes from gradients, because a network's weights drift too far along flat
    directions for their variances to say anything about a stable step.
    """

    warmup: int
    lasting_gain: float = 0.001
    """The step size goes on adapting this slowly, since a chain may drift into a stiffer region."""
    averaging_share: float = 0.8
    """Of warm-up. The rest lets the step size settle under a fixed preconditioner."""

    def track(self, tuning: Any, signal: Any) -> MicrocanonicalTuning:
        """The signal is the new state, its energy error over the target, and if it was kept."""
        state, error, kept = signal
        time = state.step.astype(state.position.dtype)
        gain = jnp.where(state.step < self.warmup, 0.005 + 5 / (time + 50), self.lasting_gain)
        rate = jnp.where(time < self.averaging_share * self.warmup, 4 / (time + 20), 0)
        mean = tuning.mean + rate * (state.position - tuning.mean)
        return MicrocanonicalTuning(
            tuning.log_step_size + jnp.where(kept, gain * jnp.maximum(1 - error, -5), -0.2),
            jnp.maximum(tuning.curvature + rate * (state.gradient**2 - tuning.curvature), 0.01),
            mean,
            tuning.variance + rate * ((state.position - mean) ** 2 - tuning.variance),
        )


@dataclasses.dataclass(frozen=True)
class MicrocanonicalKernel(Kernel):
    """BlackJAX's isokinetic integrator."""

    objective: LogPosterior = dataclasses.field(compare=False)
    warmup: int
    energy_error: float

    def init(self, target: Any, position: jax.Array) -> Microcanonical:
        # The first step fills in the density and its gradient, which saves tracing them here.
        zeros, count = jnp.zeros_like(position), jnp.zeros((), jnp.int32)
        dynamics = position, zeros + position.size**-0.5, zeros[0], zeros
        tuning = MicrocanonicalTuning(zeros[0] - 6, zeros + 1, position, zeros)
        return Microcanonical(*dynamics, count, count, tuning, EnergyAdaptation(self.warmup))

    def step(
        self, key: jax.Array, target: Any, state: Microcanonical
    ) -> tuple[Microcanonical, MicrocanonicalInfo]:
        from blackjax.mcmc.integrators import IntegratorState, isokinetic_mclachlan

        # An optimiser leaves weights too small, and a learned scale would keep them so. They get
        # time to spread under the plain prior first.
        release, tuning = self.warmup // 4, state.tuning

        def logdensity(position: jax.Array) -> jax.Array:
            return self.objective(position, target.data, state.step >= release)

        size, step_size = state.position.size, jnp.exp(tuning.log_step_size)
        old = IntegratorState(*state[:4])
        new, kinetic = isokinetic_mclachlan(logdensity, 1 / tuning.curvature)(old, step_size)
        error = (kinetic - new.logdensity + old.logdensity) ** 2 / (size * self.energy_error)
        error = jnp.where((state.step == 0) | (state.step == release), 0 * error + 1, error)
        kept = (error < 1e4) & jnp.isfinite(new.logdensity_grad.sum())
        turned = old._replace(momentum=-old.momentum)
        position, momentum, density, gradient = jax.tree.map(
            lambda a, b: jnp.where(kept, a, b), new, turned
        )

        # Momentum lasts for twice the width of what the chain has explored.
        length = 2 * jnp.sqrt(jnp.maximum(jnp.sum(tuning.variance * tuning.curvature), size))
        noise = jax.random.normal(key, momentum.shape, momentum.dtype)
        momentum += jnp.sqrt(jnp.expm1(2 * jnp.minimum(step_size / length, 1)) / size) * noise
        momentum /= jnp.linalg.norm(momentum)

        state = Microcanonical(position, momentum, density, gradient, *state[4:])
        state = state._replace(
            step=state.step + 1,
            undone=state.undone + (~kept & (state.step >= self.warmup)),
            tuning=state.adaptation.track(tuning, (state, error, kept)),
        )
        return state, MicrocanonicalInfo(density, step_size, state.undone)
