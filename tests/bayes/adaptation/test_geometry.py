import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbayes.adaptation import geometry, tuner


def gaussian(size, count, scales, seed=0):
    """Centred draws, their gradients, and the covariance."""
    generator = np.random.default_rng(seed)
    rotation = np.linalg.qr(generator.normal(size=(size, len(scales))))[0]
    root = np.eye(size) + rotation * (scales - 1) @ rotation.T
    root *= np.geomspace(1e-3, 1e3, size)[:, None]
    white = generator.normal(size=(count, size))
    return white @ root.T, -white @ np.linalg.inv(root), root


def whitened_sds(shape, root):
    return np.linalg.svd(shape.moves(root.T), compute_uv=False)


def test_a_gaussian_is_learned_exactly_from_few_draws():
    draws, gradients, root = gaussian(10, 24, np.geomspace(0.05, 20, 10))
    shape = geometry.estimate(draws, gradients, np.full(10, 1e6), 10)
    np.testing.assert_allclose(whitened_sds(shape, root), 1, atol=1e-3)
    assert shape.misfit(draws, gradients) == pytest.approx(1)


def test_strong_directions_are_found_in_high_dimension_and_noise_is_not():
    draws, gradients, root = gaussian(400, 300, np.array([20, 0.05]))
    shape = geometry.estimate(draws, gradients, np.full(400, 1e6), 64)
    before, after = whitened_sds(geometry.diagonal(shape.scale), root), whitened_sds(shape, root)
    assert after.max() / after.min() < before.max() / before.min() / 20
    draws, gradients, _ = gaussian(400, 300, np.array([1.0]))
    assert not len(geometry.estimate(draws, gradients, np.full(400, 1e6), 64).stretch)


@pytest.mark.parametrize(("size", "backend"), [(5, "cpu"), (60, "cpu"), (60, "gpu")])
def test_the_compiled_metric_is_the_same_map(size, backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    draws, gradients, _ = gaussian(size, 4 * size, np.array([9, 0.1, 4]))
    shape = geometry.estimate(draws, gradients, np.full(size, 1e6), size)
    metric = geometry.to_metric(shape, size, np.dtype("f4"))
    gradient, move = jnp.asarray(gradients[0]), jnp.asarray(shape.moves(draws[0]))
    np.testing.assert_allclose(metric.whiten(gradient), shape.slopes(gradients[0]), atol=1e-3)
    pulled = jax.grad(lambda move: metric.spread(move) @ gradient)(move)
    np.testing.assert_allclose(pulled, metric.whiten(gradient), atol=1e-3)
    np.testing.assert_allclose(metric.spread(move), draws[0], rtol=1e-2)
    np.testing.assert_allclose(metric.unwhiten(metric.whiten(gradient)), gradient, rtol=1e-2)
    np.testing.assert_allclose(
        geometry.from_metric(metric).moves(draws), shape.moves(draws), atol=1e-3
    )


@pytest.mark.parametrize(("width", "moved"), [(1.0, True), (1e6, False)])
def test_a_low_chain_is_stranded_only_if_its_mass_is_negligible(width, moved):
    generator = np.random.default_rng(0)
    points, values = generator.normal(size=(4, 30, 3)), generator.normal(size=(4, 30))
    points[3] *= width
    values[3] -= 3 * np.log(1e6)
    history = tuner.History(points, -points, values, np.ones((4, 30)))
    assert list(tuner.stranded(history, np.arange(4) == 3)) == [False, False, False, moved]
