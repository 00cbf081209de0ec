"""Hamiltonian Monte Carlo, through BlackJAX."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxbayes.kernels.continuous import (
    ContinuousKernel,
    ContinuousState,
    Policy,
    Whitened,
    check_settings,
)
from jaxbayes.kernels.protocol import Kernel
from jaxbayes.target.density import LogDensity
from jaxbayes.target.inputs import whole_number
from jaxbayes.target.trees import Array

MOST_STEPS = 1023


class HMCInfo(NamedTuple):
    """What happened in one trajectory."""

    acceptance: Array
    accepted: Array
    diverging: Array
    gradients: Array
    step_size: Array
    logdensity: Array


@dataclass(frozen=True)
class HMC(ContinuousKernel):
    def step(
        self, key: Array, logdensity: LogDensity, state: ContinuousState
    ) -> tuple[ContinuousState, HMCInfo]:
        from blackjax.mcmc import hmc

        density, tuning = Whitened(logdensity, state), state.tuning
        steps: Any = self.length
        if self.policy.tune_length:
            # The golden-ratio sequence is the same in every chain, so none waits for another.
            share = ((state.count + 1) * np.uint32(0x9E3779B9) >> 16).astype(jnp.int32)
            steps = 1 + (share * tuning.length >> 16)
        start = hmc.HMCState(density.origin, state.logdensity, density.gradient)
        unit = jnp.ones_like(density.origin)
        reached, info = hmc.build_kernel()(key, start, density, tuning.step_size, unit, steps)
        state, value = density.land(reached, info.is_accepted, info.acceptance_rate)
        return state, HMCInfo(
            info.acceptance_rate,
            info.is_accepted,
            info.is_divergent,
            jnp.asarray(steps, jnp.int32),
            tuning.step_size,
            value,
        )


def hmc(
    *,
    num_steps: int | None = None,
    target_acceptance: float | None = None,
    step_size: float | None = None,
    inverse_mass: Any = None,
    adapt: bool = True,
) -> Kernel:
    """Hamiltonian Monte Carlo, the kernel for many chains on an accelerator.

    By default the number of leapfrog steps varies from draw to draw, equally in all chains, up to
    half a period of the posterior's widest direction. `num_steps` fixes it instead. The other
    options are those of `nuts`.

    >>> kernel = hmc(num_steps=8, step_size=0.2)
    """
    check_settings(step_size, target_acceptance)
    tuned = num_steps is None
    policy = Policy(adapt, target_acceptance or 0.8, target_acceptance is None, tune_length=tuned)
    return HMC(
        step_size, inverse_mass, policy, 10 if tuned else whole_number("num_steps", num_steps)
    )
