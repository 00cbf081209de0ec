"""Random-walk Metropolis, through BlackJAX."""

from dataclasses import dataclass
from typing import Any

import jax

from jaxbayes.kernels.continuous import (
    ContinuousKernel,
    ContinuousState,
    Policy,
    Whitened,
    check_settings,
)
from jaxbayes.kernels.protocol import Kernel, MoveInfo
from jaxbayes.target.density import LogDensity
from jaxbayes.target.trees import Array


@dataclass(frozen=True)
class RandomWalk(ContinuousKernel):
    uses_gradient = False

    def _default_step_size(self, size: int) -> float:
        return 2.38 / size**0.5

    def step(
        self, key: Array, logdensity: LogDensity, state: ContinuousState
    ) -> tuple[ContinuousState, MoveInfo]:
        from blackjax.mcmc import random_walk

        def propose(key: Array, origin: Array) -> Array:
            return state.tuning.step_size * jax.random.normal(key, origin.shape, origin.dtype)

        density = Whitened(logdensity, state)
        start = random_walk.RWState(density.origin, state.logdensity)
        reached, info = random_walk.build_rmh()(key, start, density, propose)
        moved, value = density.land(reached, info.is_accepted, info.acceptance_rate)
        return moved, MoveInfo(info.acceptance_rate, info.is_accepted, value)


def random_walk(
    *,
    target_acceptance: float = 0.3,
    step_size: float | None = None,
    inverse_mass: Any = None,
    adapt: bool = True,
) -> Kernel:
    """Gaussian proposals of covariance step_size² × inverse_mass. It needs no gradient.

    Warm-up learns the covariance from all chains. The options are those of `nuts`.

    >>> kernel = random_walk(step_size=0.5)
    """
    check_settings(step_size, target_acceptance)
    return RandomWalk(step_size, inverse_mass, Policy(adapt, target_acceptance))
