"""Targets as users have them. A linear network is a GLM, which statsmodels fits another way."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special, stats

from jaxbayes import nn
from jaxbayes.nn.preparation import prepare
from tests.bayes.nn.modules import linear

KEY, generator = jax.random.key(0), np.random.default_rng(0)
X = generator.normal(size=(128, 2))
DESIGN = np.column_stack([X, np.ones(128)])
COUNTS = generator.poisson(np.exp(1 + X @ [1.0, -0.5]))
FLAGS = X + generator.logistic(size=(128, 2)) > [0, 1]
NAMES = np.array(["dog", "ant", "cat"])[np.digitize(X[:, 0], [-0.5, 0.5])]
FLAT = {"prior": nn.Prior(scale=100.0, bias_scale=100.0), "standardize": False}
MODE = nn.Laplace(steps=1, tune_prior=False, draws=64)  # Newton's method does the rest


def mode(posterior):
    return np.vstack([posterior.draws[name][0].mean(0) for name in ("kernel", "bias")])


@pytest.fixture(scope="module")
def counts():
    return nn.fit(KEY, linear(2, 1), X, COUNTS, "poisson", MODE, **FLAT)


def test_counts_get_poisson_regression_and_the_mixture_of_its_draws(counts):
    peer = sm.GLM(COUNTS, DESIGN, sm.families.Poisson()).fit()
    np.testing.assert_allclose(mode(counts)[:, 0], peer.params, atol=1e-3)
    rates = np.exp(X @ counts.draws["kernel"][0] + counts.draws["bias"][0][:, None])[..., 0]
    each, prediction = stats.poisson(rates), counts.predict(X)
    np.testing.assert_allclose(prediction.std**2, rates.mean(0) + rates.var(0), rtol=1e-4)
    logs = special.logsumexp(each.logpmf(COUNTS), axis=0) - np.log(64)
    np.testing.assert_allclose(counts.log_predictive(X, COUNTS), logs, atol=1e-4)
    ends = counts.interval(X)
    for end, level in zip(ends, (0.05, 0.95), strict=True):
        assert np.all((each.cdf(end - 1).mean(0) < level) & (level <= each.cdf(end).mean(0)))
    assert counts.evaluate(X, COUNTS)["coverage"] == nn.metrics.coverage(*ends, COUNTS)


def test_a_users_likelihood_gets_the_same_posterior_as_ours(counts, tmp_path):
    def poisson(outputs, y):
        return jax.scipy.stats.poisson.logpmf(y, jnp.exp(outputs[:, 0]))

    own = nn.fit(KEY, linear(2, 1), X, COUNTS, poisson, MODE, **FLAT)
    assert own.stats["log_evidence"] == pytest.approx(counts.stats["log_evidence"], abs=0.01)
    np.testing.assert_allclose(own.draws["bias"].std(), counts.draws["bias"].std(), rtol=1e-3)
    own.save(tmp_path / "own")
    loaded = nn.load(tmp_path / "own", linear(2, 1), likelihood=poisson)
    expected = counts.evaluate(X, COUNTS)["nll"]
    assert loaded.evaluate(X, COUNTS) == {"nll": pytest.approx(expected, abs=1e-3)}
    assert loaded.predict_draws(X).shape == (1, 64, 128, 1)
    with pytest.raises(ValueError, match="predict_draws"):
        own.predict(X)
    with pytest.raises(ValueError, match="likelihood=function"):
        nn.load(tmp_path / "own", linear(2, 1)).evaluate(X, COUNTS)


def test_several_labels_a_row_are_weighted_logistic_regressions():
    weights = 1 + np.arange(128) % 3
    options = {"sample_weight": weights, "class_weight": {1: 2.0}}
    posterior = nn.fit(KEY, linear(2, 2), X, FLAGS, "bernoulli", MODE, **FLAT, **options)
    for label, ours in zip(FLAGS.T, mode(posterior).T, strict=True):
        peer = sm.GLM(
            1.0 * label, DESIGN, sm.families.Binomial(), freq_weights=weights * (1 + label)
        )
        np.testing.assert_allclose(ours, peer.fit().params, atol=5e-3)
    prediction = posterior.predict(X)
    np.testing.assert_allclose(prediction.probabilities, posterior.predict_draws(X)[0].mean(0))
    np.testing.assert_array_equal(prediction.labels, prediction.probabilities > 0.5)
    assert posterior.evaluate(X, FLAGS)["accuracy"] == np.mean(prediction.labels == FLAGS)


def test_string_labels_come_back_as_strings_after_saving(tmp_path):
    module = linear(2, 3)
    nn.fit(KEY, module, X, pd.Series(NAMES), "categorical", nn.MAP(steps=300)).save(tmp_path / "a")
    posterior = nn.load(tmp_path / "a", module)
    assert posterior.classes == ["ant", "cat", "dog"]
    accuracy = np.mean(posterior.predict(X).labels == NAMES)
    assert posterior.evaluate(X, list(NAMES))["accuracy"] == accuracy > 0.9
    with pytest.raises(ValueError, match="'elk', which is not among the classes"):
        posterior.evaluate(X[:1], ["elk"])


@pytest.mark.parametrize(
    ("y", "classes", "expected"),
    [
        (["b", "a", "c"], ["c", "b", "a"], [1, 2, 0]),
        (pd.Categorical(["low", "high", "low"], ["low", "middle", "high"]), None, [0, 2, 0]),
        (["10", "9", "2"], None, [2, 1, 0]),
        (np.array([b"b", b"a", b"c"]), None, [1, 0, 2]),
        ([7, 3, 7], np.array([3, 5, 7]), [2, 0, 2]),
    ],
)
def test_labels_meet_the_outputs_in_the_order_that_the_user_expects(y, classes, expected):
    x = np.arange(6.0).reshape(3, 2)
    task = prepare(linear(2, 3), x, y, likelihood="categorical", classes=classes)
    assert task.data.rows.targets[task.inputs[:, 0].argsort()].tolist() == expected


@pytest.mark.parametrize(("likelihood", "y"), [("categorical", NAMES), ("bernoulli", FLAGS)])
def test_balanced_classes_weigh_the_same(likelihood, y):
    module = linear(2, 3 if y is NAMES else 2)
    rows = prepare(module, X, y, likelihood=likelihood, class_weight="balanced").data.rows
    for value in np.unique(rows.targets):
        total = np.sum(rows.counts * (rows.targets == value), axis=0)
        np.testing.assert_allclose(total, 128 / len(np.unique(y)), rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": COUNTS - 1, "likelihood": "poisson"}, 'target -1, but "poisson" needs counts'),
        ({"y": COUNTS, "likelihood": "bernoulli"}, "needs 0 or 1"),
        ({"y": NAMES}, "tells 2 classes apart, but the labels are these 3"),
        ({"y": ["a", None] * 64}, "None among its strings"),
        ({"y": pd.Series(NAMES), "likelihood": "gaussian"}, "not text.*categorical"),
        ({"sample_weight": -np.ones(128)}, "not negative"),
        ({"sample_weight": np.ones(5)}, "one weight for each row"),
        ({"sample_weight": np.zeros(128)}, "weight of zero"),
        ({"class_weight": {2: 1.0}}, r"weights for the classes \[0, 1\]"),
        ({"class_weight": "balanced", "likelihood": "poisson"}, "needs classes"),
        ({"classes": ["a"], "likelihood": "poisson"}, "classes applies only"),
        ({"likelihood": lambda outputs, y: outputs.sum()}, "for each row"),
        ({"likelihood": lambda outputs, y: outputs - y[None]}, "broadcast"),
        ({"validation": X}, "must be a pair"),
    ],
)
def test_bad_targets_get_a_clear_error(changes, message):
    with pytest.raises(ValueError, match=message):
        nn.fit(KEY, linear(2, 1), X, **({"y": FLAGS[:, 0], "likelihood": "categorical"} | changes))
