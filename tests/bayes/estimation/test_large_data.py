import jax
import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxbayes as jb
from jaxbayes.estimation import large_data
from tests.bayes.estimation.conjugate import Regression

KEY = jax.random.key(0)


def test_a_fit_from_small_batches_is_the_exact_posterior(monkeypatch):
    monkeypatch.setattr(large_data, "_SUBSET", 2000)
    monkeypatch.setattr(large_data, "_CHECKED_TERMS", 10**7)
    rng, rows = np.random.default_rng(0), 100_000
    x = rng.normal(size=(rows, 2)) + rng.normal(size=(rows, 1))
    x[:, 1] = np.arange(rows) % 5000 == 0  # A category that only one batch in 80 would hold.
    y = x @ [1.0, -2.0] + rng.normal(size=rows)
    # A constant that all rows share, so that a float32 sum would fail the importance check.
    likelihood = Regression.model.log_likelihood
    model = jb.Model(Regression.model.log_prior, lambda p, d: likelihood(p, d) - 1e4)
    init, data = {"beta": np.zeros(2), "variance": 1.0}, {"x": x, "y": y}
    fit = jb.variational(KEY, model, init, {"variance": jb.positive}, data=data, batch_size=64)

    covariance = np.linalg.inv(np.eye(2) + x.T @ x)
    mean = covariance @ x.T @ y
    variance = y @ (y - x @ mean) / rows
    sd = np.append(np.sqrt(variance * np.diag(covariance)), variance * np.sqrt(2 / rows))
    draws = np.column_stack([fit.draws["beta"][0], fit.draws["variance"][0]]).astype(float)
    np.testing.assert_allclose((draws.mean(0) - [*mean, variance]) / sd, 0, atol=0.1)
    np.testing.assert_allclose(draws.std(0), sd, rtol=0.08)
    assert 90 < fit.estimates["ess"] <= 100
    with pytest.raises(ValueError, match="too large to weigh every draw"):
        jb.evidence(KEY, model, fit, data=data)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The approximation is poor")
def test_batches_give_the_best_gaussian_for_a_skewed_posterior():
    """Gamma(2, 41), whose best Gaussian in logs is N(log(2 / 41) − 1 / 4, 1 / 2)."""
    model = jb.Model(
        lambda rate: -rate, lambda rate, y: y * jax.numpy.log(rate) - rate, jb.positive
    )
    fit = jb.variational(KEY, model, 1.0, data=np.eye(40)[0], batch_size=20)
    assert np.log(fit.draws).mean() == pytest.approx(np.log(2 / 41) - 1 / 4, abs=0.08)
    assert np.log(fit.draws).var() == pytest.approx(1 / 2, rel=0.15)


def test_rows_that_depend_on_each_other_are_refused():
    model = jb.Model(norm.logpdf, lambda mu, y: norm.logpdf(y, mu + y.mean()))
    with pytest.raises(ValueError, match="depends on that row alone"):
        jb.variational(KEY, model, 0.0, data=np.arange(50.0), batch_size=10)
