import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcpc.loss.odds import odds_of

# Only a large block takes the polynomial.
SIZES = pytest.mark.parametrize("size", [2**10, 2**20])


@SIZES
def test_the_odds_are_the_exponential_to_float32_rounding(size):
    gaps = -np.geomspace(1e-12, 40, size, dtype=np.float32)
    error = np.abs(jax.jit(odds_of)(gaps, np.float32(2)) / np.exp(2 * gaps.astype(float)) - 1)
    assert (error < 1.2e-7 * (2 - 2 * gaps)).all()


@SIZES
def test_only_a_tie_has_odds_of_one(size):
    gaps = -np.geomspace(1e-30, 1e-5, size, dtype=np.float32)
    gaps[:4] = 0, -1e30, -np.inf, np.nan
    odds = jax.jit(odds_of)(gaps, np.float32(1))
    np.testing.assert_array_equal(odds[:4], [1, 0, 0, np.nan])
    assert (odds[4:] < 1).all()


@SIZES
def test_the_derivatives_are_those_of_the_exponential(size):
    gaps = np.linspace(-3, 0, size, dtype=np.float32)
    slopes = jax.jit(jax.grad(lambda *given: jnp.mean(odds_of(*given)), (0, 1)))(gaps, 2.0)
    np.testing.assert_allclose(slopes[0] * size, 2 * np.exp(2 * gaps), rtol=1e-5)
    assert slopes[1] == pytest.approx(np.mean(gaps * np.exp(2 * gaps)), rel=1e-4)
