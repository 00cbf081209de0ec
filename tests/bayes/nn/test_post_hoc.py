"""Laplace around weights that the user has trained, and its curvature against brute force."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import special

import jaxbayes as jb
import jaxcpc
from jaxbayes import nn
from jaxbayes.nn.methods import curvature
from jaxbayes.nn.preparation import Needs, prepare
from tests.bayes.nn.modules import filled, linear

KEY, generator = jax.random.key(0), np.random.default_rng(0)
X = np.float32(generator.normal(size=(64, 4)) + generator.normal(size=(64, 1)))
IMAGES = np.float32(generator.normal(size=(5, 5, 4, 2)))


class Pooled(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(2, 3, (5, 4), padding="VALID", rngs=rngs)
        self.norm = nnx.LayerNorm(3, rngs=rngs)
        self.own = nnx.Param(jnp.zeros((2, 3)))

    def __call__(self, x):
        return self.norm(jnp.tanh(self.conv(x))).reshape(len(x), 3) @ self.own[...].T


def matrices(module, x, y, form="kronecker", **options):
    """Ours, and the sum over rows of JᵀHJ with the Hessian H of the loss in the outputs."""
    task = prepare(module, x, y, needs=Needs(post_hoc=True), **options)
    objective, data, size = task.objective, task.data, task.objective.size
    measure = curvature.GaussNewton(KEY, task, form)
    found = measure(task.start)[0]
    vectors = found.rotate(np.eye(size))

    @jax.jit
    def exact(position):
        def outputs(position):
            return objective.outputs(position, data, data.rows.features)

        def loss(flat):
            shaped = flat.reshape(outputs(position).shape)
            each = objective.likelihood(shaped, objective.log_noise(position, data))
            return -jnp.sum(each.log_density(data.rows.targets) * data.rows.counts)

        jacobian = jax.jacrev(outputs)(position).reshape(-1, position.size)[:, :size]
        return jacobian.T @ jax.hessian(loss)(outputs(position).ravel()) @ jacobian

    return vectors.T * found.values @ vectors, np.asarray(exact(task.start)), measure


def assert_close(ours, exact):
    np.testing.assert_allclose(ours, exact, atol=1e-4 * abs(exact).max())


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [
        ("gaussian", 3),
        ("poisson", 1),
        pytest.param("categorical", 2, marks=pytest.mark.slow),
        pytest.param("bernoulli", 1, marks=pytest.mark.slow),
    ],
)
def test_the_factors_of_one_dense_layer_are_exact(likelihood, outputs):
    y = X[:, :3] * [1, 5, 0.2] if outputs == 3 else X[:, 0] > 0
    options = {"likelihood": likelihood, "sample_weight": np.arange(64) % 3}
    assert_close(*matrices(linear(4, outputs, trained=True), X, y, **options)[:2])


def test_the_factors_of_a_strided_dilated_convolution_are_exact():
    options = {"strides": (2, 1), "kernel_dilation": (1, 2), "padding": [(1, 0), (1, 2)]}
    module = filled(lambda rngs: nnx.Conv(2, 2, (3, 2), **options, rngs=rngs), trained=True)
    assert_close(*matrices(module, IMAGES, np.zeros((5, 2, 5, 2)), noise=[0.5, 2.0])[:2])


def test_for_one_row_each_layer_of_a_deep_network_is_exact_and_the_rest_is_diagonal():
    module = filled(Pooled, trained=True)
    ours, exact, measure = matrices(module, IMAGES[:1], [1], likelihood="categorical")
    assert [layer.places.shape for layer in measure.layers] == [(41, 3), (3, 2)]
    kept = np.eye(len(exact), dtype=bool)
    for layer in measure.layers:
        kept[np.ix_(layer.places.ravel(), layer.places.ravel())] = True
    assert_close(ours, exact * kept)
    assert abs(exact * ~kept).max() > 0.01 * abs(exact).max()


@pytest.mark.slow
def test_full_curvature_is_exact_and_a_wide_factor_keeps_its_diagonal(monkeypatch):
    labels, options = [0, 1, 1, 0, 1], {"likelihood": "categorical"}
    assert_close(*matrices(filled(Pooled, trained=True), IMAGES, labels, "full", **options)[:2])
    monkeypatch.setattr(curvature, "_WIDEST_FACTOR", 2)
    ours, exact, _ = matrices(linear(4, 2), X, X[:, :2])
    assert_close(ours, np.diag(np.diag(exact)))


@pytest.mark.slow
def test_random_probes_estimate_the_same_factors(monkeypatch):
    generator = np.random.default_rng(1)
    monkeypatch.setattr(curvature, "_EXACT_WORK", 1)
    monkeypatch.setattr(curvature, "_LEAST_ROWS", 700)
    x = generator.normal(size=(1024, 4))
    ours, exact, measure = matrices(linear(4, 3), x, x[:, :3], noise=1.0)
    assert measure.passes == 1
    np.testing.assert_allclose(ours, exact, atol=0.3 * abs(exact).max())  # over 4 standard errors


def test_a_sample_of_the_rows_is_not_inflated_by_the_padding_of_a_batch(monkeypatch):
    monkeypatch.setattr(curvature, "_EXACT_WORK", 1)
    monkeypatch.setattr(curvature, "_LEAST_ROWS", 20)
    x = np.ones((40, 1))  # Any fair sample of these is exact. A batch pads them to 64.
    assert_close(*matrices(linear(1, 1), x, x, noise=1.0)[:2])


@pytest.fixture(scope="module")
def confident():
    """A classifier that is right, and sure, about nearly every row."""
    generator = np.random.default_rng(1)
    module = filled(lambda rngs: nn.MLP(4, [16], 3, rngs=rngs), trained=True)
    module.head.kernel[...] *= 30
    x = np.float32(generator.normal(size=(512, 4)))
    logits = np.asarray(nnx.jit(nn.MLP.__call__)(module, x))
    y = np.argmax(logits + generator.gumbel(size=logits.shape), axis=1)
    plain = -special.log_softmax(logits, axis=1)[np.arange(512), y]
    return module, (x[:256], y[:256]), (x[256:], y[256:]), plain[256:].mean(), logits


def test_no_weight_moves_and_the_predictions_stay_as_good(confident):
    module, train, test, plain, logits = confident
    posterior = nn.fit(KEY, module, *train, "categorical", nn.Laplace(steps=0, weights="all"))
    kernel = posterior.draws["layers.0.kernel"][0]
    np.testing.assert_allclose(kernel.mean(0), module.layers[0].kernel[...], atol=1e-5)
    np.testing.assert_allclose(np.mean(posterior.apply(test[0]), 0), logits[256:], atol=1e-3)
    assert posterior.stats["factored_weights"] == 131
    assert posterior.evaluate(*test)["nll"] < 1.1 * plain
    assert posterior.predict(test[0]).epistemic.max() > 0.01


def test_a_posterior_worse_than_its_start_is_a_problem_and_validation_rows_mend_it(confident):
    module, train, test, plain, _ = confident
    options = {"prior": nn.Prior(scale=300.0, bias_scale=300.0), "validation": test}
    train = train[0][:130], train[1][:130]
    vague = nn.Laplace(steps=0, weights="all", tune_prior=False)
    with pytest.warns(jb.SamplingWarning, match="validation rows worse than the module as given"):
        posterior = nn.fit(KEY, module, *train, "categorical", vague, **options)
    assert [problem.kind for problem in posterior.problems] == ["worse_than_start"]
    tuned = nn.fit(
        KEY, module, *train, "categorical", nn.Laplace(steps=0, weights="all"), **options
    )
    assert tuned.evaluate(*test)["nll"] < 1.05 * plain < posterior.evaluate(*test)["nll"]


def test_the_last_layer_of_a_regression_keeps_the_others_and_finds_the_noise():
    generator = np.random.default_rng(1)
    module = filled(lambda rngs: nn.MLP(4, [16], 2, rngs=rngs), trained=True)
    x = np.float32(10 * generator.normal(size=(1024, 4)))
    means = np.asarray(nnx.jit(nn.MLP.__call__)(module, x))
    y = means + [0.1, 3.0] * generator.normal(size=means.shape)
    posterior = nn.fit(KEY, module, x, y, method=nn.Laplace(steps=0))
    np.testing.assert_allclose(posterior.predict(x).mean, means, atol=1e-3)
    np.testing.assert_allclose(posterior.noise_std[0, 0], [0.1, 3.0], rtol=0.1)
    draw = posterior.module(3)
    assert type(draw) is nn.MLP and set(posterior.draws) == {"head.bias", "head.kernel"}
    np.testing.assert_array_equal(draw.layers[0].kernel[...], module.layers[0].kernel[...])
    np.testing.assert_array_equal(draw.head.bias[...], posterior.draws["head.bias"][0, 3])


@pytest.mark.slow
def test_validation_rows_set_the_noise_that_training_rows_understate():
    generator = np.random.default_rng(1)
    module, x = linear(4, 1, trained=True), np.float32(generator.normal(size=(600, 4)))
    y = np.asarray(module(x)) + np.repeat([[0.01], [0.5]], 300, 0) * generator.normal(size=(600, 1))
    method, held_out = nn.Laplace(steps=0), (x[300:], y[300:])
    posterior = nn.fit(KEY, module, x[:300], y[:300], method=method, validation=held_out)
    assert posterior.predict(x).std.mean() == pytest.approx(0.5, rel=0.2)


@jax.custom_vjp
def squash(x):
    return jnp.tanh(x)


squash.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g / jnp.cosh(x) ** 2,))


class Recurrent(nnx.Module):
    def __init__(self, rngs):
        self.gru = jaxcpc.GRU(1, 3, rngs=rngs)

    def __call__(self, x):
        return self.gru(x[..., None])[:, -1]


@pytest.mark.parametrize(
    "build",
    [
        lambda rngs: nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), squash),
        pytest.param(Recurrent, marks=pytest.mark.slow),
    ],
    ids=["custom_vjp", "GRU"],
)
def test_a_network_with_no_forward_mode_is_linearised(build):
    module = filled(build, trained=True)
    y = np.asarray(nnx.jit(lambda module: module(X))(module))
    method = nn.Laplace(steps=0, weights="all", tune_prior=False, draws=4)
    posterior = nn.fit(KEY, module, X, y, method=method, noise=0.01)
    graph, state = nnx.split(module)
    offset = [draws[0, 0] - draws[0].mean(0) for draws in posterior.draws.values()]
    leaves, structure = jax.tree.flatten(state)
    slopes = jax.jit(jax.jacrev(lambda w: nnx.merge(graph, structure.unflatten(w))(X)))(leaves)
    change = sum(np.tensordot(j, d, d.ndim) for j, d in zip(slopes, offset, strict=True))
    assert abs(change).max() > 1e-3
    np.testing.assert_allclose(posterior.predict_draws(X)[0, 0], y + change, atol=2e-5)


def test_a_trained_network_without_biases_keeps_its_units_and_the_decision_is_printed():
    module = filled(lambda rngs: nnx.Linear(4, 2, use_bias=False, rngs=rngs))
    x, said = 10 * X + 3, []
    logits = x @ np.asarray(module.kernel[...])
    for y, likelihood in ((logits, "gaussian"), (logits.argmax(1), "categorical")):
        task = prepare(module, x, y, likelihood=likelihood, announce=said.append)
        assert task.trained and task.coding.input_units[0].is_identity
    assert not prepare(module, x, -logits, announce=said.append).trained
    assert "for trained, and leaves x and y in their own units" in said[0]
    assert "for untrained, and standardises x and y" in said[2]


@pytest.mark.parametrize(
    "option", [{"curvature": "kfac"}, {"tune_prior": "yes"}, {"steps": -1}, {"weights": "some"}]
)
def test_bad_options_are_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        nn.Laplace(**option)
