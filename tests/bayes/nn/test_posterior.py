"""Predictions, scores and files."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.metrics import brier_score_loss, log_loss

import jaxbayes as jb
from jaxbayes import nn
from jaxbayes.core import storage
from jaxbayes.nn import predictor, tracing
from jaxbayes.nn.preparation import prepare
from tests.bayes.nn.modules import filled

pytestmark = pytest.mark.long
KEY = jax.random.key(0)
generator = np.random.default_rng(0)
X = generator.normal(size=(70, 2))
Y = np.column_stack([X[:, 0] ** 2, 100 * X[:, 1]]) + generator.normal(size=(70, 2))
LABELS = np.digitize(X[:, 0] + generator.normal(size=70), [-0.5, 0.5])
STORED = Path(__file__).parents[2] / "formats" / "nn-1.jaxbayes"


def mlp(outputs, **options):
    return nn.MLP(2, [4], outputs, **options, rngs=nnx.Rngs(0))


@pytest.fixture(scope="module")
def regression():
    return nn.fit(KEY, mlp(2), X, Y, method=nn.VI(steps=300, draws=70))


@pytest.fixture(scope="module")
def classifier():
    method = nn.Laplace(weights="all", steps=200, draws=70)
    return nn.fit(KEY, mlp(3), X, LABELS, "categorical", method)


@pytest.fixture(params=[False, True], ids=["one batch", "many batches"])
def batched(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(tracing, "BATCH_VALUES", 2**11)


def test_regression_is_the_mixture_over_draws(regression, batched):
    w = {name: draws[0].astype(float) for name, draws in regression.draws.items()}
    hidden = np.maximum(stats.zscore(X) @ w["layers.0.kernel"] + w["layers.0.bias"][:, None], 0)
    means = (hidden @ w["head.kernel"] + w["head.bias"][:, None]) * Y.std(0) + Y.mean(0)
    each, prediction = stats.norm(means, regression.noise_std[0][:, None]), regression.predict(X)
    np.testing.assert_allclose(regression.predict_draws(X)[0], means, atol=1e-3)
    np.testing.assert_allclose(prediction.mean, means.mean(0), atol=1e-3)
    np.testing.assert_allclose(prediction.epistemic, means.std(0), rtol=1e-3)
    np.testing.assert_allclose(prediction.std**2, means.var(0) + each.var().mean(0), rtol=1e-3)
    logs = special.logsumexp(each.logpdf(Y).sum(-1), axis=0) - np.log(70)
    np.testing.assert_allclose(regression.log_predictive(X, Y), logs, atol=1e-3)
    low, high = regression.interval(X)
    np.testing.assert_allclose(each.cdf(low).mean(0), 0.05, atol=1e-4)
    np.testing.assert_allclose(each.cdf(high).mean(0), 0.95, atol=1e-4)
    score = regression.evaluate(X, Y)
    assert score["coverage"] == nn.metrics.coverage(low, high, Y)
    assert score["nll"] == pytest.approx(-logs.mean() / 2, abs=1e-4)


def test_classes_are_the_mixture_over_draws(classifier, batched):
    each, prediction = classifier.predict_draws(X)[0], classifier.predict(X)
    np.testing.assert_allclose(prediction.probabilities, each.mean(0), atol=1e-6)
    information = special.rel_entr(each, each.mean(0)).sum(-1).mean(0)
    np.testing.assert_allclose(prediction.epistemic, information, atol=1e-5)
    np.testing.assert_allclose(prediction.aleatoric + information, prediction.entropy, atol=1e-5)
    score = classifier.evaluate(X, LABELS)
    assert score["nll"] == pytest.approx(log_loss(LABELS, prediction.probabilities))
    assert score["nll"] == pytest.approx(-classifier.log_predictive(X, LABELS).mean(), abs=1e-6)
    assert score["brier"] == pytest.approx(brier_score_loss(LABELS, prediction.probabilities))


def test_apply_is_pure_jax(regression):
    x, expected = np.float32(X[:5]), regression.predict_draws(X)[0, :, :5]
    np.testing.assert_allclose(jax.jit(regression.apply)(x), expected, atol=1e-3)
    by_row = jax.jit(jax.vmap(lambda row: regression.apply(row[None])[:, 0], out_axes=1))
    np.testing.assert_allclose(by_row(x), expected, atol=1e-3)
    slope = jax.jit(jax.grad(lambda x: regression.apply(x)[..., 1].mean(0).sum()))(x)
    ends = [regression.predict(X + np.array([0, step])).mean[:5, 1] for step in (1e-3, -1e-3)]
    np.testing.assert_allclose(slope[:, 1], np.subtract(*ends) / 2e-3, rtol=0.02)
    with pytest.raises(TypeError, match=r"use posterior\.apply"):
        jax.jit(regression.predict)(x)


def test_apply_exports_for_any_number_of_rows(classifier):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 2"), np.float32)
    stored = jax.export.export(jax.jit(classifier.apply))(rows).serialize()
    logits = jax.export.deserialize(stored).call(np.float32(X))
    np.testing.assert_allclose(
        special.softmax(logits, -1), classifier.predict_draws(X)[0], atol=1e-5
    )


def test_a_draw_is_a_module_that_takes_raw_inputs(regression, classifier):
    x = np.float32(X)
    for posterior, link in (
        (regression, np.asarray),
        (classifier, lambda a: special.softmax(a, -1)),
    ):
        draw = nnx.merge(*nnx.split(posterior.module(-2)))
        outputs = nnx.jit(lambda draw, x: draw(x))(draw, x)
        np.testing.assert_allclose(link(outputs), posterior.predict_draws(X)[0, -2], atol=1e-3)
        assert isinstance(draw.network, nn.MLP)
    with pytest.raises(IndexError, match="has 70 draws"):
        regression.module(70)


def test_ece_weighs_each_bin_by_its_rows():
    ones = [0.9] * 4 + [0.4]  # four rows 0.9 sure and half right; one row 0.6 sure and right
    assert nn.metrics.ece(ones, [1, 1, 0, 0, 0]) == pytest.approx(0.8 * 0.4 + 0.2 * 0.4)
    assert nn.metrics.ece(ones, [1, 1, 1, 1, 1]) == pytest.approx(0.8 * 0.1 + 0.2 * 0.6)
    with pytest.raises(ValueError, match="softmax"):
        nn.metrics.ece([[2.0, -1.0]], [0])


def test_a_plots_label_stays_text(regression, classifier):
    for posterior, y in ((regression, Y), (classifier, LABELS)):
        ax = posterior.plot_reliability(X, y, label=r"_$\oops$")
        ax.figure.canvas.draw()
        assert r"_$\oops$" in ax.get_legend().get_texts()[0].get_text()
        plt.close(ax.figure)


@pytest.mark.parametrize(
    ("x", "message"), [(X[0], r"x\[None\]"), (X[:, :1], "1 features"), (X * np.nan, "NaN")]
)
def test_bad_new_inputs_are_refused(regression, x, message):
    with pytest.raises(ValueError, match=message):
        regression.predict(x)


def test_an_overflow_is_not_returned(regression):
    with pytest.raises(FloatingPointError, match="row 1 of x"):
        regression.predict([[0, 0], [1e300, 0]])


def test_a_saved_posterior_predicts_the_same(regression, classifier, tmp_path):
    for posterior in (regression, classifier):
        posterior.save(tmp_path / "net")
        loaded = jb.load(tmp_path / "net")
        np.testing.assert_array_equal(loaded.predict_draws(X), posterior.predict_draws(X))
        assert repr(loaded) == repr(posterior)


def test_a_users_module_is_asked_for(tmp_path):
    def build(seed):
        return nnx.Sequential(
            nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), nnx.Dropout(0.1, rngs=nnx.Rngs(1))
        )

    posterior = nn.fit(KEY, build(0), X, Y, method="map", bayesian=nnx.PathContains("bias"))
    posterior.save(tmp_path / "net")
    with pytest.raises(ValueError, match="module=module"):
        nn.load(tmp_path / "net")
    loaded = jb.load(tmp_path / "net", module=build(9))
    np.testing.assert_array_equal(loaded.predict(X).mean, posterior.predict(X).mean)


def test_version_1_still_opens_and_refuses_other_architectures():
    np.testing.assert_allclose(nn.load(STORED).predict([[1.0, 2.0]]).mean, 5, atol=0.3)
    with pytest.raises(ValueError, match="another architecture"):
        nn.load(STORED, mlp(2))
    with pytest.raises(ValueError, match="another function"):
        nn.load(STORED, mlp(1, activation=jax.nn.tanh))


def test_version_2_opens_with_its_labels():
    posterior = nn.load(STORED.with_name("nn-2.jaxbayes"))
    assert posterior.predict([[-2.0, 0.0], [2.0, 0.0]]).labels.tolist() == ["left", "right"]


def test_a_newer_or_incomplete_file_is_refused(tmp_path):
    _, tree = storage.read(STORED, "nn", 1)
    storage.write(tmp_path / "net", "nn", 3, tree)
    with pytest.raises(ValueError, match="newer"):
        nn.load(tmp_path / "net")
    for broken in (tree | {"weights": tree["weights"][..., 1:]}, {"architecture": "MLP"}):
        storage.write(tmp_path / "net", "nn", 1, broken)
        with pytest.raises(ValueError, match="incomplete"):
            nn.load(tmp_path / "net")


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 3000))
def test_a_truncated_file_is_refused(tmp_path_factory, length):
    path = tmp_path_factory.mktemp("cut") / "net"
    path.write_bytes(STORED.read_bytes()[:length])
    with pytest.raises(ValueError, match="truncated"):
        nn.load(path)


@pytest.mark.parametrize("name", ["lstm", "transformer", "bert"])
def test_predictions_and_gradients_lower_for_accelerators(name, accelerator):
    small = {"width": 8, "layers": 1, "heads": 2}
    build = {
        "lstm": lambda rngs: nn.LSTM(20, [4], 3, tokens=True, rngs=rngs),
        "transformer": lambda rngs: nn.Transformer(
            20, 3, tokens=True, causal=True, **small, rngs=rngs
        ),
        "bert": lambda rngs: nn.BertClassifier(
            nn.Bert(20, inner_width=8, **small, rngs=rngs), 3, adapter_rank=2, rngs=rngs
        ),
    }[name]
    task = prepare(filled(build), np.ones((4, 6), int), [0, 1, 2, 0], likelihood="categorical")
    objective, data = task.objective, task.data

    def both(weights):
        draws = weights, data.log_unit[None], weights[0], data.fixed, data.rows.features
        outputs = predictor._distributions(objective.forward, objective.likelihood, *draws)
        return outputs[0], jax.grad(objective)(weights[0], data)

    exported = accelerator.lower(both, task.start[None])
    assert [value.shape for value in exported.out_avals] == [(1, 4, 3), task.start.shape]
