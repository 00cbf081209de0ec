import jax
import jax.numpy as jnp
import numpy as np
import pytest
from blackjax.optimizers import lbfgs
from jax.scipy.stats import norm
from scipy import stats

import jaxbayes as jb
from jaxbayes.estimation import quasi_newton
from tests.bayes.estimation.conjugate import Regression

KEY = jax.random.key(0)


def test_the_local_gaussian_is_blackjaxs():
    rng = np.random.default_rng(0)
    steps, variance = rng.normal(size=(3, 9)), rng.uniform(0.5, 2, 9)
    changes = steps * rng.uniform(0.5, 5, 9)
    ours = quasi_newton._inverse_hessian(
        np.ones(9), variance, list(zip(steps, changes, strict=True))
    )
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        factors = jax.jit(lbfgs.lbfgs_inverse_hessian_factors)(steps.T, changes.T, variance)
    beta, gamma = map(np.asarray, factors)
    covariance = np.diag(variance) + beta @ gamma @ beta.T
    axes = ours.colour(np.eye(9)) - ours.mean
    np.testing.assert_allclose(axes.T @ axes, covariance, atol=1e-9)
    exact = stats.multivariate_normal(np.ones(9), covariance).logpdf(steps)
    np.testing.assert_allclose(ours.log_density(steps), exact)
    np.testing.assert_allclose(ours.after_newton_step(steps[0]).mean, 1 - covariance @ steps[0])


def test_a_regression_has_its_closed_form_and_its_evidence():
    exact = Regression.simulated(200)
    fit = jb.pathfinder(KEY, exact.model, exact.init, data=exact.data)
    sd = np.sqrt(np.diag(exact.covariance) * exact.rate / (exact.shape - 1))
    np.testing.assert_allclose((fit.draws["beta"][0].mean(0) - exact.mean) / sd, 0, atol=0.08)
    np.testing.assert_allclose(fit.draws["beta"][0].std(0), sd, rtol=0.07)
    evidence = jb.evidence(KEY, exact.model, fit, data=exact.data)
    assert evidence.log_value == pytest.approx(exact.log_evidence, abs=0.03)


def test_paths_are_mixed_by_the_mass_of_their_modes():
    def two_modes(x):
        return jnp.logaddexp(
            norm.logpdf(x, -3, 0.1) + np.log(0.3), norm.logpdf(x, 3, 0.2) + np.log(0.7)
        )

    fit = jb.pathfinder(KEY, two_modes, -1.0)
    assert np.mean(fit.draws > 0) == pytest.approx(0.7, abs=0.04)
    assert fit.estimates["elbo"] == pytest.approx(0, abs=0.01)


def test_many_parameters_need_no_dense_matrix():
    sd = np.geomspace(0.1, 10, 300)
    fit = jb.pathfinder(
        KEY, lambda x: norm.logpdf(x, 1, sd).sum(), np.zeros(300), paths=1, max_steps=30
    )
    np.testing.assert_allclose(fit.draws[0].std(0), sd, rtol=0.07)


def test_a_funnel_is_reported_and_a_bad_start_refused():
    def funnel(p):
        return norm.logpdf(p["v"], 0, 3) + norm.logpdf(p["x"], 0, jnp.exp(p["v"] / 2)).sum()

    with pytest.warns(jb.SamplingWarning, match="approximation is poor"):
        jb.pathfinder(KEY, funnel, {"v": 0.0, "x": np.ones(2)}, paths=2)
    with pytest.raises(ValueError, match="nan at init"):
        jb.pathfinder(KEY, jnp.log, -1.0)
