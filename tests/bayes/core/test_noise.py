"""Each p-value must exceed 1e-4, so the file raises a false alarm about once in 500 seeds."""

import jax
import numpy as np
import pytest
from scipy import special, stats

from jaxbayes.core.keys import host_generator
from jaxbayes.core.noise import stream

SIZE = 200_000


def test_draws_follow_their_distributions():
    @jax.jit
    def draw(key):
        noise = stream(key)
        return noise.uniform((SIZE,)), noise.exponential((SIZE,)), noise.normal((SIZE,))

    for values, name in zip(draw(jax.random.key(0)), ("uniform", "expon", "norm"), strict=True):
        assert stats.kstest(np.asarray(values, float), name).pvalue > 1e-4


def test_neighbouring_counters_forks_and_keys_are_independent():
    @jax.jit
    def draw(first, second):
        streams = stream(first), stream(second), stream(first).fork(0), stream(first).fork(1)
        return [noise.uniform((SIZE,)) for noise in streams]

    a, b, c, d = map(np.asarray, draw(jax.random.key(0), jax.random.key(1)))
    for x, y in [(a[::2], a[1::2]), (a[:-256], a[256:]), (a, b), (a, c), (c, d)]:
        assert stats.chisquare(np.histogram2d(x, y, 32)[0].ravel()).pvalue > 1e-4


@pytest.mark.parametrize("size", [600, 40_000])
def test_gamma_draws_are_right_from_tiny_to_huge_shapes(size):
    shapes = np.array([0.02, 0.5, 1, 7, 100, 1e7], np.float32)
    draw = jax.jit(lambda key, shapes: stream(key).log_gamma(shapes))
    logs = np.asarray(draw(jax.random.key(0), np.repeat(shapes[:, None], size, 1)), float)
    for shape, values in zip(shapes.astype(float), logs, strict=True):
        # Rounding a log near 16 to float32 moves it by 0.003 sd at the largest shape.
        levels = special.gammainc(shape, np.exp(values[: 10_000 if shape > 1e6 else None]))
        assert stats.kstest(levels, "uniform").pvalue > 1e-4


def test_old_style_keys_work_and_seeds_are_refused():
    old, new = jax.random.PRNGKey(3), jax.random.key(3)
    assert host_generator(old).random() == host_generator(new).random()
    with pytest.raises(TypeError, match=r"jax.random.key\(0\)"):
        host_generator(3)
