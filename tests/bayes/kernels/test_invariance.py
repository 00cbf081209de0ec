"""Geweke's joint test for every kernel and combinator. Each has a false-alarm rate of 0.001."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes.kernels.continuous import ContinuousKernel
from jaxbayes.target import supports

SUPPORTS = {"rate": jb.positive, "z": jb.discrete}


def logdensity(p, y):
    """rate ~ Exponential(1), z ~ uniform on {0, 1, 2}, mu ~ N(0, I), y ~ N(mu + z, 1 / rate)."""
    residual = y - p["mu"] - p.get("z", 0)
    return (
        -p["rate"]
        - p["mu"] @ p["mu"] / 2
        + jnp.log(p["rate"])
        - p["rate"] * residual @ residual / 2
    )


def simulate(key, p):
    return p["mu"] + p.get("z", 0) + jax.random.normal(key, (2,)) / jnp.sqrt(p["rate"])


def check(kernel, discrete=False):
    def draw_prior(key):
        keys = jax.random.split(key, 3)
        p = {"mu": jax.random.normal(keys[0], (2,)), "rate": jax.random.exponential(keys[1])}
        return p | {"z": jax.random.randint(keys[2], (), 0, 3)} if discrete else p

    given = SUPPORTS if discrete else {"rate": jb.positive}
    arguments = (kernel, logdensity, draw_prior, simulate)
    return jb.check_kernel(jax.random.key(0), *arguments, supports=given, chains=4000, steps=3)


def draw_mu(key, p, y):
    precision = 1 + p["rate"]
    return (
        p["rate"] * (y - p["z"]) + jnp.sqrt(precision) * jax.random.normal(key, (2,))
    ) / precision


def scale_rate(key, rate):
    return rate * jnp.exp(-0.3 + 0.8 * jax.random.normal(key))


def log_scale_rate(to, origin):
    return -((jnp.log(to / origin) + 0.3) ** 2) / (2 * 0.8**2) - jnp.log(to)


DENSE = np.array([[1.0, 0.6, 0.2], [0.6, 1.0, 0.0], [0.2, 0.0, 0.7]])
CONTINUOUS = {
    "nuts": lambda: jb.nuts(step_size=0.7, inverse_mass=DENSE, max_depth=4),
    "hmc": lambda: jb.hmc(step_size=0.5, inverse_mass=DENSE),
    "mala": lambda: jb.mala(step_size=0.5, inverse_mass=DENSE),
    "random_walk": lambda: jb.random_walk(inverse_mass=np.array([1, 2, 0.5])),
    "slice": jb.slice_sampler,
    "blackjax": lambda: jb.from_blackjax(blackjax.barker, step_size=1.0),
    "cycle": lambda: jb.cycle(jb.mala(), jb.repeat(jb.random_walk(), 2)),
    "mixture": lambda: jb.mixture([jb.mala(), jb.random_walk()], [1, 2]),
}
MIXED = {
    "gibbs": lambda: jb.gibbs(
        {
            "mu": jb.elliptical_slice(np.zeros(2), np.eye(2)),
            "rate": jb.metropolis_hastings(scale_rate, log_scale_rate),
            "z": jb.categorical(3),
        }
    ),
    "nested": lambda: jb.mixture(
        [
            jb.gibbs(
                {
                    ("mu", "rate"): jb.gibbs(
                        {"rate": jb.mala(), "mu": jb.exact(draw_mu, pass_data=True)}
                    )
                }
            ),
            jb.repeat(jb.gibbs({"z": jb.categorical(3)}), 2),
        ]
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("nuts", "hmc", "gibbs") else pytest.param(name, marks=pytest.mark.slow)
        for name in (*CONTINUOUS, *MIXED)
    ],
)
def test_the_posterior_is_invariant(name):
    result = check((CONTINUOUS | MIXED)[name](), discrete=name in MIXED)
    assert result.passed, result


def test_a_missing_hastings_term_is_caught():
    kernel = jb.gibbs({"mu": jb.random_walk(), "rate": jb.metropolis_hastings(scale_rate)})
    assert check(kernel).p_value < 1e-6


def test_a_stale_cached_density_is_caught(monkeypatch):
    monkeypatch.setattr(ContinuousKernel, "refresh", lambda kernel, density, state, position: state)
    assert check(jb.gibbs({"mu": jb.random_walk(), "rate": jb.random_walk()})).p_value < 1e-6


def test_a_dropped_jacobian_is_caught(monkeypatch):
    monkeypatch.setattr(supports._Positive, "constrain", lambda _, free: (jnp.exp(free), None))
    assert check(jb.random_walk()).p_value < 1e-6
