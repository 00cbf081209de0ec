import collections
import gc
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxbayes as jb

KEY = jax.random.key(0)
ONE = {"devices": jax.devices()[:1]}


def location(p, y):
    return -jnp.sum((y - p["mu"]) ** 2) / 2


def sample_with_problems(*args, **options):
    with pytest.warns(jb.SamplingWarning) as caught:
        fit = jb.sample(KEY, *args, **ONE, **options)
    assert [str(warning.message) for warning in caught] == fit.problems
    return fit, {problem.kind for problem in fit.problems}


def test_every_support_gives_its_known_distribution():
    Params = collections.namedtuple("Params", "rate share box weights sorted factor")

    def logdensity(p):
        value = 2 * jnp.log(p.rate) - p.rate + jnp.log(p.share) + 4 * jnp.log1p(-p.share)
        value += jnp.log(p.weights) @ jnp.array([0.0, 1.0, 3.0]) - p.sorted @ p.sorted / 2
        return value + 3 * jnp.log(p.factor[1, 1]) + 2 * jnp.log(p.factor[2, 2])  # LKJ(2)

    init = Params(1, 0.5, 0, np.ones(3) / 3, [0, 0], np.eye(3))
    supports = Params(
        jb.positive,
        jb.unit_interval,
        jb.interval(-1, 3),
        jb.simplex,
        jb.ordered,
        jb.correlation_cholesky,
    )
    fit = jb.sample(KEY, logdensity, init, supports=supports, draws=4000, **ONE)
    draws = fit.draws
    correlation = np.einsum("...k,...k", draws.factor[..., 1, :], draws.factor[..., 2, :])
    for values, known in [
        (draws.rate, stats.gamma(3).cdf),
        (draws.share, stats.beta(2, 5).cdf),
        (draws.box, stats.uniform(-1, 4).cdf),
        (draws.weights[..., 2], stats.beta(4, 3).cdf),
        (draws.sorted[..., 1], lambda x: stats.norm.cdf(x) ** 2),
        (correlation, stats.beta(2.5, 2.5, -1, 2).cdf),
    ]:
        assert stats.kstest(values[:, ::5].ravel(), known).pvalue > 1e-4
    last = jax.tree.map(lambda leaf: leaf[0, -1], draws)
    assert fit.stats["logdensity"][0, -1] == pytest.approx(float(logdensity(last)), abs=1e-4)
    assert fit.stats["diverging"].shape == fit.stats["gradients"].shape == (4, 4000)
    assert isinstance(fit.warmup_gradients, int)
    assert 0 < fit.warmup < 500


def test_new_data_compiles_nothing_and_a_key_fixes_the_draws(compilations):
    first = jb.sample(KEY, location, {"mu": 0}, data=[1, 2.0, 3])
    before = compilations()
    second = jb.sample(
        np.array([0, 7], "u4"), location, {"mu": 5}, data=pd.Series([7.0, 8, 9]), draws=700
    )
    again = jb.sample(KEY, location, {"mu": 0}, data=np.array([1.0, 2, 3]), kernel=jb.nuts())
    assert compilations() == before > 0
    assert second.draws["mu"].mean() == pytest.approx(8, abs=0.06)
    np.testing.assert_array_equal(first.draws["mu"], again.draws["mu"])
    assert len(np.unique(first.draws["mu"][:, 0])) == 4


def test_a_changed_closure_is_never_served_from_the_cache():
    centre = np.zeros(1)

    def logdensity(x):
        return -jnp.sum((x - centre) ** 2) / 2

    jb.sample(KEY, logdensity, 0, **ONE)
    centre = np.full(1, 10.0)
    assert jb.sample(KEY, logdensity, 0, **ONE).draws.mean() == pytest.approx(10, abs=0.15)


@pytest.mark.parametrize("kernel", [None, jb.slice_sampler()])
def test_unused_and_empty_data_are_harmless(kernel):
    data = {"y": [1.0], "unused": [2, 3], "empty": np.zeros(0), "flag": True, "gap": np.nan}
    fit = jb.sample(
        KEY, lambda p, d: location(p, d["y"]), {"mu": 0}, data=data, kernel=kernel, **ONE
    )
    assert fit.draws["mu"].mean() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("size", [6, 70])
def test_scales_far_apart_and_far_from_the_start_are_found(size):
    scales = np.geomspace(1e-4, 1e4, size)

    def logdensity(x):
        white = x / scales - 30
        return -(white @ white + 50 * white.sum() ** 2 / size) / 2

    fit = jb.sample(KEY, logdensity, np.zeros(size), **ONE)
    np.testing.assert_allclose(fit.draws.mean((0, 1)) / scales, 30, atol=0.1)
    np.testing.assert_allclose(
        fit.draws.std((0, 1)) / scales, (1 - 50 / 51 / size) ** 0.5, rtol=0.1
    )
    assert fit.stats["gradients"].mean() < 16


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_density_that_breaks_elsewhere_is_a_rejected_divergent_step(bad):
    fit, kinds = sample_with_problems(lambda x: jnp.where(x > 1, bad, -(x**2) / 2), 0, draws=4000)
    assert "divergences" in kinds
    assert fit.draws.max() <= 1
    assert fit.draws.mean() == pytest.approx(stats.truncnorm(-np.inf, 1).mean(), abs=0.05)


@pytest.mark.parametrize(
    "logdensity",
    [
        lambda p: -(p["a"] ** 2),
        lambda p: p["b"] - p["a"] ** 2,
        lambda p: -((p["a"] + p["b"]) ** 2),
        lambda p: jax.nn.log_sigmoid(p["b"]) - p["a"] ** 2,
    ],
    ids=["flat", "rising", "ridge", "separable"],
)
def test_an_improper_posterior_ends_with_a_problem(logdensity):
    assert sample_with_problems(logdensity, {"a": 0, "b": 0})[1] & {"improper", "rhat"}


def test_two_modes_are_reported():
    assert "rhat" in sample_with_problems(lambda x: -50 * (abs(x) - 5) ** 2, 0.01)[1]


def test_a_chain_that_cannot_move_is_reported():
    kernel = jb.nuts(step_size=1e4, adapt=False)
    assert "stuck" in sample_with_problems(lambda x: -(x**2), 0, kernel=kernel, draws=200)[1]


@pytest.mark.parametrize("kernel", [None, jb.mala()])
def test_thinning_keeping_and_extending_follow_one_path(kernel, tmp_path):
    def run(**options):
        return jb.sample(
            KEY, location, {"mu": [0, 0]}, data=[1.0, 2], kernel=kernel, **ONE, **options
        )

    def total(p):
        return {"total": p["mu"].sum()}

    with warnings.catch_warnings(action="ignore", category=jb.SamplingWarning):
        whole, thinned = run(draws=900), run(draws=100, thin=7, keep=total)
        run(draws=333).save(tmp_path / "fit")
        options = {"data": [1.0, 2], "kernel": kernel, **ONE}
        extended = jb.extend(jb.load(tmp_path / "fit"), location, draws=567, **options)
    np.testing.assert_array_equal(extended.draws["mu"], whole.draws["mu"])
    np.testing.assert_array_equal(extended.stats["acceptance"], whole.stats["acceptance"])
    np.testing.assert_allclose(
        thinned.draws["total"], whole.draws["mu"][:, 6:700:7].sum(-1), atol=1e-5
    )
    assert thinned.stats["gradients"].sum() == whole.stats["gradients"][:, :700].sum()
    with pytest.raises(ValueError, match="another data"):
        jb.extend(whole, location, draws=5, **options | {"data": [1.0, 3]})


def test_sampling_goes_on_until_its_targets_or_its_cap():
    options = {"data": [1.0, 2, 3], "draws": 100, "target_ess": 5000}
    fit = jb.sample(KEY, location, {"mu": 0}, **options, **ONE)
    row = fit.summary()["mu"]
    assert 5000 <= min(row["ess_bulk"], row["ess_tail"]) < 10_000
    fit, kinds = sample_with_problems(location, {"mu": 0}, max_draws=500, **options)
    assert (kinds, fit.draws["mu"].shape) == ({"target"}, (4, 500))


def test_the_progress_bar_shows_on_request_only(capsys):
    jb.sample(KEY, location, {"mu": 0}, data=[1.0, 2, 3], **ONE)
    assert capsys.readouterr() == ("", "")
    jb.sample(KEY, location, {"mu": 0}, data=[1.0, 2, 3], progress=True, **ONE)
    assert "1000/1000" in capsys.readouterr().err


def scale(p):
    return -jnp.log(p["sigma"]) - p["mu"] ** 2


START = {"mu": 0.0, "sigma": 1.0}


@pytest.mark.parametrize(
    ("logdensity", "init", "options", "message"),
    [
        (scale, {"mu": 0, "sigma": -1}, {}, 'nan at init. "sigma" is -1'),
        (scale, {"mu": 0, "sigma": -1}, {"kernel": jb.random_walk()}, '"sigma" is -1'),
        (lambda p: jnp.log(p["mu"]), START, {}, '-inf at init. "mu" is 0'),
        (lambda p: -jnp.sqrt(p["mu"] ** 2), START, {}, 'gradient of logdensity for "mu"'),
        (lambda p: -jnp.sqrt(p["mu"] ** 2), START, {"kernel": jb.mala()}, 'for "mu"'),
        (lambda p: p["mu"] * jnp.ones(3), START, {}, r"scalar, but it returned shape \(3,\)"),
        (lambda p: None, START, {}, "returned NoneType"),
        (
            scale,
            {"mu": 0, "sigma": 0},
            {"supports": {"sigma": jb.positive}},
            '"sigma" is 0.*outside',
        ),
        (scale, START, {"supports": {"tau": jb.positive}}, '"tau", which is not a parameter'),
        (scale, START, {"supports": {"sigma": "positive"}}, 'support of "sigma"'),
        (scale, START, {"supports": {"sigma": jb.simplex}}, '"sigma" has shape'),
        (scale, {"mu": [2, 1]}, {"supports": {"mu": jb.ordered}}, "increasing"),
        (scale, {"mu": np.nan}, {}, '"mu" is nan in init'),
        (scale, {"mu": "0"}, {}, '"mu" in init must be'),
        (scale, {}, {}, "no parameter"),
        (location, START, {"data": [1, np.nan]}, r"data\[1\] is NaN"),
        (location, START, {"data": [2**40]}, "does not fit in int32"),
        (scale, START, {"chains": 0}, "chains must be"),
        (scale, START, {"draws": 10.5}, "draws must be"),
        (scale, START, {"draws": 10**12}, "GB"),
        (scale, START, {"keep": ["tau"]}, "keep is"),
        (scale, START, {"max_draws": 2000}, "cap for target_ess"),
    ],
)
def test_bad_input_is_refused_before_the_sampler_compiles(
    logdensity, init, options, message, monkeypatch
):
    monkeypatch.delattr("jaxbayes.run.driver.Loop")
    with pytest.raises((ValueError, TypeError), match=message):
        jb.sample(KEY, logdensity, init, **options)


def test_a_seed_is_not_a_key():
    with pytest.raises(TypeError, match=r"jax.random.key\(0\)"):
        jb.sample(0, scale, START)


@pytest.mark.parametrize("calls", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_old_closures_and_data_are_let_go(calls):
    watched = []
    for number in range(calls):
        centre, data = np.full(3, float(number)), jnp.zeros(3)
        jb.sample(KEY, lambda x, y, c=centre: -jnp.sum((x - y - c) ** 2), 0, data=data, **ONE)
        watched += [weakref.ref(centre), weakref.ref(data)]
    gc.collect()
    assert sum(reference() is not None for reference in watched) <= 2
