"""Angles and directions, against the von Mises and von Mises–Fisher distributions.

Means are held to 5 Monte Carlo errors, which a sound sampler misses about once in a million.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxbayes as jb
from jaxbayes.target import Layout

KEY, KAPPA = jax.random.key(0), 30.0
# Both modes lie opposite their starts, and the angle's is on the seam at ±π.
INIT = {"angle": 0.0, "direction": np.array([0.0, 0.0, 1.0])}
SUPPORTS = {"angle": jb.circular, "direction": jb.unit_vector}
MEANS = special.i1(KAPPA) / special.i0(KAPPA), 1 / np.tanh(KAPPA) - 1 / KAPPA
LOG_NORMALISER = np.log(2 * np.pi * special.i0(KAPPA) * 4 * np.pi * np.sinh(KAPPA) / KAPPA)


def cosines(params):
    return -jnp.cos(params["angle"]), -params["direction"][..., 2]


def logdensity(params):
    return KAPPA * sum(cosines(params))


def assert_means(draws):
    for row, mean in zip(jb.Fit(cosines(draws)).summary().values(), MEANS, strict=True):
        assert abs(row["mean"] - mean) < 5 * row["mcse"]


@pytest.fixture(scope="module")
def fit():
    return jb.sample(KEY, logdensity, INIT, SUPPORTS, draws=2000)


def test_chains_cross_the_seam(fit):
    assert_means(fit.draws)
    assert abs((fit.draws["angle"] > 0).mean(1) - 0.5).max() < 0.1
    assert jb.unit_vector.contains(fit.draws["direction"]).all()


def test_the_summary_of_an_angle_is_about_its_circular_mean(fit):
    row = fit.summary()["angle"]
    assert abs(abs(row["mean"]) - np.pi) < 5 * row["mcse"]
    assert row["sd"] == pytest.approx(KAPPA**-0.5, rel=0.1)
    assert abs(fit.draws["angle"]).max() < np.pi + 1e-6


@pytest.mark.parametrize(
    "method", ["bridge", *(pytest.param(m, marks=pytest.mark.slow) for m in ("laplace", "smc"))]
)
def test_the_evidence_is_over_the_circle_and_the_spheres_surface(fit, method):
    found = jb.evidence(KEY, logdensity, fit, method=method)
    assert abs(found.log_value - LOG_NORMALISER) < 5 * found.standard_error < 0.5


def test_the_mode_has_the_standard_errors_of_the_tangent_plane():
    estimate = jb.map_estimate(logdensity, INIT, supports=SUPPORTS)
    assert estimate.converged
    assert estimate.logdensity == pytest.approx(2 * KAPPA, abs=1e-3)
    errors = np.hstack(jax.tree.leaves(estimate.standard_errors))
    np.testing.assert_allclose(errors, KAPPA**-0.5 * np.array([1, 1, 1, 0]), atol=5e-3)


def test_laplace_fits_a_gaussian_around_the_mode():
    start = {"angle": 0.5, "direction": np.array([0.6, 0.0, 0.8])}
    fit = jb.laplace(KEY, logdensity, start, supports=SUPPORTS)
    np.testing.assert_allclose([x.mean() for x in cosines(fit.draws)], MEANS, atol=0.01)
    assert fit.estimates["log_evidence"] == pytest.approx(LOG_NORMALISER, abs=0.1)


@pytest.mark.parametrize(("support", "shape"), [(jb.circular, (2,)), (jb.unit_vector, (2, 4))])
def test_a_charts_jacobian_is_its_area_element(support, shape, x64):
    generator, whole = np.random.default_rng(0), Layout.of(np.zeros(shape), support)
    layout = whole.around(whole.unflatten(generator.normal(size=(1, whole.size)))[0])
    vector = generator.normal(size=layout.size)
    value, log_jacobian = layout.unflatten(vector)
    jacobian = jax.jit(jax.jacfwd(lambda x: layout.unflatten(x)[0].ravel()))(vector)
    assert log_jacobian == pytest.approx(np.linalg.slogdet(jacobian.T @ jacobian)[1] / 2)
    assert support.contains(value).all()
    np.testing.assert_allclose(layout.flatten(value), vector)


@pytest.mark.parametrize(("support", "shape"), [(jb.circular, ()), (jb.unit_vector, (2,))])
def test_the_radius_integrates_to_one(support, shape):
    grid = np.linspace(-3, 3, 400)
    points = np.stack(np.meshgrid(grid, grid), -1)
    density = np.exp(Layout.of(np.zeros(shape), support).unflatten(points)[1])
    assert density.sum() * (grid[1] - grid[0]) ** 2 == pytest.approx(2 * np.pi)


def test_kernels_keep_their_radii_when_another_moves_the_position():
    import blackjax

    target, moved = jb.with_supports(logdensity, SUPPORTS), INIT | {"angle": jnp.array(np.pi / 2)}

    @jax.jit
    def refreshed(point):
        ours, theirs = jb.mala(), jb.from_blackjax(blackjax.mala, step_size=0.1)
        state = ours.refresh(target, ours.init(target, INIT)._replace(point=point), moved)
        wrapped = theirs.init(target, INIT)
        inner = wrapped.inner._replace(position={"angle": point[:2], "direction": point[2:]})
        inner = theirs.refresh(target, wrapped._replace(inner=inner), moved).inner
        return state.point, jnp.hstack(jax.tree.leaves(inner.position))

    for point in refreshed(np.array([2.0, 0, 0, 0, 3])):
        np.testing.assert_allclose(point, [0, 2, 0, 0, 3], atol=1e-6)


@pytest.mark.slow
def test_smc_finds_the_means_and_the_evidence():
    def propose(key):
        noise = jax.random.normal(key, (5,))
        direction = noise[2:] / jnp.linalg.norm(noise[2:])
        return {"angle": jnp.arctan2(noise[0], noise[1]), "direction": direction}

    fit = jb.smc(KEY, logdensity, propose, lambda _: -np.log(8 * np.pi**2), supports=SUPPORTS)
    assert_means(fit.draws)
    error = fit.estimates["log_evidence"] - LOG_NORMALISER
    assert abs(error) < 5 * fit.estimates["log_evidence_error"]


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3, 50])
def test_a_flat_density_is_uniform_on_the_sphere(size):
    fit = jb.sample(KEY, lambda x: 0.0 * x[0], np.eye(size)[0], jb.unit_vector, draws=4000)
    row = jb.Fit(fit.draws[..., 0] ** 2).summary()["params"]
    assert abs(row["mean"] - 1 / size) < 5 * row["mcse"]
