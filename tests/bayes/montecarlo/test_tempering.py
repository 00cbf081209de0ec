import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import expon, norm
from scipy import special, stats

import jaxbayes as jb
from jaxbayes import kernels
from jaxbayes.core import batches
from jaxbayes.montecarlo import population

KEY = jax.random.key(0)


def mixture(x):
    left, right = norm.logpdf(x, -6, 0.3).sum(), norm.logpdf(x, 6, 0.6).sum()
    return jnp.logaddexp(np.log(0.3) + left, np.log(0.7) + right)


WIDE = lambda key: 8 * jax.random.normal(key, (2,)), lambda x: norm.logpdf(x, 0, 8).sum()


@pytest.mark.parametrize(
    "name",
    [
        "hmc",
        *(
            pytest.param(n, marks=pytest.mark.slow)
            for n in ("random_walk", "mala", "nuts", "slice_sampler")
        ),
    ],
)
def test_the_weights_of_far_modes_are_right(name):
    fit = jb.smc(KEY, mixture, *WIDE, kernel=getattr(kernels, name)())
    share = jb.expectation(lambda x: x[0] < 0, fit)
    assert share.mean == pytest.approx(0.3, abs=0.03)
    assert abs(fit.estimates["log_evidence"]) < 4 * fit.estimates["log_evidence_error"] < 0.3


@pytest.mark.slow
def test_discrete_and_constrained_blocks_match_quadrature(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_VALUES", 15_000)

    def prior(p):
        return expon.logpdf(p["scale"]) + np.log(1 / 3)

    def draw_prior(key):
        first, second = jax.random.split(key)
        return {"k": jax.random.randint(first, (), 0, 3), "scale": jax.random.exponential(second)}

    y = np.array([0.2, 0.9, 0.4, 0.7, 0.8])
    supports = {"k": jb.discrete, "scale": jb.positive}
    model = jb.Model(prior, lambda p, y: norm.logpdf(y, p["k"], p["scale"]), supports)
    kernel = kernels.gibbs({"k": kernels.categorical(3), "scale": kernels.random_walk()})
    fit = jb.smc(KEY, model, draw_prior, data=y, kernel=kernel, draws=1000)

    grid = np.arange(0.001, 20, 0.002)
    terms = stats.norm.logpdf(y[:, None, None], np.arange(3)[:, None], grid).sum(0) - grid
    by_k = special.logsumexp(terms, 1) + np.log(0.002 / 3)
    error = fit.estimates["log_evidence"] - special.logsumexp(by_k)
    assert abs(error) < 4 * fit.estimates["log_evidence_error"] < 0.15
    shares = jb.expectation(lambda p: p["k"] == jnp.arange(3), fit).mean
    np.testing.assert_allclose(shares, special.softmax(by_k), atol=0.03)


def test_a_kernel_that_does_not_move_is_reported():
    kernel = kernels.metropolis_hastings(lambda key, x: x)
    with pytest.warns(jb.SamplingWarning):
        fit = jb.smc(KEY, mixture, *WIDE, kernel=kernel, draws=200, steps=3)
    assert "stuck" in [problem.kind for problem in fit.problems]


def test_a_plain_density_needs_the_proposals_density():
    with pytest.raises(TypeError, match="log_proposal"):
        jb.smc(KEY, mixture, WIDE[0])


def test_a_step_lowers_for_accelerators(accelerator):
    def step(positions):
        fixed = kernels.hmc(), lambda args: mixture, 4
        return population._step(*fixed, 0, *population._init(*fixed, positions, None), None)[
            0
        ].point

    exported = accelerator.lower(step, jnp.zeros((8, 2)))
    assert exported.platforms == (accelerator.platform,)
