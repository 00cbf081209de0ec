"""Chains leave a mode only if its mass is negligible, and a mode that they miss is found."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from benchmarks.bayes import posteriors
from benchmarks.bayes.posteriors import normal
from benchmarks.bayes.sampling import hierarchies
from jaxbayes.adaptation import modes
from tests.formats.write_bayes import interrupted

KEY, ONE_DEVICE = jax.random.key(0), {"devices": jax.devices()[:1], "draws": 300}
pytestmark = pytest.mark.filterwarnings("ignore::jaxbayes.SamplingWarning")


def two_modes(x, d):
    """One at zero, and one at `place` with exp(`excess`) times the mass."""
    return jnp.logaddexp(normal(x, 0, d["sd"]), d["excess"] + normal(x, d["place"], d["sd"]))


def sample(excess, place=(3.0, 0.0), sd=0.05, key=KEY, **options):
    data = {"excess": float(excess), "place": np.array(place), "sd": sd}
    return jb.sample(key, two_modes, np.zeros(2), data=data, **ONE_DEVICE | options)


def kinds(fit):
    return {problem.kind for problem in fit.problems}


SPLIT = np.array([[0.0, 0], [3, 0], [3, 0], [0, 0]])


def test_chains_in_a_negligible_mode_are_restarted_and_recorded(tmp_path):
    fit = sample(40, starts=SPLIT)
    assert (fit.draws[..., 0] > 2).all()
    assert [(restart.chain, restart.source) for restart in fit.restarts] == [(0, 1), (3, 2)]
    assert all(30 < restart.deficit < 41 for restart in fit.restarts)
    fit.save(tmp_path / "fit")
    assert jb.load(tmp_path / "fit").restarts == fit.restarts


def test_restarts_can_be_turned_off():
    fit = sample(40, starts=SPLIT, restart=False)
    np.testing.assert_allclose(fit.draws.mean(1), SPLIT, atol=0.1)
    assert not fit.restarts
    assert {"modes", "rhat"} <= kinds(fit)


def test_a_wide_mode_of_equal_mass_keeps_its_chains_though_the_other_is_correlated():
    def logdensity(p):
        walk = (
            normal(p["s"], -2, 0.02) + normal(p["x"][0], 0, 1) + normal(jnp.diff(p["x"]), 0, 0.05)
        )
        return jnp.logaddexp(walk, normal(p["s"], 2, 0.02) + normal(p["x"], 0, 1))

    starts = {"s": np.array([2.0, -2, 2, -2]), "x": np.zeros((4, 30))}
    fit = jb.sample(KEY, logdensity, {"s": 0.0, "x": np.zeros(30)}, starts=starts, **ONE_DEVICE)
    np.testing.assert_allclose(fit.draws["s"].mean(1), starts["s"], atol=0.1)
    assert {"modes", "rhat"} <= kinds(fit)


def test_the_search_takes_the_chains_to_a_far_heavier_mode():
    fit = sample(40)
    assert (fit.draws[..., 0] > 2).all()
    assert fit.restarts[0].source == -1
    assert fit.restarts[0].deficit == pytest.approx(40, abs=0.5)
    assert "modes" not in kinds(fit)


@pytest.mark.parametrize(("excess", "options"), [(0, {}), (40, {"restart": False})])
def test_a_mode_that_no_chain_reached_is_named(excess, options):
    fit = sample(excess, **options)
    assert (fit.draws[..., 0] < 1).all()
    assert any('where "params[0]" is 3' in problem for problem in fit.problems)


def test_a_light_mode_or_one_that_the_chains_visit_raises_no_alarm():
    assert "modes" not in kinds(sample(-20)) | kinds(sample(0, sd=1.0))


def test_warm_up_reopens_when_a_chain_climbs_far_above_its_level(tmp_path):
    """The narrow mode lies in the tail of the wide one, where chains come on it only late."""

    def logdensity(x):
        return jnp.logaddexp(normal(x, 0, 1), 40 + normal(x, 3.6, 0.05))

    def run(seed, **options):
        return jb.sample(
            jax.random.key(seed), logdensity, 0.0, **ONE_DEVICE | {"draws": 1000}, **options
        )

    with mock.patch.object(modes, "LARGEST", 0):
        fits = [run(seed) for seed in range(8)]
        assert all(abs(fit.draws - 3.6).max() < 0.5 or fit.draws.max() < 3.3 for fit in fits)
        seed = next(seed for seed, fit in enumerate(fits) if fit.warmup > 1000)
        for step in 500, fits[seed].warmup - 30:
            with interrupted(tmp_path / "run", step):
                run(seed, checkpoint=tmp_path / "run")
        np.testing.assert_equal(run(seed, checkpoint=tmp_path / "run").draws, fits[seed].draws)


@pytest.mark.slow
def test_the_false_mode_of_the_lynx_and_the_hare_is_escaped(shared):
    posterior, wrong = hierarchies.lynx_hare(shared), []
    for seed in range(100):
        arguments = jax.random.key(seed), posterior.logdensity, posterior.init, posterior.supports
        fit = jb.sample(*arguments, data=posterior.data, devices=jax.devices()[:1])
        wrong += [fit] * (posteriors.errors(posterior, fit.draws)[0] > 0.3)
    assert len(wrong) <= 3
    assert all(fit.problems for fit in wrong)


def test_a_density_that_raises_far_from_the_posterior_is_still_sampled():
    def refuse_far(x):
        if abs(x).max() > 2:
            raise RuntimeError("the solver gave up")
        return np.zeros((), x.dtype)

    def logdensity(x):
        checked = jax.pure_callback(
            refuse_far, jax.ShapeDtypeStruct((), x.dtype), jax.lax.stop_gradient(x)
        )
        return checked - jnp.sum(jnp.cosh(3 * x)) - 50 * x @ x

    kernel = jb.nuts(step_size=0.01, max_depth=2)
    options = {"kernel": kernel, "starts": np.zeros((4, 2)), "warmup": 50, "draws": 5}
    assert jb.sample(KEY, logdensity, np.zeros(2), **ONE_DEVICE | options).draws.shape == (4, 5, 2)
