"""Slice sampling, through BlackJAX."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxbayes.kernels.continuous import (
    ContinuousKernel,
    ContinuousState,
    Policy,
    Whitened,
    check_settings,
)
from jaxbayes.kernels.protocol import Kernel
from jaxbayes.target.density import LogDensity
from jaxbayes.target.trees import Array


class SliceInfo(NamedTuple):
    """What one sweep of slices took."""

    expansions: Array
    shrinks: Array
    logdensity: Array


@dataclass(frozen=True)
class Slice(ContinuousKernel):
    uses_gradient = False

    def _default_step_size(self, size: int) -> float:
        return 3.0

    def step(
        self, key: Array, logdensity: LogDensity, state: ContinuousState
    ) -> tuple[ContinuousState, SliceInfo]:
        from blackjax.mcmc import slice as slices

        density = Whitened(logdensity, state)
        sweep = slices.build_coordinate_kernel(
            interval=slices.stepping_out,
            coordinate_order=slices.fixed_order,
            initial_widths=state.tuning.step_size,
            max_expansions=32,
        )
        reached, info = sweep(key, slices.SliceState(density.origin, state.logdensity), density)
        moved = jnp.any(reached.position != 0)
        state, value = density.land(reached, moved, moved)
        return state, SliceInfo(info.num_expansions, info.num_shrink, value)


def slice_sampler(
    *, step_size: float | None = None, inverse_mass: Any = None, adapt: bool = True
) -> Kernel:
    """Neal's (2003) slice sampler, along each whitened coordinate in turn. It needs no gradient.

    `step_size` is the width by which a slice steps out. The options are those of `nuts`.

    >>> kernel = slice_sampler()
    """
    check_settings(step_size)
    return Slice(step_size, inverse_mass, Policy(adapt))
