"""Add a tuned kernel and its adaptation, and use them wherever a built-in kernel goes.

The kernel is Barker's proposal (Livingstone and Zanella, 2022). Its adaptation learns a scale for
each coordinate from all chains, and a step size from the acceptance rate.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxbayes as jb


class Tuning(NamedTuple):
    step_size: jax.Array
    scales: jax.Array


class State(NamedTuple):
    position: jax.Array
    acceptance: jax.Array
    tuning: Tuning  # These two fields are what makes warm-up tune a state.
    adaptation: jb.Adaptation


@dataclass(frozen=True)
class Moments(jb.Adaptation):
    target_acceptance: float = 0.5

    def observe(self, state: State) -> dict[str, jax.Array]:
        return {"position": state.position, "acceptance": state.acceptance}

    def update(self, states: State, window: jb.Window) -> Tuning:
        positions = window.seen["position"]
        variances = window.mean((positions - window.mean(positions)[None, None]) ** 2)
        return self.finish(states, window)._replace(scales=jnp.sqrt(variances))

    def finish(self, states: State, window: jb.Window) -> Tuning:
        acceptance = window.mean(window.seen["acceptance"], jnp.maximum(window.steps, 20))
        change = jnp.exp(acceptance - self.target_acceptance)
        return states.tuning._replace(step_size=states.tuning.step_size * change)


class Barker(jb.Kernel):
    def init(self, logdensity: Callable[..., Any], position: jax.Array) -> State:
        tuning = Tuning(jnp.float32(0.5), jnp.ones_like(position))
        return State(position, jnp.float32(0), tuning, Moments())

    def step(
        self, key: jax.Array, logdensity: Callable[..., Any], state: State
    ) -> tuple[State, dict[str, jax.Array]]:
        size_key, sign_key, accept_key = jax.random.split(key, 3)
        value, gradient = jax.value_and_grad(logdensity)(state.position)
        move = jax.random.normal(size_key, gradient.shape) * state.tuning.scales
        move *= state.tuning.step_size
        uphill = jax.random.bernoulli(sign_key, jax.nn.sigmoid(move * gradient))
        move = jnp.where(uphill, move, -move)

        new_value, new_gradient = jax.value_and_grad(logdensity)(state.position + move)
        backwards = jax.nn.log_sigmoid(-move * new_gradient) - jax.nn.log_sigmoid(move * gradient)
        acceptance = jnp.exp(jnp.minimum(new_value - value + backwards.sum(), 0))
        position = state.position + move * (jax.random.uniform(accept_key) < acceptance)
        return state._replace(position=position, acceptance=acceptance), {"acceptance": acceptance}


SDS = jnp.array([0.05, 1.0, 20.0])


def logdensity(x: jax.Array) -> jax.Array:
    return -jnp.sum((x / SDS) ** 2) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out the run under jit")
    parser.add_argument("--out", type=Path, help="unused, since this example draws no plot")
    key, start = jax.random.key(0), jnp.zeros(3)
    print(f"The true sds are {SDS}.")
    print(jb.sample(key, logdensity, start, kernel=Barker(), draws=3000))
    if not parser.parse_args().quick:
        run = jax.jit(
            lambda key: jb.run_chains(key, logdensity, start, kernel=Barker(), draws=3000)
        )
        print(jb.diagnose(*run(key)))


if __name__ == "__main__":
    main()
