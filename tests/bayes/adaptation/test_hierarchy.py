"""The search for a hierarchy, and the map that is fitted to it, without running a sampler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxbayes as jb
from benchmarks.bayes.posteriors import Posterior, normal
from benchmarks.bayes.sampling import hierarchies, sources
from jaxbayes.adaptation.hierarchy.fitting import fitted
from jaxbayes.adaptation.hierarchy.plan import describe, plan
from jaxbayes.adaptation.hierarchy.probes import Probes
from jaxbayes.target import Layout, Target, prepare_position

slow = pytest.mark.slow


class Probed:
    def __init__(self, posterior):
        position = prepare_position(posterior.init, posterior.supports)
        self.layout = Layout.of(position, posterior.supports)
        data = jax.tree.map(jnp.asarray, posterior.data)
        self.density = Target(posterior.logdensity, data).unconstrained(self.layout)
        self.gradient = jax.jit(jax.grad(self.density))
        self.start = self.layout.flatten(position).astype(float)
        with np.errstate(all="ignore"):
            self.coordinates = plan(probes := self.probes(), self.start)
        self.count = probes.count

    def probes(self):
        return Probes(lambda points: np.array(list(map(self.gradient, points))), self.layout)

    def fitted(self):
        draws = self.start + 0.3 * np.random.default_rng(0).normal(size=(50, len(self.start)))
        with np.errstate(all="ignore"):
            return fitted(self.coordinates, self.probes(), draws)

    def __str__(self):
        return describe(self.fitted(), self.layout).removeprefix("Warm-up rescaled ")


@pytest.mark.parametrize(
    ("name", "centred", "found"),
    [
        ("schools", True, "mu, theta by tau."),
        ("schools", False, "theta by tau."),
        ("horseshoe", True, "beta by local, tau."),
        ("three_levels", True, "mu, school by s_school; class by s_class."),
        ("student", True, "mu, theta by tau."),
        ("random_walk", True, "path by step."),
        pytest.param("seeds", True, "b by tau.", marks=slow),
        pytest.param("seeds", False, "b by tau.", marks=slow),
        pytest.param("horseshoe", False, "beta by local, tau.", marks=slow),
        pytest.param("laplace", True, "mu, theta by tau.", marks=slow),
        pytest.param("radon", True, "a, mu_a by s_a; b, mu_b by s_b.", marks=slow),
    ],
)
def test_every_effect_is_found_with_its_scale(name, centred, found):
    assert str(Probed(hierarchies.load(name, centred=centred))) == found


def test_a_funnel_is_found_in_one_flat_vector_of_any_order():
    def logdensity(x, _):
        return norm.logpdf(x[337]) + normal(jnp.delete(x, 337), 0, jnp.exp(1.5 * x[337]))

    probed = Probed(Posterior(logdensity, np.zeros(2000), None, {}))
    assert str(probed) == "1999 of params by params[337]."


def test_many_effects_take_few_gradients_and_linear_memory():
    def logdensity(p, y):
        prior = normal(p["mu"], 0, 5) + normal(p["tau"], 0, 1) + normal(p["a"], p["mu"], p["tau"])
        return prior + normal(y, p["a"], 2.0)

    init = {"a": np.zeros(10_000), "mu": 0.0, "tau": 1.0}
    y = np.random.default_rng(0).normal(size=10_000)
    probed = Probed(Posterior(logdensity, init, {"tau": jb.positive}, y))
    assert str(probed) == "a by tau."
    assert probed.count < 200
    assert sum(leaf.size for leaf in jax.tree.leaves(probed.coordinates)) < 12 * 10_000


def poisson_regression():
    def logdensity(p, d):
        rate = p["a"] + d["x"] @ p["b"]
        return normal(p["a"], 0, 5) + normal(p["b"], 0, 1) + jnp.sum(d["y"] * rate - jnp.exp(rate))

    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=(40, 3)), "y": rng.poisson(3, 40)}
    return Posterior(logdensity, {"a": 0.0, "b": np.zeros(3)}, None, data)


def mean_and_precision():
    def logdensity(p, y):
        return normal(p["mu"], 0, 10) - p["tau"] + normal(y, p["mu"], p["tau"] ** -0.5)

    return Posterior(logdensity, {"mu": 0.0, "tau": 1.0}, {"tau": jb.positive}, np.arange(8.0))


@pytest.mark.parametrize(
    "name",
    ["autoregression", "earnings", poisson_regression, mean_and_precision]
    + [pytest.param(n, marks=slow) for n in ("mixture", "garch", "gp_regression", "diamonds")],
)
def test_a_noise_scale_or_an_intercept_is_no_hierarchy(name):
    probed = Probed(name() if callable(name) else sources.load(name, None))
    assert probed.coordinates is None
    assert probed.count < 200


def every_kind_of_stage():
    """Bounded, local, noise and non-centred scales, three levels, and a fixed effect."""

    def logdensity(p, d):
        prior = normal(p["top"], 0, p["s"][0]) + normal(p["mid"], p["top"].repeat(2), p["s"][1])
        prior += normal(p["z"], 0, 1) + normal(p["few"], p["mid"][0], p["local"])
        prior += normal(p["local"], 0, 1) + normal(p["variance"], 0, 1) + normal(p["beta"], 0, 3)
        prior += normal(p["top"], 0.5, p["noise"]) + normal(p["noise"], 0, 1)
        effects = [p["mid"], p["z"] * p["variance"] ** 0.5, p["few"], p["beta"][None]]
        return prior + normal(d["y"], d["x"] @ jnp.concatenate(effects), 1.0)

    init = {"top": np.zeros(2), "mid": np.zeros(4), "z": np.zeros(3), "few": np.zeros(9)}
    init |= {"s": np.ones(2), "local": np.ones(9), "variance": 1.0, "noise": 1.0, "beta": 0.0}
    supports = {"s": jb.interval(0.001, 10), "local": jb.positive, "variance": jb.positive}
    supports["noise"] = jb.positive
    rng = np.random.default_rng(0)
    return Posterior(
        logdensity, init, supports, {"x": rng.normal(size=(9, 17)), "y": rng.normal(size=9)}
    )


def test_the_inverse_the_jacobian_and_the_gradients_hold_for_any_values(x64):
    probed = Probed(every_kind_of_stage())
    assert str(probed) == "top by noise, s[0]; mid by s[1]; z by variance; few by local."
    fit, rng = probed.fitted(), np.random.default_rng(1)
    np.testing.assert_allclose(
        fit.neutral().inverse(probed.start[None] + 1)[0], (probed.start + 1)[fit.order]
    )

    @jax.jit
    def by_autodiff(coordinates, z):
        def density(z):
            point, log_jacobian = coordinates.forward(z)
            return probed.density(point) + log_jacobian

        jacobian = jax.jacrev(lambda z: coordinates.forward(z)[0])(z)
        return coordinates.forward(z)[0], jacobian, jax.grad(density)(z)

    def disturbed(leaf):
        return leaf * rng.uniform(0.5, 1.5, leaf.shape) if leaf.dtype.kind == "f" else leaf

    for _ in range(25):
        coordinates = fit._replace(stages=jax.tree.map(disturbed, fit.stages))
        z = rng.normal(size=(3, len(probed.start)))
        points, log_jacobians = coordinates.forward(z)
        compiled, jacobians, gradients = map(
            np.array, zip(*(by_autodiff(coordinates, x) for x in z), strict=True)
        )
        np.testing.assert_allclose(points, compiled, 1e-9, 1e-9)
        np.testing.assert_allclose(coordinates.inverse(points), z, atol=1e-7)
        assert np.ptp(np.linalg.slogdet(jacobians)[1] - log_jacobians) < 1e-7
        users = np.array([probed.gradient(point) for point in points])
        np.testing.assert_allclose(
            coordinates.gradient(z, users, of_sampler=True),
            gradients,
            1e-6,
            1e-9 * abs(gradients).max(),
        )
        np.testing.assert_allclose(
            coordinates.gradient(z, gradients, of_sampler=False),
            users,
            1e-6,
            1e-9 * abs(gradients).max(),
        )


@pytest.mark.parametrize("centred", [True, False])
def test_normal_effects_become_standard_normal_at_every_scale(centred, x64):
    """In a non-centred model `mu` follows the block, and is integrated out of it."""
    probed = Probed(hierarchies.load("schools", centred=centred))
    coordinates, z = probed.fitted(), np.random.default_rng(0).normal(size=(7, 10))
    z[:, 0] = np.linspace(-6, 6, 7)
    users = np.array([probed.gradient(point) for point in coordinates.forward(z)[0]])
    gradients = coordinates.gradient(z, users, of_sampler=True)
    np.testing.assert_allclose(gradients[:, 1:], -z[:, 1:], atol=1e-4)
