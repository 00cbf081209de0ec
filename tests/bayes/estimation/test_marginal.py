from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import stats

import jaxbayes as jb
from jaxbayes.results.problems import Problem
from tests.bayes.estimation.conjugate import Counts, Regression

KEY = jax.random.key(0)
PROBLEMS = {
    "regression of 4": lambda: Regression.simulated(),
    "regression of 50": lambda: Regression.simulated(100, 49),
    "counts of 50": lambda: Counts(30, 17),
}
NORMAL = jb.Model(norm.logpdf, lambda mu, y: norm.logpdf(y, mu))
Y = np.array([2.0])


def assert_honest(results, exact):
    """Of 40 right z-scores, the root mean square leaves this range once in 2,000 runs."""
    errors = np.array([result.log_value - exact for result in results])
    scores = errors / [result.standard_error for result in results]
    print(
        f"worst {abs(errors).max():.4f}, rms {np.mean(errors**2) ** 0.5:.4f}, "
        f"rms z {np.mean(scores**2) ** 0.5:.2f}, within 2 errors {np.mean(abs(scores) < 2):.2f}"
    )
    assert 0.6 < np.mean(scores**2) ** 0.5 < 1.4
    return errors


@pytest.mark.parametrize(
    "name",
    [n if n == "regression of 4" else pytest.param(n, marks=pytest.mark.slow) for n in PROBLEMS],
)
def test_bridge_sampling_matches_the_closed_form(name):
    problem = PROBLEMS[name]()
    result = jb.evidence(KEY, problem.model, problem.fit(), data=problem.data)
    assert abs(result.log_value - problem.log_evidence) < min(0.05, 4 * result.standard_error)


@pytest.mark.slow
def test_the_error_bar_covers_when_draws_are_autocorrelated():
    problem, results = Regression.simulated(rows=8), []
    for seed in range(40):
        # A chain that stays ten steps at each point.
        draws = jax.tree.map(lambda x: np.repeat(x[:, :100], 10, 1), problem.fit(seed).draws)
        key = jax.random.key(seed)
        results.append(jb.evidence(key, problem.model, jb.Fit(draws), data=problem.data))
    assert_honest(results, problem.log_evidence)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_the_error_bar_covers_over_repeated_runs_of_sample(name):
    problem, results = PROBLEMS[name](), []
    for key in jax.random.split(KEY, 40):
        fit = jb.sample(key, problem.model, problem.init, data=problem.data)
        results.append(jb.evidence(key, problem.model, fit, data=problem.data))
    assert abs(assert_honest(results, problem.log_evidence)).max() < 0.05


@pytest.mark.slow
def test_the_error_bar_of_smc_covers():
    problem = Regression.simulated()
    results = [
        jb.evidence(key, problem.model, problem.fit(), data=problem.data, method="smc")
        for key in jax.random.split(KEY, 40)
    ]
    assert abs(assert_honest(results, problem.log_evidence)).max() < 0.05


@pytest.mark.parametrize(
    "name", ["regression of 4", pytest.param("counts of 50", marks=pytest.mark.slow)]
)
def test_smc_matches_the_closed_form(name):
    problem = PROBLEMS[name]()
    result = jb.evidence(KEY, problem.model, problem.fit(), data=problem.data, method="smc")
    print(result, problem.log_evidence)
    assert abs(result.log_value - problem.log_evidence) < min(0.05, 4 * result.standard_error)


def test_laplaces_error_includes_its_bias():
    problem = Regression.simulated()
    with pytest.warns(jb.SamplingWarning, match="approximation is poor"):
        result = jb.evidence(KEY, problem.model, problem.fit(), data=problem.data, method="laplace")
    assert 0.5 < abs(result.log_value - problem.log_evidence) / result.standard_error < 2


def test_one_parameter_by_weighted_draws_and_by_an_approximation():
    exact = stats.norm.logpdf(2, 0, 2**0.5)
    weighted = jb.importance(KEY, NORMAL, jax.random.cauchy, jax.scipy.stats.cauchy.logpdf, data=Y)
    unnormalised = jb.laplace(KEY, lambda mu: -((mu - 1) ** 2), 0.0)
    for fit in (weighted, unnormalised):
        result = jb.evidence(KEY, NORMAL, fit, data=Y)
        assert abs(result.log_value - exact) < min(0.01, 4 * result.standard_error + 1e-5)
    with pytest.raises(ValueError, match="another model"):
        jb.evidence(KEY, NORMAL, weighted, data=Y + 1)


def test_an_improper_prior_and_a_troubled_fit_are_reported():
    fit = jb.Fit(np.random.default_rng(0).normal(1, 0.5**0.5, (4, 500)))
    with pytest.warns(jb.SamplingWarning, match="looks improper"):
        jb.evidence(KEY, replace(NORMAL, log_prior=lambda mu: 0.0), fit, data=Y)
    with pytest.warns(jb.SamplingWarning, match=r"has problems \(rhat\)"):
        jb.evidence(KEY, NORMAL, replace(fit, problems=[Problem("rhat", "")]), data=Y)
    with pytest.raises(ValueError, match="never varies"):
        jb.evidence(KEY, NORMAL, jb.Fit(np.zeros((4, 500))), data=Y)
