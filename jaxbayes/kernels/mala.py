"""The Metropolis-adjusted Langevin algorithm, through BlackJAX."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxbayes.adaptation.contract import Adaptation
from jaxbayes.core.trees import Array
from jaxbayes.kernels.continuous import ContinuousKernel, ContinuousState, Whitened
from jaxbayes.kernels.contract import Kernel
from jaxbayes.target.density import LogDensity


class MALAInfo(NamedTuple):
    """What happened to one proposal."""

    acceptance: Array
    accepted: Array
    gradients: Array
    step_size: Array
    logdensity: Array


@dataclass(frozen=True)
class MALA(ContinuousKernel):
    def _default_step_size(self, size: int) -> float:
        return 0.5 * size ** (-1 / 3)

    def step(
        self, key: Array, logdensity: LogDensity, state: ContinuousState
    ) -> tuple[ContinuousState, MALAInfo]:
        from blackjax.mcmc import mala

        density, step_size = Whitened(logdensity, state), state.tuning.step_size
        start = mala.MALAState(density.origin, state.logdensity, density.gradient)
        reached, info = mala.build_kernel()(key, start, density, step_size)
        state, value = density.land(reached, info.is_accepted, info.acceptance_rate)
        one = jnp.ones((), jnp.int32)
        return state, MALAInfo(info.acceptance_rate, info.is_accepted, one, step_size, value)


def mala(
    *,
    target_acceptance: float = 0.574,
    step_size: float | None = None,
    inverse_mass: Any = None,
    adapt: bool | Adaptation = True,
) -> Kernel:
    """Langevin proposals x + h M⁻¹ ∇log p + √(2h) M^(−1/2) ξ, with a Metropolis correction.

    h is `step_size`, as in BlackJAX. The options are those of `nuts`.

    >>> kernel = mala(step_size=0.1)
    """
    return MALA.of(step_size, inverse_mass, adapt, target_acceptance=target_acceptance)
