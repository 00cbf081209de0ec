"""Random-walk Metropolis, through BlackJAX."""

from dataclasses import dataclass
from typing import Any

import jax

from jaxbayes.adaptation.contract import Adaptation
from jaxbayes.core.trees import Array
from jaxbayes.kernels.continuous import ContinuousKernel, ContinuousState, Whitened
from jaxbayes.kernels.contract import Kernel
from jaxbayes.kernels.states import MoveInfo
from jaxbayes.target.density import LogDensity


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
    adapt: bool | Adaptation = True,
) -> Kernel:
    """Gaussian proposals of covariance step_size² × inverse_mass. It needs no gradient.

    Warm-up learns the covariance from all chains. The options are those of `nuts`.

    >>> kernel = random_walk(step_size=0.5)
    """
    return RandomWalk.of(step_size, inverse_mass, adapt, target_acceptance=target_acceptance)
