import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density

import jaxbayes as jb

KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def numpyro_broadcasts():
    with jax.numpy_rank_promotion("allow"):
        yield


def many_supports(y):
    with numpyro.plate("groups", 2):
        mu = numpyro.sample("mu", dist.Normal())
        sigma = numpyro.sample("sigma", dist.HalfNormal())
    numpyro.sample("box", dist.Uniform(-1, 4))
    numpyro.sample("weights", dist.Dirichlet(jnp.ones(3)))
    numpyro.sample("factor", dist.LKJCholesky(3))
    z = numpyro.sample("z", dist.Bernoulli(0.3))
    numpyro.sample("y", dist.Normal(mu[z], sigma[z]), obs=y)


def test_the_density_and_supports_are_numpyros():
    logdensity, init, supports = jb.from_numpyro(many_supports, y=0.5)
    expected = {"sigma": jb.positive, "box": jb.interval(-1, 4), "weights": jb.simplex}
    expected |= {"factor": jb.correlation_cholesky, "z": jb.discrete}
    assert {name: supports[name] for name in expected} == expected
    assert set(init) == {"mu", *expected}
    theirs = jax.jit(lambda p: log_density(many_supports, (0.5,), {}, p)[0])(init)
    assert jax.jit(logdensity)(init) == pytest.approx(theirs)


def dependent_bound():
    top = numpyro.sample("top", dist.Gamma(4.0))
    below = numpyro.sample("below", dist.Uniform(0, top))
    numpyro.deterministic("gap", top - below)


def test_a_bound_that_depends_on_another_site_keeps_its_jacobian():
    converted = jb.from_numpyro(dependent_bound)
    assert set(converted.init) == {"top", "below_unconstrained"}
    summary = jb.sample(KEY, *converted, keep=converted.logdensity.sites).summary()
    for name, mean in {"top": 4, "below": 2, "gap": 2}.items():
        assert abs(summary[name]["mean"] - mean) < 4 * summary[name]["mcse"]
    assert np.isfinite(summary["gap"]["rhat"])
