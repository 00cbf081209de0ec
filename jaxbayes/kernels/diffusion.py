"""One minibatch step of SGLD or SGHMC, on BlackJAX's diffusions, in whitened coordinates.

Steps come in cycles (Zhang et al., 2020). Each starts with large steps, to move, and ends with tiny
ones, to shed their bias and the heat of the gradient noise. It gives one draw.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jaxbayes.core.trees import Array

_FRICTION = 0.1


def cyclical(phase: Array) -> Array:
    """The share of the peak step size, at a phase of the cycle from 0 to 1."""
    return jnp.cos(jnp.pi / 2 * phase) ** 2


@dataclass(frozen=True)
class Dynamics:
    with_momentum: bool
    temperature: float = 1.0

    @property
    def friction(self) -> float:
        """The share of the velocity that is lost at each step."""
        return _FRICTION if self.with_momentum else 1.0

    def step(
        self,
        key: Array,
        gradient: Callable[[Array], tuple[Array, Any]],
        momentum: Array,
        rate: Array,
    ) -> tuple[Array, Array, Any]:
        """A move from the origin, the next momentum, and the second result of `gradient(move)`.

        `rate` is the learning rate: the step size of SGLD, and the square of that of SGHMC.
        """
        from blackjax.sgmcmc import diffusions

        origin, step_size = jnp.zeros_like(momentum), jnp.sqrt(rate)
        # BlackJAX moves and then kicks. A gradient from after the move makes that symplectic.
        force, seen = gradient(step_size * momentum)
        if not self.with_momentum:
            langevin = diffusions.overdamped_langevin()
            return langevin(key, origin, force, rate, self.temperature), origin, seen
        # This much less noise makes the momentum's variance exact at finite friction.
        temperature = self.temperature * (1 - _FRICTION / 2)
        underdamped = diffusions.sghmc(_FRICTION / step_size)
        move, momentum = underdamped(key, origin, momentum, force, step_size, temperature)
        return move, momentum, seen
