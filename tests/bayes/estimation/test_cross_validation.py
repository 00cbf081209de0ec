import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxbayes as jb
from jaxbayes.estimation import cross_validation
from tests.bayes.estimation.conjugate import Regression


def refits(problem):
    x, y = problem.data["x"], problem.data["y"]
    rests = ({"x": np.delete(x, i, 0), "y": np.delete(y, i)} for i in range(len(y)))
    return np.array([Regression(rest).log_predictive(x[i], y[i]) for i, rest in enumerate(rests)])


@pytest.fixture(scope="module")
def problem():
    return Regression.simulated(rows=60)


def test_loo_matches_exact_refits_where_the_fitted_density_does_not(problem):
    result, exact = jb.loo(problem.model, problem.fit(), data=problem.data), refits(problem)
    np.testing.assert_allclose(result.pointwise, exact, atol=0.08)
    assert result.elpd == pytest.approx(exact.sum(), abs=0.2)
    fitted = problem.log_predictive(**problem.data).sum()
    assert result.effective_parameters == pytest.approx(fitted - exact.sum(), abs=0.2)
    assert result.effective_parameters > 2


def test_loo_matches_arviz(problem):
    from arviz_stats.base import array_stats

    fit, data = problem.fit(), problem.data
    mean, sd = fit.draws["beta"] @ data["x"].T, np.sqrt(fit.draws["variance"])[..., None]
    values = stats.norm.logpdf(data["y"], mean, sd).reshape(4000, -1).T
    log_weights, shapes = array_stats.psislw(values, r_eff=cross_validation._efficiency(fit))
    result = jb.loo(problem.model, fit, data=data)
    np.testing.assert_allclose(result.pareto_k, shapes, atol=1e-3)
    np.testing.assert_allclose(
        result.pointwise, special.logsumexp(log_weights + values, 1), atol=1e-4
    )


def test_weighted_draws_are_weighted(problem):
    wide = Regression(jax.tree.map(lambda x: x[:52], problem.data)).fit()
    rest = jax.tree.map(lambda x: x[52:], problem.data)
    wide.log_weights = jb.predict(problem.model.log_likelihood, wide, rest).sum(-1)
    result = jb.loo(problem.model, wide, data=problem.data)
    assert result.elpd == pytest.approx(refits(problem).sum(), abs=0.4)


def test_an_influential_observation_is_named(problem):
    spoilt = Regression(problem.data | {"y": problem.data["y"] + 30 * (np.arange(60) == 17)})
    with pytest.warns(jb.SamplingWarning, match=r"1 of 60 observations.*indices 17\)"):
        jb.loo(spoilt.model, spoilt.fit(), data=spoilt.data)


@pytest.mark.parametrize("series", [False, True])
def test_blocks_of_observations_change_nothing(monkeypatch, series):
    def likelihood(p, y):
        return -((y - p * (jnp.roll(y, 1) if series else 1)) ** 2)

    model, rng = jb.Model(lambda p: 0.0, likelihood), np.random.default_rng(0)
    fit, y = jb.Fit(rng.normal(0, 0.05, (2, 500))), rng.normal(size=23)
    whole = jb.loo(model, fit, data=y)
    monkeypatch.setattr(cross_validation, "_HELD", 5000)
    np.testing.assert_allclose(jb.loo(model, fit, data=y).pointwise, whole.pointwise, atol=1e-5)


def test_a_fit_to_other_data_is_refused(problem):
    fit = problem.fit()
    fit.stats["logdensity"] = jb.predict(problem.model, fit, problem.data) + 5
    assert jb.loo(problem.model, fit, data=problem.data).problems == []
    with pytest.raises(ValueError, match="another model, or from other data"):
        jb.loo(problem.model, fit, data=problem.data | {"y": problem.data["y"] + 0.3})


def test_the_comparison_pairs_the_observations(problem):
    smaller = Regression(problem.data | {"x": problem.data["x"] * [1, 1, 0]})
    results = {
        name: jb.loo(p.model, p.fit(), data=p.data)
        for name, p in {"<small>": smaller, "full": problem}.items()
    }
    table, gaps = jb.compare(results), refits(smaller) - refits(problem)
    assert list(table) == ["full", "<small>"] and "<small>" not in table._repr_html_()
    assert table["<small>"]["difference"] == pytest.approx(gaps.sum(), abs=0.3)
    assert table["<small>"]["difference_error"] == pytest.approx(60**0.5 * gaps.std(), rel=0.05)
    assert f"{results['full'].elpd:.3f}" in repr(table)
    with pytest.raises(TypeError, match="all from"):
        jb.compare(results | {"other": 3.0})
