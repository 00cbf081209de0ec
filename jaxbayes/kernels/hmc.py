"""Hamiltonian Monte Carlo, through BlackJAX."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxbayes.adaptation.contract import Adaptation
from jaxbayes.core.trees import Array
from jaxbayes.kernels.continuous import ContinuousKernel, ContinuousState, Whitened
from jaxbayes.kernels.contract import Kernel
from jaxbayes.target.density import LogDensity
from jaxbayes.target.inputs import whole_number


class HMCInfo(NamedTuple):
    """What happened in one trajectory."""

    acceptance: Float[Array, ""]
    """min(1, exp(−energy error)) at the trajectory's end."""
    accepted: Bool[Array, ""]
    diverging: Bool[Array, ""]
    """The energy error passed 1,000."""
    gradients: Int[Array, ""]
    """The leapfrog steps, each of which takes one gradient."""
    step_size: Float[Array, ""]
    logdensity: Float[Array, ""]
    """At the draw, in the user's coordinates."""
    energy: Float[Array, ""]
    """The Hamiltonian at the draw."""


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
            share = ((state.steps + 1) * np.uint32(0x9E3779B9) >> 16).astype(jnp.int32)
            steps = 1 + (share * tuning.length >> 16)
        start = hmc.HMCState(density.origin, state.logdensity, density.gradient)
        unit = jnp.ones_like(density.origin)
        reached, info = hmc.build_kernel()(key, start, density, tuning.step_size, unit, steps)
        at_start = jnp.sum(info.momentum**2) / 2 - state.logdensity
        state, value = density.land(reached, info.is_accepted, info.acceptance_rate)
        return state, HMCInfo(
            info.acceptance_rate,
            info.is_accepted,
            info.is_divergent,
            jnp.asarray(steps, jnp.int32),
            tuning.step_size,
            value,
            jnp.where(info.is_accepted, info.energy, at_start),
        )


def hmc(
    *,
    num_steps: int | None = None,
    target_acceptance: float | None = None,
    step_size: float | None = None,
    inverse_mass: Any = None,
    adapt: bool | Adaptation = True,
) -> Kernel:
    """Hamiltonian Monte Carlo, the kernel for many chains on an accelerator.

    By default the number of leapfrog steps varies from draw to draw, equally in all chains, up to
    half a period of the posterior's widest direction. `num_steps` fixes it instead. The other
    options are those of `nuts`.

    >>> kernel = hmc(num_steps=8, step_size=0.2)
    """
    return HMC.of(
        step_size,
        inverse_mass,
        adapt,
        10 if num_steps is None else whole_number("num_steps", num_steps),
        target_acceptance=0.8 if target_acceptance is None else target_acceptance,
        cautious=target_acceptance is None,
        tune_length=num_steps is None,
    )
