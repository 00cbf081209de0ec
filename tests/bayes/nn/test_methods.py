"""Each method against a posterior that is known another way."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import optimize, special, stats

import jaxbayes as jb
from jaxbayes import nn
from jaxbayes.nn import fitting
from jaxbayes.nn.methods.microcanonical import MicrocanonicalKernel
from jaxbayes.nn.methods.online_newton import OnlineNewton
from jaxbayes.nn.methods.optimization import Adam
from jaxbayes.nn.methods.stochastic import CyclicalKernel
from jaxbayes.nn.methods.variational import EvidenceBound
from jaxbayes.nn.objective import LogPosterior
from jaxbayes.nn.preparation import prepare
from jaxbayes.target import Target
from tests.bayes.nn.modules import filled

KEY, NOISE, SCALE = jax.random.key(0), 0.5, 0.1
generator = np.random.default_rng(0)
X = generator.normal(size=(200, 2)) + 0.5 * generator.normal(size=(200, 1))
Y = X @ [1.0, -0.5] + 0.3 + NOISE * generator.normal(size=200)
DESIGN = np.column_stack([np.ones(200), X])
# The prior is tight enough to move the means by several posterior standard deviations.
PRECISION = DESIGN.T @ DESIGN / NOISE**2 + np.eye(3) / SCALE**2
MEAN = np.linalg.solve(PRECISION, DESIGN.T @ Y / NOISE**2)
STD = np.sqrt(np.diag(np.linalg.inv(PRECISION)))
CONDITIONAL_STD = np.diag(PRECISION) ** -0.5
PRIOR = nn.Prior(scale=SCALE, bias_scale=SCALE, fan_in=False, learn_scale=False)


def linear(method, y=Y, **options):
    options = {"noise": NOISE, "prior": PRIOR, "standardize": False} | options
    return nn.fit(KEY, nnx.Linear(2, 1, rngs=nnx.Rngs(0)), X, y, method=method, **options)


def coefficients(posterior):
    draws = posterior.draws
    return np.concatenate([draws["bias"], draws["kernel"][..., 0]], -1).reshape(-1, 3)


# With at least 1,000 effective draws, a mean's standard error is 0.032 sd and that of an sd is
# 2.2%. The samplers' limits are over 4.5 of these: a false alarm in under 1e-4 of runs.
@pytest.mark.parametrize(
    ("method", "std", "tolerance"),
    [
        (nn.Laplace(tune_prior=False, batch_size=20), STD, 1e-3),
        (nn.Laplace(weights="all", tune_prior=False, draws=1000), CONDITIONAL_STD, 0.01),
        (nn.MCLMC(chains=2, draws=1000), STD, 0.15),
        (nn.NUTS(chains=2, draws=1000), STD, 0.15),
        (nn.SGHMC(batch_size=20, draws=700), STD, 0.15),
        (nn.SGLD(batch_size=20, draws=700), STD, 0.15),
        (nn.VI(batch_size=20), CONDITIONAL_STD, 0.15),
        (nn.IVON(batch_size=20), CONDITIONAL_STD, 0.15),
    ],
    ids=["laplace", "diagonal", "mclmc", "nuts", "sghmc", "sgld", "vi", "ivon"],
)
def test_a_linear_network_gets_the_exact_posterior(method, std, tolerance):
    draws = coefficients(linear(method))
    np.testing.assert_allclose((draws.mean(0) - MEAN) / STD, 0, atol=tolerance)
    np.testing.assert_allclose(draws.std(0) / std, 1, atol=tolerance)


def test_minibatch_optimisers_find_the_mode_of_the_whole_data():
    draws = coefficients(linear(nn.Ensemble(members=2, batch_size=20)))
    np.testing.assert_allclose((draws - MEAN) / STD, 0, atol=0.1)


def test_an_unscaled_minibatch_likelihood_would_be_caught(monkeypatch):
    def unscaled(self, position, data, rows):
        return self.log_prior(position, data) + self.log_likelihood(position, data, rows)

    monkeypatch.setattr(LogPosterior, "estimate", unscaled)
    draws = coefficients(linear(nn.MAP(batch_size=21)))  # a size that no other test compiles
    assert abs((draws - MEAN) / STD).max() > 5


def test_laplace_maximises_the_evidence():
    spectrum, directions = np.linalg.eigh(DESIGN @ DESIGN.T)

    def loss(logs):
        variances = spectrum * SCALE**2 / np.exp(logs[0]) + np.exp(logs[1])
        return -stats.norm.logpdf(Y @ directions, scale=np.sqrt(variances)).sum()

    best = optimize.minimize(loss, [0.0, 0.0], method="Nelder-Mead")
    posterior = linear(nn.Laplace(), noise=None)
    assert posterior.stats["prior_precision"] == pytest.approx(np.exp(best.x[0]), rel=0.01)
    assert posterior.noise_std[0, 0, 0] ** 2 == pytest.approx(np.exp(best.x[1]), rel=0.01)
    assert posterior.stats["log_evidence"] == pytest.approx(-best.fun, abs=0.01)


def test_laplace_for_classes_has_the_hessian_of_logistic_regression():
    labels = Y > 0
    method = nn.Laplace(tune_prior=False)
    draws = coefficients(linear(method, labels, likelihood="categorical", noise=None))
    p = special.expit(DESIGN @ draws.mean(0))
    np.testing.assert_allclose(DESIGN.T @ (labels - p), draws.mean(0) / SCALE**2, atol=0.02)
    hessian = DESIGN.T * (p * (1 - p)) @ DESIGN + np.eye(3) / SCALE**2
    np.testing.assert_allclose(np.cov(draws.T, bias=True) @ hessian, np.eye(3), atol=1e-3)


def test_a_prior_can_be_any_function():
    def log_prior(weights):
        return -sum((w**2).sum() for w in weights.values()) / (2 * SCALE**2)

    draws = coefficients(linear(nn.MAP(), prior=log_prior))
    np.testing.assert_allclose((draws - MEAN) / STD, 0, atol=0.01)
    with pytest.raises(ValueError, match="Gaussian prior"):
        linear("laplace", prior=log_prior)


@pytest.mark.parametrize("step_size", [10.0, pytest.param(1e9, marks=pytest.mark.slow)])
def test_a_diverging_step_size_is_reported(step_size):
    with pytest.raises(FloatingPointError, match="diverged with step_size"):
        linear(nn.SGHMC(step_size=step_size, batch_size=20, draws=4))


def test_a_wild_learning_rate_is_reported():
    with pytest.warns(jb.SamplingWarning, match="far worse than a constant"):
        assert linear(nn.MAP(learning_rate=1e4, steps=5)).problems[0].kind == "poor_fit"


def test_a_checkpoint_repeats_the_fit_and_refuses_other_data(tmp_path):
    method = nn.MCLMC(chains=2, draws=1000)
    first = coefficients(linear(method, checkpoint=tmp_path))
    np.testing.assert_array_equal(coefficients(linear(method, checkpoint=tmp_path)), first)
    with pytest.raises(ValueError, match="data"):
        linear(method, Y + 1, checkpoint=tmp_path)
    squashed = nnx.Sequential(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), jax.nn.tanh)
    options = {"noise": NOISE, "prior": PRIOR, "standardize": False, "checkpoint": tmp_path}
    with pytest.raises(ValueError, match="network"):
        nn.fit(KEY, squashed, X, Y, method=method, **options)


@pytest.mark.parametrize(
    ("hidden", "rows", "expected"),
    [
        ([], 200, nn.NUTS),
        ([50], 200, nn.MCLMC),
        ([50], 10**5, nn.SGHMC),
        ([1100] * 2, 9, nn.Laplace),
    ],
)
def test_the_default_follows_the_size(hidden, rows, expected):
    graph, state = nnx.split(nnx.eval_shape(lambda: nn.MLP(2, hidden, 1, rngs=nnx.Rngs(0))))
    module = nnx.merge(graph, jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), state))
    task = prepare(module, np.resize(X, (rows, 2)), np.resize(Y, rows))
    assert type(fitting.choose(task)) is expected


@pytest.mark.parametrize(
    "kernel",
    [
        Adam(None, 10, 4, 0.1),
        EvidenceBound(None, 10, 4, 0.1),
        OnlineNewton(None, 10, 4, 0.1),
        MicrocanonicalKernel(None, 100, 1e-3),
        CyclicalKernel(None, True, 10, 4, None, 1.0),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_kernels_lower_for_accelerators(kernel, accelerator):
    task = prepare(filled(lambda rngs: nn.MLP(2, [4], 1, rngs=rngs)), X, Y)
    kernel = dataclasses.replace(kernel, objective=task.objective)
    start = np.tile(task.start, (3, 2 if isinstance(kernel, EvidenceBound) else 1))

    def step(data, position):
        target = Target(None, data)
        return kernel.step(KEY, target, kernel.init(target, position))[0].position

    program = jax.jit(lambda start: jax.vmap(step, (None, 0))(task.data, start))
    exported = accelerator.lower(program, start)
    assert exported.out_avals[0].shape == start.shape
