import jax
import numpy as np
import pytest
from scipy import signal, special

import jaxbayes as jb
from jaxbayes.core import batches


def test_the_mean_and_its_error_survive_a_large_offset():
    result = jb.monte_carlo(
        jax.random.PRNGKey(0),
        lambda x: {"far": 1e4 + x, "tail": x > 1},
        jax.random.normal,
        draws=200_001,
    )
    tail = special.ndtr(-1)
    for name, mean, sd in (("far", 1e4, 1), ("tail", tail, (tail - tail**2) ** 0.5)):
        assert result.standard_error[name] == pytest.approx(sd / 200_001**0.5, rel=0.02)
        assert abs(result.mean[name] - mean) < 4 * result.standard_error[name]


def test_weighted_moments_in_batches_match_the_dense_formulas(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_VALUES", 7)
    values, log_weights = np.random.default_rng(0).normal(size=(2, 1, 100))
    log_weights[0, :15] = -np.inf
    fit = jb.Fit(values, log_weights=log_weights, method="importance")
    result, shares = jb.expectation(lambda x: x, fit), special.softmax(log_weights[0])
    gaps = values[0] - shares @ values[0]
    error = np.sqrt(shares**2 @ gaps**2 / (1 - shares @ shares))
    expected = shares @ values[0], np.sqrt(shares @ gaps**2), error
    assert tuple(result) == pytest.approx(expected, rel=1e-4)


def test_the_error_allows_for_autocorrelation():
    noise = np.random.default_rng(0).normal(size=(4, 4000, 50))
    result = jb.expectation(lambda x: x, jb.Fit(signal.lfilter([1], [1, -0.9], noise, 1)))
    # Independent draws of this spread would give 0.018.
    assert result.standard_error.mean() == pytest.approx(10 / 16000**0.5, rel=0.1)
