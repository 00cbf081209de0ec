import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer.util import log_density, potential_energy

import jaxbayes as jb
from jaxbayes.core.compile import trace
from jaxbayes.target import prepare_problem
from tests.bayes.interop import gallery

KEY = jax.random.key(0)


def many_supports(y):
    with numpyro.plate("groups", 2):
        mu = numpyro.sample("mu", dist.Normal())
        sigma = numpyro.sample("sigma", dist.HalfNormal())
    numpyro.sample("box", dist.Uniform(-1, 4))
    numpyro.sample("weights", dist.Dirichlet(jnp.ones(3)))
    numpyro.sample("factor", dist.LKJCholesky(3))
    z = numpyro.sample("z", dist.Bernoulli(0.3))
    numpyro.sample("y", dist.Normal(mu[z], sigma[z]), obs=y)


def test_the_density_and_supports_are_numpyros():
    logdensity, init, supports = jb.from_numpyro(many_supports, y=0.5)
    expected = {"sigma": jb.positive, "box": jb.interval(-1, 4), "weights": jb.simplex}
    expected |= {"factor": jb.correlation_cholesky, "z": jb.discrete}
    assert {name: supports[name] for name in expected} == expected
    assert set(init) == {"mu", *expected}
    theirs = jax.jit(lambda p: log_density(many_supports, (0.5,), {}, p)[0])(init)
    assert jax.jit(logdensity)(init) == pytest.approx(theirs)


def dependent_bound():
    top = numpyro.sample("top", dist.Gamma(4.0))
    below = numpyro.sample("below", dist.Uniform(0, top))
    numpyro.deterministic("gap", top - below)


def test_a_bound_that_depends_on_another_site_keeps_its_jacobian():
    converted = jb.from_numpyro(dependent_bound)
    assert set(converted.init) == {"top", "below_unconstrained"}
    summary = jb.sample(KEY, *converted, keep=converted.logdensity.sites).summary()
    for name, mean in {"top": 4, "below": 2, "gap": 2}.items():
        assert abs(summary[name]["mean"] - mean) < 4 * summary[name]["mcse"]
    assert np.isfinite(summary["gap"]["rhat"])


def test_the_mode_of_an_aliased_site_has_no_jacobian():
    def model():
        top = numpyro.sample("top", dist.Gamma(3.0))
        numpyro.sample("above", dist.TruncatedNormal(top + 10, 1.0, low=top))

    params = jb.map_estimate(*jb.from_numpyro(model)).params
    assert (params["top"], params["above"]) == pytest.approx((2, 12), abs=0.03)


def test_bounded_sites_in_a_loop_have_numpyros_density():
    model, data = gallery.growing_capacity(np.random.default_rng(0))
    converted = jb.from_numpyro(model, **data)
    assert converted.supports == {"used": jb.unit_interval}
    free = {"level": np.linspace(-1, 1, 6), "used": np.zeros(6)}
    theirs = jax.jit(lambda p: potential_energy(model, (), data, p))(free)
    ours = jax.jit(converted.logdensity)(
        {"level_unconstrained": free["level"], "used": np.full(6, 0.5)}
    )
    assert ours + 6 * np.log(0.25) == pytest.approx(-float(theirs), 1e-5)
    assert "random" not in str(trace(converted.logdensity, converted.init).computation.jaxpr)


def test_the_start_is_at_the_priors_centre_and_off_its_singular_points():
    def model():
        far = numpyro.sample("far", dist.Normal(1000.0, 1))
        numpyro.sample("child", dist.Cauchy(2 * far, 1))
        numpyro.sample("vague", dist.Gamma(1e-3, 1e-3))
        numpyro.sample("skewed", dist.LogNormal(2.0, 10))
        numpyro.sample("heavy", dist.HalfCauchy(5.0))
        numpyro.sample("vector", dist.Normal().expand([3]))

    init = jb.from_numpyro(model).init
    assert 0 < np.linalg.norm(init.pop("vector")) < 1e-3
    expected = {"far": 1000, "child": 2000, "vague": 1, "skewed": np.exp(2), "heavy": 5}
    assert {name: float(value) for name, value in init.items()} == pytest.approx(expected, 1e-3)


def test_numpy_observations_may_have_a_parameter_as_their_bound():
    y = np.array([0.2, 30.0])

    def model():
        numpyro.sample("y", dist.Uniform(0, numpyro.sample("top", dist.Exponential())), obs=y)

    logdensity, init, _ = jb.from_numpyro(model)
    assert init["top"] > 30
    values = jax.jit(jax.vmap(logdensity))({"top": np.array([29.0, 40.0])})
    np.testing.assert_allclose(values, [-np.inf, -40 - 2 * np.log(40)], 1e-6)


def test_new_data_may_change_bounds_shapes_and_what_numpy_computes():
    def model(y, labels, times):
        numpyro.sample("top", dist.Uniform(y.max(), 100))
        numpyro.sample("a", dist.Normal(times[1] - times[0], 1).expand([len(np.unique(labels))]))

    converted = jb.from_numpyro(model, np.ones(2), np.array([0, 1]), 1.7e9 + np.arange(2))
    assert converted.init["a"] == pytest.approx([1, 1], 1e-3)
    data = {
        "y": [1.0, 70.0],
        "labels": np.array(["a", "b", "c"]),
        "times": 1.7e9 + np.array([0, 3]),
    }
    _, init, supports, _ = prepare_problem(*converted, data)
    assert supports["top"] == jb.interval(70, 100)
    assert init["a"] == pytest.approx([3, 3, 3], 1e-3)


@pytest.mark.slow
def test_masked_observations_are_imputed_and_leave_the_posterior_proper():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal())
        with numpyro.plate("row", 3):
            numpyro.sample("y", dist.Normal(mu, 1), obs=y, obs_mask=~np.isnan(y))

    row = jb.sample(KEY, *jb.from_numpyro(model, np.array([1, np.nan, 2]))).summary()["y[1]"]
    assert abs(row["mean"] - 1) < 5 * row["mcse"]


def test_a_prior_that_cannot_be_drawn_from_is_named():
    def model(prior):
        numpyro.sample("x", prior)

    with pytest.raises(ValueError, match='"x" cannot be drawn from'):
        jb.smc(KEY, *jb.from_numpyro(model, dist.ImproperUniform(dist.constraints.real, (), ())))
    with pytest.raises(ValueError, match='"x" is masked or scaled'):
        jb.smc(KEY, *jb.from_numpyro(numpyro.handlers.scale(model, 0.5), dist.Normal()))


def test_pandas_columns_serve_as_arguments_and_a_frame_as_data():
    def model(group, y):
        means = numpyro.sample("means", dist.Normal().expand([2]))
        numpyro.sample("y", dist.Normal(means[group], 1), obs=y)

    frame = pd.DataFrame({"group": [1, 0, 1], "y": [0.5, 1.0, 2.0]})
    converted = jb.from_numpyro(model, frame.group, frame.y)
    data = prepare_problem(*converted, frame.assign(y=-frame.y))[3]
    assert jax.tree.map(list, data) == {"group": [1, 0, 1], "y": [-0.5, -1, -2]}
