"""The No-U-Turn sampler as a kernel. `trajectory` holds the algorithm."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbayes.kernels import trajectory
from jaxbayes.kernels.continuous import (
    ContinuousKernel,
    ContinuousState,
    Policy,
    check_settings,
    flat_density,
)
from jaxbayes.kernels.protocol import Kernel
from jaxbayes.target.density import LogDensity
from jaxbayes.target.inputs import whole_number
from jaxbayes.target.trees import Array


class NUTSInfo(NamedTuple):
    """What happened in one trajectory."""

    acceptance: Array
    """The mean over the trajectory of min(1, exp(−energy error))."""
    diverging: Array
    gradients: Array
    depth: Array
    reached_max_depth: Array
    energy: Array
    step_size: Array
    logdensity: Array


@dataclass(frozen=True)
class NUTS(ContinuousKernel):
    def step(
        self, key: Array, logdensity: LogDensity, state: ContinuousState
    ) -> tuple[ContinuousState, NUTSInfo]:
        layout, density = flat_density(logdensity, state.position)
        momentum_key, seed_key = jax.random.split(key)
        noise = trajectory.Noise(
            jax.random.normal(momentum_key, state.point.shape, state.point.dtype),
            jax.random.bits(seed_key, (2,), jnp.uint32),
        )
        start = trajectory.Draw(state.point, state.gradient, state.logdensity, state.logdensity)
        starts = trajectory.no_starts(state.point, state.tuning)
        tree = trajectory.begin(start, noise, state.tuning, starts)
        tree = trajectory.run(tree, state.tuning, jax.value_and_grad(density))
        draw = tree.chosen
        position, log_jacobian = layout.unflatten(draw.point)
        # A chain that stays must keep its position bit for bit, not a round trip of it.
        stayed = jnp.all(draw.point == state.point)
        position = jax.tree.map(
            lambda new, old: jnp.where(stayed, old, new.astype(old.dtype)), position, state.position
        )
        info = NUTSInfo(
            acceptance=tree.acceptance / tree.size,
            diverging=tree.diverging,
            gradients=tree.size,
            depth=32 - lax.clz(tree.size),
            reached_max_depth=~(tree.turned | tree.failed),
            energy=draw.energy,
            step_size=state.tuning.step_size,
            logdensity=draw.logdensity - log_jacobian,
        )
        tuning = state.tuning.after(info.acceptance)
        return ContinuousState(position, draw.point, draw.logdensity, draw.gradient, tuning), info


def nuts(
    *,
    target_acceptance: float | None = None,
    max_depth: int = 10,
    step_size: float | None = None,
    inverse_mass: Any = None,
    adapt: bool = True,
) -> Kernel:
    """The No-U-Turn sampler (Hoffman and Gelman 2014), the default kernel.

    Args:
        target_acceptance: what warm-up tunes the step size for. By default it is 0.8 for a
            posterior that is nearly Gaussian, and higher for one that is not.
        max_depth: a trajectory takes fewer than 2 ** max_depth gradients.
        step_size: where tuning starts. Each draw varies it by up to 20%.
        inverse_mass: where tuning starts: a vector or a matrix, in unconstrained coordinates.
        adapt: False keeps `step_size` and `inverse_mass` as given.

    >>> kernel = nuts(step_size=0.5)
    >>> logdensity = lambda x: -jnp.sum(x**2) / 2
    >>> state = kernel.init(logdensity, jnp.zeros(3))
    >>> state, info = kernel.step(jax.random.key(0), logdensity, state)
    >>> state.position.shape, bool(info.diverging)
    ((3,), False)
    """
    check_settings(step_size, target_acceptance)
    if whole_number("max_depth", max_depth) > 24:
        raise ValueError(f"max_depth must be at most 24, but it is {max_depth}.")
    policy = Policy(adapt, target_acceptance or 0.8, target_acceptance is None, max_depth)
    return NUTS(step_size, inverse_mass, policy, max_depth)
