"""Users' own modules and raw data."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from scipy import special, stats

import jaxbayes as jb
from jaxbayes import nn
from jaxbayes.nn import priors
from jaxbayes.nn.methods.optimization import scattered_starts
from jaxbayes.nn.preparation import prepare
from tests.bayes.nn.modules import filled

KEY, QUICK = jax.random.key(0), nn.Laplace(steps=500, draws=40)
generator = np.random.default_rng(0)
X = generator.normal(size=(150, 2))
Y = np.sin(X[:, 0]) + 0.5 * X[:, 1] + 0.1 * generator.normal(size=150)


def mlp(outputs=1):
    return nn.MLP(2, [8], outputs, rngs=nnx.Rngs(0))


class Own(nnx.Module):
    """Its last layer is first in the alphabet."""

    def __init__(self, rngs):
        self.body = nnx.Linear(2, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.answer = nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, x):
        return self.answer(self.dropout(jnp.tanh(self.norm(self.body(x))))).squeeze()


def state_of(module):
    state = nnx.state(module, nnx.Not(nnx.RngKey))
    return [np.array(leaf) for leaf in jax.tree.leaves(state)]


@pytest.fixture(scope="module")
def posterior():
    return nn.fit(KEY, mlp(), X, Y, method=QUICK)


@pytest.mark.slow
def test_the_default_says_what_it_picked_and_doubts_far_from_the_data(capsys):
    posterior = nn.fit(KEY, mlp(), X[:100], Y[:100])
    said = capsys.readouterr().err
    assert "picked MCLMC for 33 Bayesian weights and 100 rows" in said
    assert "untrained, and standardises x and y" in said
    line = X[100:] @ np.linalg.lstsq(X[:100], Y[:100])[0]
    assert posterior.evaluate(X[100:], Y[100:])["rmse"] < 0.75 * np.std(Y[100:] - line)
    near, far = posterior.predict([[0.0, 0.0], [8.0, 0.0]]).epistemic
    assert far > 5 * near
    assert posterior.noise_std.mean() == pytest.approx(0.1, abs=0.03)  # 4 standard errors


def test_units_and_the_shape_of_y_do_not_matter(posterior):
    x, y = X * [1e-4, 1e3] + [5, 1.7e9], Y * 1e5 - 1e7
    other = nn.fit(KEY, mlp(), x, y[:, None], method=QUICK)
    ours, theirs = posterior.predict(X), other.predict(x)
    assert ours.mean.shape == theirs.mean.shape == (150,)
    np.testing.assert_allclose((theirs.mean + 1e7) / 1e5, ours.mean, atol=0.01)
    np.testing.assert_allclose(theirs.std / 1e5, ours.std, rtol=0.02)
    shift = other.log_predictive(x, y) - posterior.log_predictive(X, Y[:, None])
    assert shift.mean() == pytest.approx(-np.log(1e5), abs=0.02)
    with pytest.raises(ValueError, match="float32 rounds its differences away"):
        jax.jit(other.apply)(x)


def test_whole_numbers_and_data_frames_are_measurements():
    frame = pd.DataFrame(np.round(1000 * X + 5000).astype(int), columns=["a", "b"])
    posterior = nn.fit(KEY, mlp(), frame, pd.Series(Y), method=QUICK)
    assert posterior.evaluate(frame, Y)["rmse"] < 0.15
    swapped = posterior.predict(frame[["b", "a"]])
    np.testing.assert_array_equal(swapped.mean, posterior.predict(frame).mean)
    with pytest.raises(ValueError, match="columns"):
        posterior.predict(frame.rename(columns={"a": "c"}))


def test_dropout_is_off_statistics_are_frozen_and_the_module_is_untouched():
    module = Own(nnx.Rngs(0))
    before = state_of(module)
    posterior = nn.fit(KEY, module, X, Y, method=QUICK)
    assert set(posterior.draws) == {"answer.bias", "answer.kernel"}
    assert posterior.evaluate(X, Y)["rmse"] < 0.15
    alone, together = posterior.predict(X[7:8]), posterior.predict(X)
    assert alone.mean[0] == pytest.approx(together.mean[7], abs=1e-5)
    for old, new in zip(before, state_of(module), strict=True):
        np.testing.assert_array_equal(old, new)
    assert not (module.dropout.deterministic or module.norm.use_running_average)


def test_batch_statistics_are_measured_only_where_there_are_none():
    module = Own(nnx.Rngs(0))
    measured = prepare(module, X + 3, Y, standardize=False).module.norm.mean[...]
    np.testing.assert_allclose(measured, module.body(X + 3).mean(0), atol=1e-4)
    module.norm.mean[...] += 7
    np.testing.assert_array_equal(prepare(module, X, Y).module.norm.mean[...], np.full(8, 7))


def test_a_filter_leaves_the_other_weights_fixed_and_runs_them_once():
    module = filled(lambda rngs: nn.MLP(2, [64], 1, rngs=rngs))
    options = {"bayesian": nnx.PathContains("head"), "standardize": False, "noise": 0.1}
    assert prepare(module, X, Y, **options).data.rows.features[0].shape == (150, 1, 64)
    posterior = nn.fit(KEY, module, X, Y, method=nn.Laplace(tune_prior=False), **options)
    features = np.maximum(X @ np.asarray(module.layers[0].kernel[...]), 0)
    design = np.column_stack([features * 5 / 8, np.ones(150)])
    covariance = np.linalg.inv(design.T @ design / 0.01 + np.eye(65))
    prediction = posterior.predict(X)
    np.testing.assert_allclose(
        prediction.mean, design @ covariance @ design.T @ Y / 0.01, atol=1e-3
    )
    variance = np.sum(design @ covariance * design, axis=1)
    np.testing.assert_allclose(prediction.epistemic**2, variance, rtol=0.01)


def test_a_trained_module_keeps_its_units_and_its_weights():
    module = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    fresh = prepare(module, 10 * X, X)
    assert np.all(fresh.coding.input_units[0].scale > 5) and not fresh.trained
    module.bias[...] = jnp.array([50.0, 60.0])
    task = prepare(module, 10 * X, module(10 * X))
    assert task.coding.input_units[0].scale == task.coding.target_units.scale == 1
    assert abs(scattered_starts(KEY, task, 4) - task.start).max() < 0.5


def test_noise_can_depend_on_the_input():
    generator = np.random.default_rng(1)
    x = np.linspace(-1, 1, 600)
    y = 100 + x + np.where(x > 0, 1.0, 0.1) * generator.normal(size=600)
    module = filled(lambda rngs: nn.MLP(1, [8], 2, rngs=rngs))
    posterior = nn.fit(KEY, module, x, y, method=nn.Laplace(draws=40), noise="per_input")
    np.testing.assert_allclose(posterior.predict([-0.5, 0.5]).aleatoric, [0.1, 1.0], rtol=0.3)
    outputs = np.mean(jax.jit(lambda: posterior.apply([-0.5, 0.5]))(), axis=0)
    np.testing.assert_allclose(outputs, [[99.5, 0.1], [100.5, 1.0]], atol=0.3)


def test_padding_changes_neither_a_fit_nor_its_predictions():
    generator = np.random.default_rng(1)
    x = generator.normal(size=(40, 5, 1)) + 3
    mask = np.arange(5) < generator.integers(2, 6, size=(40, 1))
    y, method = x[..., 0].cumsum(1), nn.MAP(steps=30)
    module = filled(lambda rngs: nn.LSTM(1, [3], 1, pooling=None, rngs=rngs))
    other = np.where(mask[..., None], x, 1e6), mask.astype(float)
    first = nn.fit(KEY, module, (x, mask * 1.0), y, method=method)
    second = nn.fit(KEY, module, other, np.where(mask, y, np.nan), method=method)
    expected = first.log_predictive((x, mask * 1.0), y)
    np.testing.assert_allclose(second.log_predictive(other, y), expected, atol=1e-4)
    model, init = nn.as_model(module, other, y)
    np.testing.assert_allclose(
        *(jax.jit(model.log_likelihood)(init, (a, y)) for a in (other, (x, mask)))
    )


def test_the_model_is_the_normalised_density_in_raw_units():
    y, prior = 40 * Y + 7, nn.Prior(scale=1.0, learn_scale=False)
    model, init = nn.as_model(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), 3 * X, y, prior=prior)
    mean = (stats.zscore(X) @ init["kernel"] + init["bias"])[:, 0] * y.std() + y.mean()
    expected = stats.norm.logpdf(y, mean, init["noise_std"])
    np.testing.assert_allclose(model.log_likelihood(init, (3 * X, y)), expected, atol=1e-3)
    log_prior = stats.norm.logpdf(init["kernel"], 0, 0.5**0.5).sum() + stats.norm.logpdf(0)
    log_prior += stats.lognorm.logpdf(init["noise_std"][0], 2, scale=0.3 * y.std())
    assert model.log_prior(init) == pytest.approx(log_prior, abs=1e-4)
    estimate = jb.mle(model, init, data=(3 * X, y)).params
    residuals = np.linalg.lstsq(np.column_stack([X, np.ones(150)]), y)[1]
    assert estimate["noise_std"][0] == pytest.approx(np.sqrt(residuals[0] / 150), rel=1e-3)


def test_a_learned_scale_is_a_student_t():
    module = nnx.Linear(2, 1, use_bias=False, rngs=nnx.Rngs(0))
    model, init = nn.as_model(module, X, Y, noise=1.0)
    expected = stats.multivariate_t.logpdf(init["kernel"][:, 0], shape=np.eye(2) * 25 / 2, df=4)
    assert model.log_prior(init) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("size", [1, 50])
def test_the_widening_prior_is_normalised(size):
    radius = np.geomspace(1e-4, 1e3, 20_001)
    log_area = np.log(2) + size / 2 * np.log(np.pi) - special.gammaln(size / 2)
    logs = np.asarray(priors._widening(radius**2, size)) + log_area + (size - 1) * np.log(radius)
    assert np.trapezoid(np.exp(logs), radius) == pytest.approx(1, abs=1e-3)


def test_a_new_module_and_new_data_compile_nothing(posterior, caplog):
    posterior.predict(X)
    module = nn.MLP(2, [8], 1, rngs=nnx.Rngs(5))
    with jax.log_compiles():
        nn.fit(jax.random.key(1), module, X + 1, -Y, method=QUICK).predict(X)
    assert "Compiling" not in caplog.text


@pytest.mark.slow
def test_float64_works(x64):
    posterior = nn.fit(KEY, mlp(), X, Y, method=nn.MCLMC(chains=1, draws=10, warmup=200))
    assert posterior.evaluate(X, Y)["rmse"] < 0.2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": Y[:-1]}, "x has 150 rows but y has 149"),
        ({"x": np.where(X[3, 1] == X, np.nan, X)}, r"the first is x\[3, 1\]"),
        ({"y": np.where(Y[5] == Y, np.inf, Y)}, r"the first is y\[5"),
        ({"x": X[:0], "y": Y[:0]}, "at least one row"),
        ({"x": [[1, 2], [3]]}, "rectangular"),
        ({"x": np.ones((150, 3))}, "cannot take x"),
        ({"y": X}, "predicts targets of shape"),
        ({"y": ["a"] * 150}, "not text"),
        ({"y": np.arange(150) % 3, "likelihood": "categorical"}, "Row 2 has the label 2"),
        ({"y": -np.ones(150), "likelihood": "categorical"}, "label -1"),
        ({"y": np.full(150, 0.5), "likelihood": "categorical"}, "label 0.5"),
        ({"likelihood": "gamma"}, "likelihood must be"),
        ({"method": "hmc"}, "method must be one of"),
        ({"noise": -1}, "noise must be a positive"),
        ({"noise": "per_input"}, "two outputs for each target"),
        ({"bayesian": nnx.PathContains("tail")}, "No weight is Bayesian.*head.bias"),
        ({"mask": np.zeros(150)}, "mask is 0 everywhere"),
    ],
)
def test_bad_input_gets_a_clear_error(changes, message):
    with pytest.raises(ValueError, match=message):
        nn.fit(KEY, mlp(), **({"x": X, "y": Y} | changes))


class Table(nnx.Module):
    """Plain indexing, which JAX clamps in silence."""

    def __init__(self):
        self.table = nnx.Param(jnp.zeros((5, 2)))

    def __call__(self, ids):
        return self.table[...][ids]


def test_an_id_outside_a_users_own_table_is_found():
    good, bad, y = np.array([0, 4, 3, 1]), np.array([0, 4, 5, 1]), [0, 1, 0, 1]
    for module in (filled(lambda rngs: nnx.Embed(5, 2, rngs=rngs)), Table()):
        with pytest.raises(ValueError, match="out of range: it is 5"):
            nn.fit(KEY, module, bad, y, "categorical")
    posterior = nn.fit(KEY, Table(), good, y, "categorical", nn.MAP(steps=1))
    for use in (posterior.predict, posterior.apply):
        with pytest.raises(ValueError, match="out of range: it is 5"):
            use(bad)


def test_a_raw_column_that_float32_erases_is_reported():
    times = np.column_stack([1_700_000_000 + np.arange(150), np.arange(150)])
    with pytest.warns(jb.SamplingWarning, match="column 0 of x .* erases their differences"):
        prepare(mlp(), times, Y, standardize=False)
    with pytest.warns(jb.SamplingWarning, match="values of y .* erases their differences"):
        prepare(mlp(), X, 1e9 + Y, standardize=False)


def test_bad_settings_are_refused():
    for make in (
        lambda: nn.SGLD(step_size=-1),
        lambda: nn.VI(steps=2.5),
        lambda: nn.Prior(scale=0),
    ):
        with pytest.raises(ValueError, match="must be a"):
            make()
