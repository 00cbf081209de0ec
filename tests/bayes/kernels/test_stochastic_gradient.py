"""SGLD and SGHMC against a conjugate posterior."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import stats

import jaxbayes as jb

KEY, ROWS, generator = jax.random.key(0), 2000, np.random.default_rng(0)
SCALES = np.array([1.0, 0.02])
X = (generator.normal(size=(ROWS, 2)) + generator.normal(size=(ROWS, 1))) / SCALES
Y = X @ (SCALES * [1.0, -2.0]) + 3 * generator.normal(size=ROWS)
INIT = {"beta": np.zeros(2), "variance": 1.0}
# Normal-inverse-gamma. The prior is worth hundreds of rows, so counting it wrongly would show.
PRIOR = 500 / SCALES**2
MODEL = jb.Model(
    lambda p: (
        norm.logpdf(p["beta"], 0, jnp.sqrt(p["variance"] / PRIOR)).sum() - jnp.log(p["variance"])
    ),
    lambda p, data: norm.logpdf(data[1], data[0] @ p["beta"], jnp.sqrt(p["variance"])),
    {"variance": jb.positive},
)
PRECISION = X.T @ X + np.diag(PRIOR)
BETA = np.linalg.solve(PRECISION, X.T @ Y)
VARIANCE = stats.invgamma(ROWS / 2, scale=(Y @ Y - BETA @ PRECISION @ BETA) / 2)
MEAN = np.append(BETA, VARIANCE.mean())
STD = np.append(np.sqrt(VARIANCE.mean() * np.diag(np.linalg.inv(PRECISION))), VARIANCE.std())


def assert_exact(fit):
    """With 1,500 effective draws, the limits are over 4.5 standard errors beyond a 2% bias."""
    draws = np.column_stack([fit.draws["beta"].reshape(-1, 2), fit.draws["variance"].ravel()])
    np.testing.assert_allclose((draws.mean(0) - MEAN) / STD, 0, atol=0.14)
    np.testing.assert_allclose(draws.std(0) / STD, 1, atol=0.1)


@pytest.mark.parametrize("kernel", [jb.sghmc, jb.sgld])
def test_a_model_gets_its_exact_posterior(kernel):
    fit = jb.sample(KEY, MODEL, INIT, data=(X, Y), kernel=kernel(batch_size=32), warmup=300)
    assert_exact(fit)
    assert fit.method == kernel.__name__


@pytest.mark.slow
def test_they_serve_as_blocks_of_a_gibbs_sampler():
    kernel = jb.gibbs({"beta": jb.sghmc(), "variance": jb.sgld()})
    assert_exact(jb.sample(KEY, MODEL, INIT, data=(X, Y), kernel=kernel))


@pytest.mark.slow
def test_they_run_under_jit():
    def run(key):
        return jb.run_chains(key, MODEL, INIT, data=(X, Y), kernel=jb.sghmc())

    assert_exact(jb.diagnose(*jax.jit(run)(KEY)))


@pytest.mark.slow
def test_a_step_that_is_too_large_is_reported():
    kernel = jb.sgld(step_size=3.0, adapt=False)
    with pytest.warns(jb.SamplingWarning) as caught:
        jb.sample(KEY, MODEL, INIT, data=(X, Y), kernel=kernel, warmup=0, draws=20)
    assert any("80 of 80 draws diverged" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("logdensity", "data", "message"),
    [
        (lambda mu: -(mu**2), None, "no rows to choose from"),
        (lambda mu, y: -jnp.sum((y[1:] - mu * y[:-1]) ** 2), Y, "term changes"),
        (lambda mu, y: -jnp.mean((y - mu) ** 2), Y, "term changes"),
        (lambda mu, y: -jnp.sum((y - mu * X[:, 0]) ** 2), Y, "On a batch of rows it failed"),
    ],
)
def test_a_density_that_is_no_sum_over_rows_is_refused(logdensity, data, message):
    with pytest.raises(ValueError, match=message):
        jb.sample(KEY, logdensity, 0.5, data=data, kernel=jb.sgld())


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="batch_size must be"):
        jb.sghmc(batch_size=0)
