import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxbayes as jb
from jaxbayes.core import batches
from jaxbayes.estimation import predictive
from tests.bayes.estimation.conjugate import Regression

KEY = jax.random.key(0)
NEW = {"x": np.array([[0, 0, 0], [1, 2, -1], [3, -3, 0.0]]), "y": np.array([0.5, -1, 2])}
NORMAL = jb.Model(lambda mu: -(mu**2), lambda mu, y: jax.scipy.stats.norm.logpdf(y, mu))


@pytest.fixture(scope="module")
def problem():
    return Regression.simulated(rows=12)


def test_a_conjugate_regression_matches_its_student_t_and_the_plug_in_does_not(problem):
    exact, fit = problem.log_predictive(**NEW), problem.fit()
    density = jb.expectation(lambda p, d: jnp.exp(problem.model.log_likelihood(p, d)), fit, NEW)
    error = abs(jb.log_predictive(problem.model, fit, NEW) - exact)
    # Four Monte Carlo errors: a false alarm in a thousand.
    assert np.all(error < 4 * density.standard_error / density.mean) and error[0] < 0.02
    estimate = jb.mle(problem.model, problem.init, data=problem.data)
    mean, sd = NEW["x"] @ estimate.params["beta"], estimate.params["variance"] ** 0.5
    plug_in = jb.log_predictive(problem.model, estimate, NEW)
    np.testing.assert_allclose(plug_in, stats.norm.logpdf(NEW["y"], mean, sd), rtol=1e-4)
    assert abs(plug_in - exact).max() > 0.3
    predicted = jb.predict(lambda p, x: x @ p["beta"], estimate, NEW["x"])
    np.testing.assert_allclose(predicted, mean, rtol=1e-5)


def test_weights_batches_and_far_tails_give_the_dense_answer(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_VALUES", 30)
    rng = np.random.default_rng(0)
    mu, log_weights = rng.normal(size=(2, 2, 51))
    log_weights[0, :20], mu[0, :20] = -np.inf, np.nan
    y, kept = pd.Series([0.0, 1.0, 300.0]), np.isfinite(log_weights)
    terms = stats.norm.logpdf(y.to_numpy()[:, None], mu[kept]) + special.log_softmax(
        log_weights[kept]
    )
    result = jb.log_predictive(NORMAL, jb.Fit(mu, log_weights=log_weights + 1e4), y)
    np.testing.assert_allclose(result, special.logsumexp(terms, 1), rtol=1e-5)


def test_an_impossible_observation_is_minus_infinity_and_nan_is_an_error():
    model, fit = jb.Model(lambda p: 0.0, lambda p, y: jnp.log(y * p)), jb.Fit(np.ones((1, 3)))
    assert jb.log_predictive(model, fit, [1.0, 0.0]).tolist() == pytest.approx(
        [0, -np.inf], abs=1e-6
    )
    with pytest.raises(ValueError, match="NaN for 1 of 2 observations, first at index 1"):
        jb.log_predictive(model, fit, [1.0, -1.0])


def test_predict_keeps_the_draws_axes_and_resamples_weighted_draws():
    draws = np.arange(8.0).reshape(2, 4)
    result = jb.predict(lambda mu, n: {"repeated": jnp.full(n, mu)}, jb.Fit(draws), 3)
    np.testing.assert_array_equal(result["repeated"], np.repeat(draws[..., None], 3, -1))
    weighted = jb.Fit(draws, log_weights=np.where(draws > 5, np.log(3) * (draws - 6), -np.inf))
    assert np.sort(jb.predict(lambda mu: mu, weighted), None).tolist() == [6] * 2 + [7] * 6


def test_predictions_too_large_for_memory_are_refused_at_once():
    with pytest.raises(MemoryError, match="expectation"):
        jb.predict(lambda mu: jnp.full(10**9, mu), jb.Fit(np.zeros((4, 1000))))


def test_simulations_follow_the_prior_and_the_posterior_predictive():
    def simulator(key, mu, scale):
        return mu + scale * jax.random.normal(key)

    prior = jb.simulate(KEY, simulator, jax.random.normal, 2.0, draws=4000)
    assert stats.kstest(prior[0], stats.norm(0, 5**0.5).cdf).pvalue > 1e-3
    fit = jb.Fit(np.random.default_rng(0).normal(3, 1, (4, 1000)))
    posterior = jb.simulate(KEY, simulator, fit, 1.0)
    assert posterior.shape == (4, 1000)
    assert stats.kstest(posterior.ravel(), stats.norm(3, 2**0.5).cdf).pvalue > 1e-3


def test_a_fit_from_another_model_is_noticed(problem):
    draws = problem.fit().draws
    for other in ({"mu": draws["beta"]}, draws | {"beta": draws["beta"][..., :2]}):
        with pytest.raises(ValueError, match="another model"):
            jb.log_predictive(problem.model, jb.Fit(other), NEW)
    with pytest.raises(ValueError, match='"variance" outside'):
        jb.log_predictive(problem.model, jb.Fit(draws | {"variance": -draws["variance"]}), NEW)
    with pytest.warns(jb.SamplingWarning, match='never reads "extra"'):
        jb.log_predictive(problem.model, jb.Fit(draws | {"extra": draws["variance"]}), NEW)


def test_the_running_average_lowers_for_accelerators(accelerator):
    program = jax.jit(lambda *args: predictive._accumulate(NORMAL.log_likelihood, *args))
    rows, draws = jnp.zeros(5), jnp.zeros(3)
    exported = accelerator.lower(program, (rows, rows), draws, draws, rows)
    assert exported.platforms == (accelerator.platform,)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_four_thousand_draws_of_a_million_observations_need_under_two_gigabytes():
    script = """
import jax, numpy as np, jaxbayes as jb
rng = np.random.default_rng(0)
data = {"x": rng.normal(size=(10**6, 5)), "y": rng.normal(size=10**6)}
model = jb.Model(lambda b: 0.0, lambda b, d: jax.scipy.stats.norm.logpdf(d["y"], d["x"] @ b))
fit = jb.Fit(rng.normal(0, 0.1, (4, 1000, 5)))
assert np.isfinite(jb.log_predictive(model, fit, data)).sum() == 10**6
assert jb.expectation(lambda b, x: x @ b, fit, data["x"]).mean.shape == (10**6,)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    peak = int(
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    )
    print(f"peak memory {peak / 1e6:.2f} GB")
    assert peak < 2e6
