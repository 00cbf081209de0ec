import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.scipy import stats

import jaxbayes as jb
from benchmarks.bayes import posteriors


def flat(params):
    return 0.0


def linear(p, d):
    return stats.norm.logpdf(d["y"], d["x"] @ p["beta"], p["sigma"])


def logistic(p, d):
    return -jnp.logaddexp(0, (1 - 2 * d["y"]) * (d["x"] @ p["beta"]))


def poisson(p, d):
    return d["y"] * (d["x"] @ p["beta"]) - jnp.exp(d["x"] @ p["beta"])


LINEAR = jb.Model(flat, linear, {"sigma": jb.positive})
LOGISTIC, POISSON = jb.Model(flat, logistic), jb.Model(flat, poisson)
START = {"beta": np.zeros(4), "sigma": 1.0}


def uncentred(family, seed=0, rows=400):
    rng = np.random.default_rng(seed)
    school, iq = rng.integers(2, size=rows), rng.normal(100, 15, rows)
    x = np.stack([np.ones(rows), school, iq, school * iq], 1)
    score = x @ [-3, 0.5, 0.03, -0.004]
    y = {
        "linear": rng.normal(3e4 + 1e4 * score, 2e4),
        "logistic": rng.random(rows) < 1 / (1 + np.exp(-score)),
        "poisson": rng.poisson(np.exp(score + 2)),
    }
    return {"x": x, "y": y[family].astype(float)}


def reference(family, data):
    """Maximum likelihood by statsmodels, whose linear errors are rescaled from n − k to n."""
    if family == "linear":
        fit = sm.OLS(data["y"], data["x"]).fit()
        return fit.params, fit.bse * np.sqrt(fit.df_resid / fit.nobs)
    fit = {"logistic": sm.Logit, "poisson": sm.Poisson}[family](data["y"], data["x"]).fit(disp=0)
    return fit.params, fit.bse


def assert_matches(estimate, expected, errors, tolerance):
    assert estimate.converged and estimate.problems == []
    assert np.max(abs(estimate.params["beta"] - expected) / errors) < tolerance
    np.testing.assert_allclose(estimate.standard_errors["beta"], errors, rtol=tolerance)


@pytest.mark.parametrize("double", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["linear", "logistic", "poisson"])
def test_regressions_with_uncentred_predictors_match_statsmodels(family, double):
    model = {"linear": LINEAR, "logistic": LOGISTIC, "poisson": POISSON}[family]
    for seed in range(10):
        data = uncentred(family, seed)
        with jax.enable_x64(double):
            estimate = jb.mle(model, START if model is LINEAR else {"beta": [0] * 4}, data=data)
        assert_matches(estimate, *reference(family, data), 1e-4 if double else 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("name", ["kid_scores", "earnings"])
def test_real_regressions_match_statsmodels(shared, name, double):
    posterior = posteriors.load(name, shared / "posteriors")
    with jax.enable_x64(double):
        estimate = jb.mle(LINEAR, posterior.init, data=posterior.data)
    assert_matches(estimate, *reference("linear", posterior.data), 1e-4 if double else 0.02)


def test_map_is_the_mode_in_the_users_coordinates():
    def prior(p):
        return stats.gamma.logpdf(p["rate"], 3) + jnp.log(p["shares"]).sum()

    def likelihood(p, d):
        return stats.poisson.logpmf(d["count"], p["rate"]) + jnp.log(p["shares"])[d["label"]]

    model = jb.Model(prior, likelihood, {"rate": jb.positive, "shares": jb.simplex})
    data = pd.DataFrame({"count": [1, 4, 0, 3], "label": [0, 0, 1, 0]})
    estimate = jb.map_estimate(model, {"rate": 1.0, "shares": np.ones(3) / 3}, data=data)
    shares = np.array([4, 2, 1]) / 7
    # With a Jacobian the rate would be 11/5.
    assert estimate.params["rate"] == pytest.approx(10 / 5, rel=1e-3)
    assert estimate.standard_errors["rate"] == pytest.approx(10**0.5 / 5, rel=1e-3)
    np.testing.assert_allclose(estimate.params["shares"], shares, rtol=1e-3)
    covariance = (np.diag(shares) - np.outer(shares, shares)) / 7
    np.testing.assert_allclose(estimate.covariance[1:, 1:], covariance, rtol=1e-2)
    assert estimate.summary()["shares[2]"]["estimate"] == pytest.approx(1 / 7, rel=1e-3)


def failure(model, init, data, **options):
    with pytest.warns(jb.SamplingWarning):
        estimate = jb.mle(model, init, data=data, **options)
    assert not estimate.converged
    named = {p.kind: [n for n in estimate.names if f'"{n}"' in p] for p in estimate.problems}
    return estimate, named


def mixture(p, y):
    parts = stats.norm.logpdf(y[:, None], p["mu"][None], p["sigma"][None])
    return jax.nn.logsumexp(parts, 1)


MIXTURE = jb.Model(flat, mixture, {"sigma": jb.positive})
BERNOULLI = jb.Model(flat, lambda p, y: stats.bernoulli.logpmf(y, p[None]), jb.unit_interval)


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 5))]
)
class TestNoUniqueOptimum:
    @pytest.fixture(autouse=True)
    def precision(self, double):
        with jax.enable_x64(double):
            yield

    def test_separable_data(self, seed):
        data = uncentred("logistic", seed)
        data["y"] = 1.0 * (data["x"][:, 2] > 104)
        _, named = failure(LOGISTIC, {"beta": np.zeros(4)}, data)
        assert "beta[0]" in named["runaway"]

    def test_one_separating_column_leaves_the_other_errors(self, seed):
        data = uncentred("logistic", seed)
        data["x"][:, 3] = (np.arange(400) < 20) * data["y"]
        estimate, named = failure(LOGISTIC, {"beta": np.zeros(4)}, data)
        assert named == {"runaway": ["beta[3]"]}
        rest = data["x"][:, 3] == 0
        _, errors = reference("logistic", {"x": data["x"][rest, :3], "y": data["y"][rest]})
        np.testing.assert_allclose(estimate.standard_errors["beta"], [*errors, np.nan], rtol=0.02)

    def test_collinear_columns(self, seed):
        data = uncentred("linear", seed)
        data["x"][:, 3] = 0.3 * data["x"][:, 2] + 7
        _, named = failure(LINEAR, START, data)
        assert named == {"unidentified": ["beta[0]", "beta[2]", "beta[3]"]}

    def test_a_perfect_fit(self, seed):
        data = uncentred("linear", seed)
        data["y"] = data["x"] @ [1, 2, 0.3, 0.1]
        assert failure(LINEAR, START, data)[1] == {"unbounded": ["sigma"]}

    def test_a_collapsing_variance(self, seed):
        y = np.append(np.random.default_rng(seed).normal(size=30), 8.3)
        _, named = failure(MIXTURE, {"mu": [0.0, 8.0], "sigma": [1.0, 0.5]}, y)
        assert named == {"unbounded": ["sigma[1]"]}

    def test_a_boundary(self, seed):
        y = np.stack([np.full(20, seed % 2), np.arange(20) <= seed], 1)
        estimate, named = failure(BERNOULLI, [0.5, 0.5], y)
        assert named == {"boundary": ["params[0]"]}
        np.testing.assert_allclose(estimate.params, y.mean(0), atol=1e-3)


def test_separable_data_that_saturate_a_sigmoid_are_reported():
    def likelihood(p, d):
        return stats.bernoulli.logpmf(d["y"], jax.nn.sigmoid(d["x"] @ p["beta"]))

    model = jb.Model(flat, likelihood)
    for seed in range(5):
        data = uncentred("logistic", seed)
        data["y"] = 1.0 * (data["x"][:, 2] > 104)
        # Rounding decides which of the two each coefficient shows first.
        kinds = set(failure(model, {"beta": np.zeros(4)}, data)[1])
        assert kinds and kinds <= {"saturated", "runaway"}


def test_a_curved_ridge_and_an_unused_parameter_are_not_identified():
    model = jb.Model(flat, lambda p, y: -((y - p["a"] * p["b"]) ** 2) - (y - p["c"]) ** 2)
    y = np.random.default_rng(0).normal(3, 1, 50)
    for a in (0.0, 1.0, -20.0):
        _, named = failure(model, {"a": a, "b": 0.5, "c": 0.0, "spare": 1.0}, y)
        assert named == {"unidentified": ["a", "b", "spare"]}


def test_an_undeclared_wall_is_a_boundary():
    model = jb.Model(flat, lambda p, y: stats.uniform.logpdf(y, 0, p["top"]), {"top": jb.positive})
    estimate, named = failure(model, {"top": 10.0}, [1.0, 3.0, 2.0])
    assert named == {"boundary": ["top"]}
    assert estimate.params["top"] == pytest.approx(3, rel=1e-3)


def test_an_unseen_category_puts_a_simplex_on_its_boundary():
    model = jb.Model(flat, lambda p, y: jnp.log(p)[y], jb.simplex)
    assert list(failure(model, np.ones(3) / 3, [0, 1, 1])[1]) == ["boundary"]


def test_running_out_of_steps_is_not_convergence():
    assert list(failure(LINEAR, START, uncentred("linear"), max_steps=3)[1]) == ["unfinished"]


def two_clusters():
    return np.random.default_rng(0).normal(size=31) + np.where(np.arange(31) < 15, -3, 3)


def test_a_symmetric_start_leaves_its_saddle():
    estimate = jb.mle(MIXTURE, {"mu": [0.0, 0.0], "sigma": [1.0, 1.0]}, data=two_clusters())
    assert estimate.converged
    np.testing.assert_allclose(np.sort(estimate.params["mu"]), [-3, 3], atol=0.6)


def test_restarts_find_the_higher_mode_and_pass_over_a_collapse():
    def logdensity(x):
        return jnp.logaddexp(-2 * (x - 1) ** 2, 2 - 2 * (x + 2) ** 2)

    assert jb.map_estimate(logdensity, 1.0).params == pytest.approx(1, abs=0.01)
    assert jb.map_estimate(logdensity, 1.0, restarts=10).params == pytest.approx(-2, abs=0.01)
    y = np.append(two_clusters()[:30], 6.5)
    init = {"mu": [0.0, 6.5], "sigma": [3.0, 0.2]}
    assert "unbounded" in failure(MIXTURE, init, y)[1]
    assert jb.mle(MIXTURE, init, data=y, restarts=20).converged


def test_a_bootstrap_is_one_call_and_reports_each_fit():
    data = uncentred("logistic")
    samples = [uncentred("logistic", seed) for seed in range(3)]
    samples.append(data | {"y": 1.0 * (data["x"][:, 2] > 100)})
    stacked = jax.tree.map(lambda *parts: np.stack(parts), *samples)
    estimates = jax.vmap(lambda d: jb.mle(LOGISTIC, {"beta": np.zeros(4)}, data=d))(stacked)
    assert estimates.converged.tolist() == [True, True, True, False]
    assert estimates.problems[0].startswith("In 1 of 4 fits: The optimum does not exist")
    assert "3 converged" in repr(estimates)
    for number in range(3):
        one = jax.tree.map(lambda x, number=number: x[number], estimates)
        assert_matches(one, *reference("logistic", samples[number]), 0.02)


def test_minibatches_reach_the_same_answer_whatever_the_learning_rate():
    data = uncentred("logistic", rows=1003)
    estimate = jb.mle(
        LOGISTIC, {"beta": np.zeros(4)}, data=data, batch_size=100, optimizer=optax.sgd(1e6)
    )
    assert_matches(estimate, *reference("logistic", data), 0.02)


def test_minibatch_steps_alone_come_close():
    model, y = jb.Model(flat, lambda mu, y: -((y - mu) ** 2) / 2), np.linspace(2, 4, 1000)
    estimate = jb.mle(model, 0.0, data=y, batch_size=50, max_steps=0, tolerance=1)
    assert estimate.params == pytest.approx(3, abs=0.03)


def test_minibatches_refuse_rows_that_depend_on_each_other():
    model = jb.Model(flat, lambda p, y: -((y - p * jnp.cumsum(y)) ** 2))
    with pytest.raises(ValueError, match="other rows"):
        jb.mle(model, 0.0, data=np.arange(100.0), batch_size=10)


def test_many_parameters_need_no_hessian():
    scales = np.geomspace(1, 30, 3000)
    estimate = jb.map_estimate(lambda x: -jnp.sum((x / scales - 1) ** 2) / 2, np.zeros(3000))
    assert estimate.converged and estimate.standard_errors is None
    np.testing.assert_allclose(estimate.params, scales, rtol=0.02)
    data = uncentred("logistic")
    data["y"] = 1.0 * (data["x"][:, 2] > 100)
    assert "runaway" in failure(LOGISTIC, {"beta": np.zeros(4)}, data, hessian=False)[1]


@pytest.mark.parametrize(
    ("likelihood", "change", "message"),
    [
        (lambda p, d: linear(p, d).sum(), {}, "one value an observation"),
        (lambda p, d: d["y"][:, None] - (d["x"] @ p["beta"])[None], {}, "broadcast"),
        (linear, {"y": np.where(np.arange(400) == 7, np.nan, 1)}, r'data\["y"\]\[7\] is NaN'),
        (linear, {"x": np.zeros((0, 4)), "y": []}, "no rows"),
        (lambda p, d: d["y"] * jnp.log(p["sigma"] - 1.5), {}, 'nan at init. "sigma"'),
    ],
)
def test_bad_input_is_named(likelihood, change, message):
    with pytest.raises(ValueError, match=message):
        jb.mle(jb.Model(flat, likelihood), START, data=uncentred("linear") | change)


def test_names_stay_text_in_a_notebook():
    estimate = jb.map_estimate(lambda p: -(p["<b>$x$"] ** 2), {"<b>$x$": 1.0})
    assert "<b>" not in estimate._repr_html_() and "<b>$x$" in repr(estimate)


def test_the_search_lowers_for_accelerators(accelerator):
    search = jax.jit(lambda d: jb.mle(LINEAR, START, data=d, restarts=2, batch_size=64).params)
    exported = accelerator.lower(search, uncentred("linear"))
    assert "precision = [HIGHEST, HIGHEST]" in exported.mlir_module()
