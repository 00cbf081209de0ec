"""IVON in a user's own loop. As a method of `fit`, it is in test_methods.py."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import stats

from jaxbayes import nn
from jaxbayes.nn import optimizers
from tests.bayes.nn.modules import linear

KEY, generator = jax.random.key(0), np.random.default_rng(0)
X = np.float32(generator.normal(size=(200, 2)) * [1, 3] + generator.normal(size=(200, 1)))
Y = np.float32(X @ [1.0, -0.5] + 0.3 + generator.normal(size=200))


def test_an_ordinary_nnx_loop_reaches_the_mean_field_posterior():
    steps, module = 8000, linear(2, 1)
    rate = optax.cosine_decay_schedule(0.05, steps)
    ivon = nn.ivon(KEY, rate, rows=200, prior_precision=50.0, b2=0.999)
    optimizer = nnx.Optimizer(module, optax.chain(optax.clip(100.0), ivon), wrt=nnx.Param)
    graph, state = nnx.split((module, optimizer))

    def step(_, state):
        module, optimizer = nnx.merge(graph, state, copy=True)
        optimizer.update(module, nnx.grad(lambda m: jnp.mean((m(X)[:, 0] - Y) ** 2) / 2)(module))
        return nnx.state((module, optimizer))

    module, optimizer = nnx.merge(graph, jax.lax.fori_loop(0, steps, step, state))
    moments = nn.ivon_moments(nnx.state(module, nnx.Param), optimizer.opt_state)
    mean, std = (np.concatenate([np.ravel(a) for a in jax.tree.leaves(m)]) for m in moments)
    design = np.column_stack([np.ones(200), X])
    precision = design.T @ design + 50 * np.eye(3)
    np.testing.assert_allclose((mean - np.linalg.solve(precision, design.T @ Y)) / std, 0, atol=0.2)
    # The precision averages 2,000 estimates, so the sd has a standard error of 1.6%.
    np.testing.assert_allclose(std * np.sqrt(np.diag(precision)), 1, atol=0.08)


def test_the_noise_is_nearly_normal_and_independent():
    generator = np.random.default_rng(1)
    seeds = generator.integers(2**32, size=(400, 2), dtype=np.uint32)
    noise = np.asarray(jax.jit(jax.vmap(lambda seed: optimizers._noise(seed, (500,))))(seeds))
    assert stats.kstest(noise.ravel(), "norm").statistic < 0.008
    assert noise.var() == pytest.approx(1, abs=0.015)
    for correlations, count in ((np.corrcoef(noise), 500), (np.corrcoef(noise.T), 400)):
        assert abs(np.triu(correlations, 1)).max() < 6 / np.sqrt(count)


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="rows must be a positive number"):
        nn.ivon(KEY, 0.1, rows=0)
    with pytest.raises(TypeError, match="key must be"):
        nn.ivon(0.1, 100, 1)
    optimizer, params = nn.ivon(KEY, 0.1, rows=10), np.ones(3, np.float32)
    with pytest.raises(ValueError, match="needs the parameters"):
        optimizer.update(params, optimizer.init(params))
    with pytest.raises(ValueError, match="one ivon state"):
        nn.ivon_moments(params, optax.sgd(0.1).init(params))
