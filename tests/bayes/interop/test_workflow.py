"""Every entry point on one conjugate NumPyro model, whose zero-sum site has an alias.

Means are held to 5 Monte Carlo errors, which a sound method misses about once in a million.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxbayes as jb

KEY, GROUP = jax.random.key(0), np.arange(30) % 3
Y = np.random.default_rng(0).normal(np.array([-1.0, 1.0, 3.0])[GROUP])
DESIGN = np.column_stack([np.eye(3)[GROUP], np.ones(30)])
PRIOR = np.diag([4.0, 4, 4, 4]) - np.pad(np.full((3, 3), 4 / 3), (0, 1))
MARGINAL = DESIGN @ PRIOR @ DESIGN.T + np.eye(30)
GAIN = PRIOR @ DESIGN.T @ np.linalg.inv(MARGINAL)
MEAN, COVARIANCE = GAIN @ Y, PRIOR - GAIN @ DESIGN @ PRIOR  # of a[0], a[1], a[2] and mu
LOG_EVIDENCE = stats.multivariate_normal(cov=MARGINAL).logpdf(Y)


def model(group, y=None, location=0.0):
    mu = numpyro.sample("mu", dist.Normal(location, 2))
    a = numpyro.sample("a", dist.ZeroSumNormal(2.0, (3,)))
    with numpyro.plate("group", 3):
        means = numpyro.deterministic("means", mu + a)
    with numpyro.plate("row", len(group)):
        numpyro.sample("y", dist.Normal(means[group], 1), obs=y)


def joined(params):
    return np.concatenate([params["a"], params["mu"][..., None]], -1)


@pytest.fixture(scope="module")
def converted():
    return jb.from_numpyro(model, GROUP, y=Y, location=0.0)


@pytest.fixture(scope="module")
def fit(converted):
    return jb.sample(KEY, *converted, coords={"group": ["x", "y", "z"]})


def test_sites_come_back_under_their_names_with_their_plates(fit):
    assert set(fit.draws) == {"mu", "a", "a_unconstrained"}
    for row, mean in zip(fit.summary(["a", "mu"]).values(), MEAN, strict=True):
        assert abs(row["mean"] - mean) < 5 * row["mcse"]
    expected = fit.draws["a"] + fit.draws["mu"][..., None]
    np.testing.assert_allclose(fit.derived["means"], expected, atol=1e-5)
    assert "means[z]" in repr(fit)
    assert "unconstrained" not in repr(fit)
    assert "a_unconstrained[1]" in fit.summary()


def test_new_arguments_reach_the_prior_too_and_compile_nothing(converted, fit, compilations):
    moved = jb.sample(KEY, *converted, data={"y": Y + 50, "location": 50.0})
    again = jb.sample(KEY, *jb.from_numpyro(model, GROUP, y=Y + 50, location=50.0))
    assert compilations() == 0
    for row in (moved.summary()["mu"], again.summary()["mu"]):
        assert abs(row["mean"] - MEAN[3] - 50) < 5 * row["mcse"]


def test_a_saved_fit_continues_and_starts_another(converted, fit, tmp_path):
    fit.save(tmp_path / "fit")
    loaded = jb.load(tmp_path / "fit")
    longer = jb.extend(loaded, converted.logdensity, draws=10)
    assert longer.draws["a"].shape == longer.derived["means"].shape == (4, 1010, 3)
    assert not jb.sample(KEY, *converted, starts=loaded).problems


def test_point_estimates_are_the_exact_ones(converted):
    estimate = jb.map_estimate(*converted)
    np.testing.assert_allclose(joined(estimate.params), MEAN, atol=0.01)
    np.testing.assert_allclose(joined(estimate.standard_errors) ** 2, np.diag(COVARIANCE), 0.01)
    assert estimate.summary()["a[2]"]["estimate"] == estimate.params["a"][2]
    means = np.bincount(GROUP, Y) / 10
    params = jb.mle(*converted).params
    np.testing.assert_allclose(params["a"] + params["mu"], means, atol=0.01)


def test_loo_is_the_exact_one(converted, fit):
    precision = np.linalg.inv(MARGINAL)
    sd = np.diag(precision) ** -0.5
    exact = stats.norm.logpdf(precision @ Y * sd**2, 0, sd)
    np.testing.assert_allclose(jb.loo(*converted, fit).pointwise, exact, atol=0.1)
    with pytest.raises(ValueError, match="from other data"):
        jb.loo(converted.logdensity, fit, data={"y": Y[::-1]})


def test_the_predictive_density_of_fewer_rows_is_the_exact_one(converted, fit):
    rows, y = DESIGN[:2], [0.0, 0.5]
    exact = stats.norm.logpdf(y, rows @ MEAN, np.sqrt(1 + np.diag(rows @ COVARIANCE @ rows.T)))
    found = jb.log_predictive(converted.logdensity, fit, {"group": [0, 1], "y": y})
    np.testing.assert_allclose(found, exact, atol=0.05)


def test_the_evidence_is_the_exact_one(converted, fit):
    found = jb.evidence(KEY, *converted, fit)
    assert abs(found.log_value - LOG_EVIDENCE) < 5 * found.standard_error + 1e-3 < 0.1


def test_replicas_follow_the_posterior_or_the_prior(converted, fit):
    replicas = jb.simulate(KEY, converted.logdensity, fit, data={"group": [0, 1, 2], "y": None})
    assert set(replicas) == {"means", "y"}
    np.testing.assert_allclose(replicas["y"].mean((0, 1)), DESIGN[:3] @ MEAN, atol=0.1)
    prior = jb.simulate(KEY, *converted, draws=4000)
    assert set(prior) == {"mu", "a", "means", "y"}
    np.testing.assert_allclose(prior["y"].var((0, 1)), np.diag(MARGINAL), rtol=0.15)


@pytest.mark.parametrize(
    "method",
    [
        "laplace",
        *(pytest.param(m, marks=pytest.mark.slow) for m in ("variational", "pathfinder", "smc")),
    ],
)
def test_other_methods_give_fits_that_serve_as_well(converted, method):
    fit = getattr(jb, method)(KEY, *converted)
    np.testing.assert_allclose(joined(fit.draws).mean((0, 1)), MEAN, atol=0.06)
    assert fit.derived["means"].shape == fit.draws["a"].shape
    assert jb.evidence(KEY, *converted, fit).log_value == pytest.approx(LOG_EVIDENCE, abs=0.1)


@pytest.mark.slow
def test_a_fit_that_kept_the_sites_serves_as_well(converted, fit):
    kept = jb.sample(KEY, *converted, keep=converted.logdensity.sites)
    assert set(kept.draws) == {"mu", "a", "means"}
    assert jb.loo(*converted, kept).elpd == pytest.approx(jb.loo(*converted, fit).elpd, abs=0.01)
    assert jb.evidence(KEY, *converted, kept).log_value == pytest.approx(LOG_EVIDENCE, abs=0.1)
    assert set(jb.sample(KEY, *converted, keep=["a"]).draws) == {"a"}


@pytest.mark.slow
def test_arviz_gets_the_observations_and_numpyro_predicts_from_the_draws(converted, fit):
    replicas = jb.simulate(KEY, *converted, fit)
    tree = fit.to_arviz(model=converted.logdensity, posterior_predictive=replicas)
    assert tree.log_likelihood["y"].dims == ("chain", "draw", "row")
    np.testing.assert_allclose(tree.observed_data["y"], Y, 1e-6)
    theirs = numpyro.infer.Predictive(model, fit.draws, batch_ndims=2)(KEY, GROUP)["y"]
    np.testing.assert_allclose(theirs.mean((0, 1)), DESIGN @ MEAN, atol=0.1)


@pytest.mark.slow
def test_the_model_runs_in_batches_and_under_vmap(converted):
    batched = jb.map_estimate(*converted, batch_size=10, batch_steps=10)
    np.testing.assert_allclose(joined(batched.params), MEAN, atol=0.01)
    both = jax.vmap(lambda y: jb.map_estimate(*converted, data={"y": y}))(jnp.stack([Y, -Y]))
    np.testing.assert_allclose(joined(both.params), [MEAN, -MEAN], atol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": {"Y": Y}}, r"dict of the model's arguments, \(group, y=None"),
        ({"data": Y}, "dict of the model's arguments"),
        ({"init": {"mu": 0.0}}, 'site "a" is not observed, and the parameters'),
        ({"init": {"mu": [0.0, 0.0]}}, r'"mu" has shape \(2,\) in init'),
    ],
)
def test_bad_input_is_named(converted, options, message):
    with pytest.raises(ValueError, match=message):
        jb.sample(KEY, **converted._asdict() | options)
