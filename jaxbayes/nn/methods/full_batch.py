"""Samplers that use every row for every gradient, each chain from its own optimised network."""

import dataclasses

import jax
import numpy as np

from jaxbayes.kernels import nuts
from jaxbayes.nn.methods.base import Method, Runner, Solution, affordable, chain_solution
from jaxbayes.nn.methods.microcanonical import MicrocanonicalKernel
from jaxbayes.nn.methods.optimization import optimized_starts
from jaxbayes.nn.task import Task
from jaxbayes.results.problems import Problem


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
        kernel = MicrocanonicalKernel(task.objective, self.warmup, self.energy_error)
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
        kernel = nuts(max_depth=self.max_depth, target_acceptance=self.target_acceptance)
        start_key, key = jax.random.split(key)
        starts = optimized_starts(start_key, task, run, self.chains, self.optimizer_steps, None)
        draws = affordable(self.draws, 250, task, self.chains)
        result = run(
            key,
            kernel,
            starts,
            task,
            "NUTS",
            logdensity=task.objective,
            warmup=self.warmup,
            draws=draws,
        )
        diverging = result.stats["diverging"]
        if diverging.mean() <= 0.01:
            return chain_solution(task, result, result.stats)
        message = (
            f"{diverging.sum()} of {diverging.size} draws diverged, so predictions may be biased. "
            "Raise target_acceptance, or use a smooth activation such as tanh."
        )
        return chain_solution(task, result, result.stats, Problem("divergences", message))
