"""The default adaptation on histories with known answers, its schedule, and a user's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from examples import own_kernel
from jaxbayes.adaptation import schedule
from jaxbayes.adaptation.contract import retuned
from jaxbayes.adaptation.history import History
from jaxbayes.core.trees import stack, take

KEY, ONE = jax.random.key(0), {"devices": jax.devices()[:1]}
SDS = np.array([0.1, 1, 30])


def gaussian(x):
    return -jnp.sum((x / SDS) ** 2) / 2


def exact_history(kernel, length=60, elapsed=120):
    """Four chains' states and their window, as if each draw were independent."""
    points = np.random.default_rng(0).normal(size=(4, length, 3)) * SDS
    seen = History(
        points, -points / SDS**2, -((points / SDS) ** 2).sum(2) / 2, np.full((4, length), 0.7)
    )
    states = schedule.begin(stack([kernel.init(gaussian, jnp.float32(x)) for x in points[:, -1]]))
    return states, jb.Window(seen, np.ones(length, bool), 20, elapsed, 500)


def updated(states, window):
    return retuned(states, states.adaptation.update(states, window))


def test_a_gaussian_gets_its_covariance_and_settles_once_the_metric_stays():
    states, window = exact_history(jb.nuts())
    first = updated(states, window)
    second = updated(first, window)
    inverse_mass = take(first.tuning.metric, 0).inverse_mass()
    np.testing.assert_allclose(inverse_mass / np.outer(SDS, SDS), np.eye(3), atol=1e-4)
    np.testing.assert_allclose(second.tuning.step_size, 0.7, rtol=1e-4)
    np.testing.assert_allclose(second.tuning.target_acceptance, 0.8)
    assess = jb.FisherAdaptation().assess
    assert not assess(first, states.tuning, window).settled
    assert assess(second, first.tuning, window).settled
    assert not assess(second, first.tuning, window._replace(elapsed=39)).settled
    assert not jb.FisherAdaptation(gaussian_steps=200).assess(second, first.tuning, window).settled


def test_a_lagging_chain_neither_spoils_the_metric_nor_lets_warm_up_end():
    states, window = exact_history(jb.nuts())
    window.seen.logdensity[3] -= 1000
    window.seen.point[3] *= 50
    first = updated(states, window)
    np.testing.assert_allclose(first.tuning.metric.scale[:3], [SDS] * 3, rtol=1e-4)
    assert first.tuning.gain[3] == 2 > first.tuning.gain[0]
    assert not states.adaptation.assess(updated(first, window), first.tuning, window).settled


def test_a_trajectory_of_hmc_lasts_up_to_half_a_period():
    states, window = exact_history(jb.hmc(), length=500)
    tuning = updated(updated(states, window), window).tuning
    assert abs(tuning.length - np.pi / tuning.step_size).max() < 1


def test_the_step_size_follows_the_acceptance_until_it_is_frozen():
    states, window = exact_history(jb.mala())
    adaptation, tuning = states.adaptation, take(states.tuning, 0)
    sizes = [adaptation.track(tuning, rate).step_size / tuning.step_size for rate in (0.074, 0.574)]
    assert sizes == pytest.approx([np.exp(-1), 1])
    frozen = retuned(states, adaptation.finish(states, window._replace(remaining=0))).tuning
    assert adaptation.track(take(frozen, 0), 0.0).step_size == pytest.approx(0.7)


@pytest.mark.parametrize(
    "kernel", [jb.nuts(), jb.hmc(), jb.random_walk()], ids=["nuts", "hmc", "walk"]
)
def test_jax_with_a_padded_window_tunes_as_numpy_does(kernel, x64):
    states, window = exact_history(kernel)
    states = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, states)
    window = (
        window
        if kernel.uses_gradient
        else window._replace(seen=window.seen._replace(gradient=None))
    )
    seen = jax.tree.map(lambda x: np.concatenate([x[:, :9] + 5, x], 1), window.seen)
    padded = window._replace(seen=seen, recorded=np.arange(69) >= 9)
    with jax.numpy_rank_promotion("allow"):
        found = jax.jit(updated)(states, padded).tuning
    expected = updated(states, window).tuning
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-7), found, expected)


@pytest.mark.parametrize("steps", [1, 2, 5, 19, 100, 300, 5000])
@pytest.mark.parametrize("chains", [1, 4, 4096])
def test_windows_fill_warm_up_and_the_last_third_at_most_closes_it(steps, chains):
    warmup, closing = schedule.Warmup.of(steps, chains), 0
    while not warmup.done:
        assert warmup.window() > 0
        closing += warmup.window() * warmup.closing
        warmup = warmup._replace(elapsed=warmup.elapsed + warmup.window())
    assert warmup.elapsed == steps
    assert steps // 10 <= closing <= steps // 3


class Delegating:
    """A user's kernel with only the two required methods."""

    def __init__(self, kernel):
        self.kernel = kernel

    def init(self, logdensity, position):
        return self.kernel.init(logdensity, position)

    def step(self, key, logdensity, state):
        return self.kernel.step(key, logdensity, state)


def slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "kernel",
    [
        jb.cycle(Delegating(jb.nuts())),
        slow(jb.nuts()),
        slow(jb.mixture([jb.nuts()])),
        slow(jb.repeat(jb.nuts(), 1)),
        slow(jb.gibbs({"x": jb.nuts()})),
    ],
)
def test_a_wrapped_kernel_settles_as_early_and_is_diagnosed_as_fully(kernel):
    def logdensity(p, funnel):
        """With `funnel`, a scale and 30 children, whose energy varies more than a step can."""
        scale = funnel * 3 * p["x"][0]
        return -(p["x"][0] ** 2 + jnp.sum((p["x"][1:] * jnp.exp(-scale)) ** 2)) / 2 - 30 * scale

    options = {"init": {"x": np.zeros(31)}, "kernel": kernel, **ONE}
    assert jb.sample(KEY, logdensity, data=0.0, **options).warmup < 150
    with pytest.warns(jb.SamplingWarning):
        fit = jb.sample(KEY, logdensity, data=1.0, warmup=200, reparameterize=False, **options)
    assert "bfmi" in {problem.kind for problem in fit.problems}


def test_a_fits_tuning_serves_another_kernel_without_warm_up(tmp_path):
    jb.sample(KEY, gaussian, [0, 0, 0], **ONE).save(tmp_path / "fit")
    tuning = jb.load(tmp_path / "fit").tuning()
    np.testing.assert_allclose(tuning["inverse_mass"] / np.outer(SDS, SDS), np.eye(3), atol=0.01)
    fit = jb.sample(KEY, gaussian, [0, 0, 0], kernel=jb.nuts(**tuning), warmup=0, **ONE)
    assert (fit.stats["step_size"] == np.float32(tuning["step_size"])).all()
    assert fit.stats["gradients"].mean() < 5
    with pytest.raises(ValueError, match="no part 1"):
        fit.tuning(1)


def test_an_option_of_the_adaptation_takes_effect():
    kernel = jb.nuts(adapt=jb.FisherAdaptation(gaussian_steps=300))
    assert 300 < jb.sample(KEY, gaussian, [0, 0, 0], kernel=kernel, **ONE).warmup < 500


@pytest.mark.slow
def test_a_users_adaptation_tunes_in_sample_and_in_smc():
    kernel, sds = jb.cycle(own_kernel.Barker()), np.asarray(own_kernel.SDS)
    fit = jb.sample(KEY, own_kernel.logdensity, np.zeros(3), kernel=kernel, draws=3000, **ONE)
    np.testing.assert_allclose(fit.draws.std((0, 1)), sds, rtol=0.08)
    assert fit.stats["0.acceptance"].mean() == pytest.approx(0.5, abs=0.06)
    wide = (
        lambda key: 30 * jax.random.normal(key, (3,)),
        lambda x: jax.scipy.stats.norm.logpdf(x, 0, 30).sum(),
    )
    found = jb.smc(KEY, own_kernel.logdensity, *wide, kernel=kernel, draws=500).estimates
    exact = np.log(sds * (2 * np.pi) ** 0.5).sum()
    assert abs(found["log_evidence"] - exact) < 4 * found["log_evidence_error"] < 0.5
