import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbayes.adaptation import geometry, history
from jaxbayes.adaptation.metric import Metric


def gaussian(size, count, scales, seed=0):
    """Centred draws, their gradients, and the covariance."""
    generator = np.random.default_rng(seed)
    rotation = np.linalg.qr(generator.normal(size=(size, len(scales))))[0]
    root = np.eye(size) + rotation * (scales - 1) @ rotation.T
    root *= np.geomspace(1e-3, 1e3, size)[:, None]
    white = generator.normal(size=(count, size))
    return white @ root.T, -white @ np.linalg.inv(root), root


def rows(draws, gradients=None):
    return geometry.Rows(draws, gradients, np.ones(len(draws), bool))


def whitened_sds(metric, root):
    return np.linalg.svd(geometry.whitened(metric, rows(root.T)).draws, compute_uv=False)


def test_a_gaussian_is_learned_exactly_from_few_draws():
    draws, gradients, root = gaussian(10, 24, np.geomspace(0.05, 20, 10))
    metric = geometry.estimate(rows(draws, gradients), np.full(10, 1e6), 10)
    np.testing.assert_allclose(whitened_sds(metric, root), 1, atol=1e-3)
    assert geometry.misfit(metric, rows(draws, gradients)) == pytest.approx(1)


def test_strong_directions_are_found_in_high_dimension_and_noise_is_not():
    draws, gradients, root = gaussian(400, 300, np.array([20, 0.05]))
    metric = geometry.estimate(rows(draws, gradients), np.full(400, 1e6), 64)
    before, after = whitened_sds(Metric(metric.scale), root), whitened_sds(metric, root)
    assert after.max() / after.min() < before.max() / before.min() / 20
    draws, gradients, _ = gaussian(400, 300, np.array([1.0]))
    assert not geometry.estimate(rows(draws, gradients), np.full(400, 1e6), 64).correction.blocks


@pytest.mark.parametrize(
    ("size", "count"),
    [(5, 8), (5, 30), (5, 200), (60, 25), pytest.param(300, 400, marks=pytest.mark.slow)],
)
def test_jax_with_padded_rows_finds_the_metric_that_numpy_does(size, count, x64):
    draws, gradients, root = gaussian(size, count, np.array([9, 0.1, 4]))
    old, room = np.full(size, 1e6), geometry.most_directions(size, 4)
    expected = geometry.estimate(rows(draws, gradients), old, room)
    counted = np.random.default_rng(0).permutation(count + 20) < count
    padded = np.zeros((2, count + 20, size))
    padded[:, counted] = draws, gradients
    with jax.numpy_rank_promotion("allow"):
        found = jax.jit(geometry.estimate, static_argnums=2)(
            geometry.Rows(*padded, counted), old, room
        )
    found = jax.device_get(found)
    ours, theirs = (whitened_sds(metric, root) for metric in (found, expected))
    if size == 5:
        np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    else:  # Few rows leave ties among the directions, so only the quality is the same.
        assert 0.5 < (ours.max() / ours.min()) / (theirs.max() / theirs.min()) < 2


@pytest.mark.parametrize(("size", "backend"), [(5, "cpu"), (60, "cpu"), (60, "gpu")])
def test_the_compiled_metric_is_the_same_map(size, backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    draws, gradients, _ = gaussian(size, 4 * size, np.array([9, 0.1, 4]))
    exact = geometry.estimate(rows(draws, gradients), np.full(size, 1e6), size)
    metric, white = Metric.of(exact, size, "f4"), geometry.whitened(exact, rows(draws, gradients))
    gradient, move = jnp.asarray(gradients[0]), jnp.asarray(white.draws[0])
    np.testing.assert_allclose(metric.whiten(gradient), white.gradients[0], atol=1e-3)
    pulled = jax.grad(lambda move: metric.spread(move) @ gradient)(move)
    np.testing.assert_allclose(pulled, metric.whiten(gradient), atol=1e-3)
    np.testing.assert_allclose(metric.spread(move), draws[0], rtol=1e-2)
    np.testing.assert_allclose(metric.unwhiten(metric.whiten(gradient)), gradient, rtol=1e-2)
    np.testing.assert_allclose(
        geometry.whitened(geometry.reshaped(exact, size), rows(draws)).draws, white.draws, atol=1e-6
    )
    np.testing.assert_allclose(
        white.gradients @ white.gradients.T,
        gradients @ exact.inverse_mass() @ gradients.T,
        atol=1e-6,
    )


@pytest.mark.parametrize(("width", "deficit"), [(1.0, 3 * np.log(1e6)), (1e6, 0.0)])
def test_a_low_chain_lacks_mass_only_if_it_is_not_wider(width, deficit):
    generator, widths = np.random.default_rng(0), np.array([1, 1, 1, width])[:, None, None]
    points, values = generator.normal(size=(4, 300, 3)), generator.normal(size=(4, 300))
    values[3] -= 3 * np.log(1e6)
    seen = history.History(points * widths, -points / widths, values, np.ones((4, 300)))
    found = history.deficits(seen, Metric(np.full((4, 3), 7.0)), np.arange(4) == 3)
    np.testing.assert_allclose(found, [0, 0, 0, deficit], atol=1)
