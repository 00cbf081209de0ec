"""Samplers that use every row for every gradient, each chain from its own optimised network."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.nn.methods.base import Method, Runner, Solution, affordable, chain_solution
from jaxbayes.nn.methods.optimization import optimized_starts
from jaxbayes.nn.task import Task
from jaxbayes.results.problems import Problem


class Microcanonical(NamedTuple):
    position: jax.Array
    momentum: jax.Array
    logdensity: jax.Array
    gradient: jax.Array
    step: jax.Array
    undone: jax.Array  # steps since warm-up whose energy error was too large to keep
    log_step_size: jax.Array
    curvature: jax.Array  # the mean squared gradient, which estimates the Hessian's diagonal
    mean: jax.Array
    variance: jax.Array


class MicrocanonicalInfo(NamedTuple):
    logdensity: jax.Array
    step_size: jax.Array
    undone: jax.Array


@dataclasses.dataclass(frozen=True)
class MicrocanonicalKernel:
    """BlackJAX's isokinetic integrator, tuned as it runs so that one program does everything.

    The preconditioner comes from gradients, because a network's weights drift too far along flat
    directions for their variances to say anything about a stable step.
    """

    warmup: int
    energy_error: float

    def init(self, target: Any, position: jax.Array) -> Microcanonical:
        # The first step fills in the density and its gradient, which saves tracing them here.
        zeros, count = jnp.zeros_like(position), jnp.zeros((), jnp.int32)
        momentum, log_step_size = zeros + position.size**-0.5, zeros[0] - 6
        return Microcanonical(
            position,
            momentum,
            zeros[0],
            zeros,
            count,
            count,
            log_step_size,
            zeros + 1,
            position,
            zeros,
        )

    def step(
        self, key: jax.Array, target: Any, state: Microcanonical
    ) -> tuple[Microcanonical, MicrocanonicalInfo]:
        from blackjax.mcmc.integrators import IntegratorState, isokinetic_mclachlan

        # An optimiser leaves weights too small, and a learned scale would keep them so. They get
        # time to spread under the plain prior first.
        release = self.warmup // 4

        def logdensity(position: jax.Array) -> jax.Array:
            return target.function(position, target.data, state.step >= release)

        size, step_size = state.position.size, jnp.exp(state.log_step_size)
        old = IntegratorState(*state[:4])
        new, kinetic = isokinetic_mclachlan(logdensity, 1 / state.curvature)(old, step_size)
        error = (kinetic - new.logdensity + old.logdensity) ** 2 / (size * self.energy_error)
        error = jnp.where((state.step == 0) | (state.step == release), 0 * error + 1, error)
        kept = (error < 1e4) & jnp.isfinite(new.logdensity_grad.sum())
        turned = old._replace(momentum=-old.momentum)
        position, momentum, density, gradient = jax.tree.map(
            lambda a, b: jnp.where(kept, a, b), new, turned
        )

        # Momentum lasts for twice the width of what the chain has explored.
        length = 2 * jnp.sqrt(jnp.maximum(jnp.sum(state.variance * state.curvature), size))
        noise = jax.random.normal(key, momentum.shape, momentum.dtype)
        momentum += jnp.sqrt(jnp.expm1(2 * jnp.minimum(step_size / length, 1)) / size) * noise

        time = state.step.astype(position.dtype)
        # Tuning goes on slowly after warm-up, since a chain may drift into a stiffer region.
        gain = jnp.where(state.step < self.warmup, 0.005 + 5 / (time + 50), 0.001)
        change = jnp.where(kept, gain * jnp.maximum(1 - error, -5), -0.2)
        rate = jnp.where(time < 0.8 * self.warmup, 4 / (time + 20), 0)
        mean = state.mean + rate * (position - state.mean)
        state = Microcanonical(
            position,
            momentum / jnp.linalg.norm(momentum),
            density,
            gradient,
            state.step + 1,
            state.undone + (~kept & (state.step >= self.warmup)),
            state.log_step_size + change,
            jnp.maximum(state.curvature + rate * (gradient**2 - state.curvature), 0.01),
            mean,
            state.variance + rate * ((position - mean) ** 2 - state.variance),
        )
        return state, MicrocanonicalInfo(density, step_size, state.undone)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MCLMC(Method):
    """Microcanonical Langevin chains from an optimised ensemble (Sommer et al., 2025).

    Each chain takes `warmup + draws * thin` steps of two gradients. There is no Metropolis test:
    the step size is tuned so that the energy's variance for each weight is `energy_error`, and a
    smaller value means less bias.
    """

    chains: int = 8
    draws: int | None = None
    warmup: int = 1500
    thin: int = 20
    energy_error: float = 5e-4
    optimizer_steps: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warmup < 100:
            raise ValueError(f"MCLMC needs a warmup of at least 100 to tune, not {self.warmup}.")

    def _solve(self, key: jax.Array, task: Task, run: Runner) -> Solution:
        if task.start.size < 2:
            raise ValueError("MCLMC needs at least two unknowns. Use method=nn.NUTS().")
        start_key, key = jax.random.split(key)
        starts = optimized_starts(start_key, task, run, self.chains, self.optimizer_steps, None)
        draws = affordable(self.draws, 100, task, self.chains)
        kernel = MicrocanonicalKernel(self.warmup, self.energy_error)
        result = run(
            key, kernel, starts, task, "MCLMC", warmup=self.warmup, draws=draws, thin=self.thin
        )
        stats = {name: result.stats[name] for name in ("logdensity", "step_size")}
        undone = result.stats["undone"][:, -1] / (result.draws.shape[1] * self.thin)
        if undone.max() <= 0.01:
            return chain_solution(task, result, stats)
        message = (
            f"{np.sum(undone > 0.01)} of {self.chains} chains diverged in up to {undone.max():.0%} "
            "of their steps, so predictions may be biased. Lower energy_error, or lengthen warmup."
        )
        return chain_solution(task, result, stats, Problem("divergences", message))


@dataclasses.dataclass(frozen=True, kw_only=True)
class NUTS(Method):
    """The No-U-Turn sampler from an optimised ensemble: unbiased, but slow beyond small networks.

    With hidden layers nearly every tree reaches `max_depth`, so that sets the cost.
    """

    chains: int = 4
    draws: int | None = None
    warmup: int = 300
    max_depth: int = 7
    target_acceptance: float = 0.8
    optimizer_steps: int | None = None

    def _solve(self, key: jax.Array, task: Task, run: Runner) -> Solution:
        from jaxbayes.kernels import nuts

        kernel = nuts(max_depth=self.max_depth, target_acceptance=self.target_acceptance)
        start_key, key = jax.random.split(key)
        starts = optimized_starts(start_key, task, run, self.chains, self.optimizer_steps, None)
        draws = affordable(self.draws, 250, task, self.chains)
        result = run(key, kernel, starts, task, "NUTS", warmup=self.warmup, draws=draws)
        diverging = result.stats["diverging"]
        if diverging.mean() <= 0.01:
            return chain_solution(task, result, result.stats)
        message = (
            f"{diverging.sum()} of {diverging.size} draws diverged, so predictions may be biased. "
            "Raise target_acceptance, or use a smooth activation such as tanh."
        )
        return chain_solution(task, result, result.stats, Problem("divergences", message))
