"""Slice sampling, with BlackJAX's stepping out."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbayes.adaptation.contract import Adaptation
from jaxbayes.core.trees import Array, select, varying_like
from jaxbayes.kernels.continuous import ContinuousKernel, ContinuousState, Whitened
from jaxbayes.kernels.contract import Kernel
from jaxbayes.target.density import LogDensity

_MOST_SHRINKS = 100  # Each halves the slice on average, so only a broken density needs more.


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
        from blackjax.mcmc.slice import SliceState, stepping_out

        density, width = Whitened(logdensity, state), state.tuning.step_size

        def along(current: SliceState, given: tuple[Array, Array]) -> tuple[SliceState, Any]:
            (level_key, out_key, in_key), index = jax.random.split(given[0], 3), given[1]
            level = current.logdensity - jax.random.exponential(level_key, dtype=width.dtype)

            def at(shift: Array) -> SliceState:
                point = current.position + shift * (jnp.arange(len(state.point)) == index)
                return SliceState(point.astype(width.dtype), density(point.astype(width.dtype)))

            def shrink(carry: tuple) -> tuple:
                left, right, count, _ = carry
                shift = left + (right - left) * jax.random.uniform(
                    jax.random.fold_in(in_key, count)
                )
                ends = jnp.where(shift < 0, shift, left), jnp.where(shift < 0, right, shift)
                return *ends, count + 1, at(shift)

            *ends, expansions, _ = stepping_out(
                out_key, lambda t: at(t).logdensity >= level, width, 32
            )
            # BlackJAX's own loop for this does not trace inside shard_map.
            start: tuple = (
                *ends,
                jnp.int32(0),
                current._replace(logdensity=jnp.full_like(level, -jnp.inf)),
            )
            *_, shrinks, found = jax.lax.while_loop(
                lambda carry: (carry[3].logdensity < level) & (carry[2] < _MOST_SHRINKS),
                shrink,
                varying_like(start, level),
            )
            return select(found.logdensity >= level, found, current), (expansions, shrinks)

        size, start = len(state.point), SliceState(density.origin, state.logdensity)
        sweep = jax.random.split(key, size), jnp.arange(size)
        reached, (expansions, shrinks) = jax.lax.scan(along, varying_like(start, state, key), sweep)
        moved = jnp.any(reached.position != 0)
        state, value = density.land(reached, moved, moved)
        return state, SliceInfo(expansions.sum(), shrinks.sum(), value)


def slice_sampler(
    *, step_size: float | None = None, inverse_mass: Any = None, adapt: bool | Adaptation = True
) -> Kernel:
    """Neal's (2003) slice sampler, along each whitened coordinate in turn. It needs no gradient.

    `step_size` is the width by which a slice steps out. The options are those of `nuts`.

    >>> kernel = slice_sampler()
    """
    return Slice.of(step_size, inverse_mass, adapt)
