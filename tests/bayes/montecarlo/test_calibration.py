from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
from jax.scipy.stats import norm

import jaxbayes as jb
from jaxbayes import kernels

KEY = jax.random.key(0)
MODEL = jb.Model(
    lambda p: norm.logpdf(p["mu"]) + norm.logpdf(jnp.log(p["sd"]), 0, 0.5) - jnp.log(p["sd"]),
    lambda p, y: norm.logpdf(y, p["mu"], p["sd"]),
    {"sd": jb.positive},
)


def draw_prior(key):
    mu, log_sd = jax.random.normal(key, (2,))
    return {"mu": mu, "sd": jnp.exp(0.5 * log_sd)}


def simulate(key, p):
    return p["mu"] + p["sd"] * jax.random.normal(key, (3,))


def check(kernel, model=MODEL):
    return jb.check_kernel(KEY, kernel, model, draw_prior, simulate)


def propose(key, p):
    noise = 0.5 * jax.random.normal(key, (2,))
    return {"mu": p["mu"] + noise[0], "sd": p["sd"] * jnp.exp(noise[1])}


class State(NamedTuple):
    position: dict
    cached: dict


class TwoBlocks:
    """Metropolis within Gibbs, each block caching the density as it last saw it."""

    def __init__(self, refresh):
        self.refresh_cache = refresh

    def init(self, logdensity, position):
        return State(position, dict.fromkeys(position, logdensity(position)))

    def step(self, key, logdensity, state):
        position, cached = state.position, dict(state.cached)
        for name, (move, accept) in zip(cached, jax.random.split(key, (2, 2)), strict=True):
            current = logdensity(position) if self.refresh_cache else cached[name]
            proposal = position | {name: position[name] + 0.7 * jax.random.normal(move)}
            take = logdensity(proposal) - current > -jax.random.exponential(accept)
            position = position | {name: jnp.where(take, proposal[name], position[name])}
            cached[name] = jnp.where(take, logdensity(proposal), current)
        return State(position, cached), None


def test_a_missing_hastings_term_is_caught():
    assert check(kernels.metropolis_hastings(propose, lambda to, origin: -jnp.log(to["sd"])))
    broken = check(kernels.metropolis_hastings(propose))
    assert broken.p_value < 1e-10 and "FAILED" in repr(broken) and "mean of sd" in repr(broken)


@pytest.mark.slow
def test_a_stale_cached_density_is_caught():
    assert check(TwoBlocks(refresh=True))
    broken = check(TwoBlocks(refresh=False))
    assert broken.p_value < 1e-10


def without_jacobian():
    """Dividing by sd cancels the Jacobian that the kernel adds."""
    return replace(MODEL, log_prior=lambda p: MODEL.log_prior(p) - jnp.log(p["sd"]))


@pytest.mark.slow
def test_a_dropped_jacobian_is_caught():
    assert check(kernels.random_walk(step_size=0.7))
    assert check(kernels.random_walk(step_size=0.7), without_jacobian()).p_value < 1e-10


def test_a_kernel_that_never_moves_does_not_pass():
    result = check(lambda data: kernels.metropolis_hastings(lambda key, p: p))
    assert not result and '"mu" never moved' in repr(result)


@pytest.mark.slow
def test_simulation_based_calibration_passes_a_right_model_and_fails_a_wrong_one():
    right = jb.check_model(KEY, MODEL, draw_prior, simulate, simulations=50)
    assert right.passed and right.ranks["sd"].shape == (50,)
    noisier = jb.check_model(
        KEY,
        MODEL,
        draw_prior,
        lambda key, p: simulate(key, p | {"sd": 2 * p["sd"]}),
        simulations=50,
    )
    assert not noisier.passed and noisier.z_scores["mean of sd"] < -4
