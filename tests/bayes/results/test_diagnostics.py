import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import stats

from jaxbayes.results import diagnostics, problems
from jaxbayes.results.fit import Fit


def autoregressive(correlation, shape, seed=0):
    values = np.random.default_rng(seed).normal(size=shape)
    for step in range(1, shape[1]):
        values[:, step] += correlation * values[:, step - 1]
    return values


@pytest.mark.parametrize("shape", [(4, 1000), (1, 501), (7, 60)])
def test_rhat_and_ess_match_arviz(shape):
    series = [autoregressive(c, shape, seed) for seed, c in enumerate((-0.6, 0.0, 0.5, 0.95))]
    series += [np.exp(3 * series[2]), np.round(series[2]), series[1] + np.arange(shape[0])[:, None]]
    draws = np.stack(series, -1)
    ours, axes = diagnostics.convergence(draws), {"chain_axis": 0, "draw_axis": 1}
    if shape[0] > 1:
        np.testing.assert_allclose(ours.rhat, array_stats.rhat(draws, **axes), rtol=1e-6)
    tail = array_stats.ess(draws, method="tail", prob=(0.05, 0.95), **axes)
    np.testing.assert_allclose(ours.ess_bulk, array_stats.ess(draws, **axes), rtol=0.01)
    np.testing.assert_allclose(ours.ess_tail, tail, rtol=0.01)
    mean = array_stats.ess(draws, method="mean", **axes)
    np.testing.assert_allclose(diagnostics.ess_mean(draws), mean, rtol=0.01)


def test_nested_rhat_sees_groups_that_remember_their_start():
    draws = autoregressive(0.8, (256, 60, 1))[:, 50:]
    assert diagnostics.convergence(draws).rhat > 1.2  # Ten draws a chain defeat the plain one.
    assert diagnostics.convergence(draws, superchains=4).rhat < 1.02
    draws[:64] += 1.5
    assert diagnostics.convergence(draws, superchains=4).rhat > 1.05


def test_a_long_run_is_screened_on_some_draws_and_examined_whole_in_doubt():
    draws = autoregressive(0.0, (512, 256, 1))
    sound = Fit(draws, superchains=8)
    assert 25_000 < sound._screened().ess_bulk < 40_000  # a quarter of the draws
    assert sound.summary()["params[0]"]["ess_bulk"] > 100_000
    draws[:64] += 0.6
    parted = Fit(draws, superchains=8)
    assert parted._screened() is parted._convergence
    assert parted._convergence.rhat > 1.01


def kinds(draws, reported=None):
    found = [*problems.kernel_problems(draws, reported or {})]
    found += problems.draw_problems(draws, Fit(draws)._convergence, sampled=True, nested=False)
    return {problem.kind: problem for problem in found}


def test_each_fault_is_named_and_a_sound_run_has_none():
    good = autoregressive(0, (4, 1000))
    assert not kinds({"a": good, "z": np.zeros((4, 1000), int)}, {"energy": good})
    wide = good * np.array([1, 1, 1, 3])[:, None]
    assert '"b[1]"' in kinds({"a": good, "b": np.stack([good, wide], -1)})["rhat"]
    assert {"ess_bulk", "ess_tail"} <= set(kinds({"a": autoregressive(0.99, (4, 1000))}))
    assert "1 of 4" in kinds({"a": good, "b": good * (np.arange(4) > 0)[:, None]})["stuck"]
    assert "4 of 4" in kinds({"a": good * 0})["stuck"]
    assert "not_finite" in kinds({"a": np.where(good > 3, np.inf, good)})
    assert "bfmi" in kinds({"a": good}, {"energy": autoregressive(0.95, (4, 1000))})
    assert "tree_depth" in kinds({"a": good}, {"beta.reached_max_depth": good > 1})
    assert "precision" in kinds({"a": good}, {"logdensity": (good - 1e8).astype("f4")})
    message = kinds({"a": good[::-1], "tau": good}, {"diverging": good < -2})["divergences"]
    assert f'{(good < -2).sum()} of 4000 draws diverged, mostly where "tau" is small' in message


def nested_problems(draws):
    fit = Fit(draws, superchains=diagnostics.groupings(len(draws))[0])
    found = problems.draw_problems({"x": draws}, fit._screened(), sampled=True, nested=True)
    return {problem.kind for problem in found}


@pytest.mark.parametrize(("chains", "length"), [(64, 4), (256, 30), (512, 160)])
@pytest.mark.parametrize("correlation", [-0.8, 0.0, 0.9])
def test_nested_rhat_lets_converged_chains_pass(chains, length, correlation):
    """Each run has a chance of 1%, so three alarms in twelve have one of 0.02%."""
    runs = [autoregressive(correlation, (chains, 60 + length, 2), s)[:, 60:] for s in range(12)]
    assert sum("rhat" in nested_problems(draws) for draws in runs) <= 2


def test_a_tenth_of_an_sd_left_by_the_starts_shows_in_nested_rhat_and_in_the_error():
    generator, errors = np.random.default_rng(0), []
    for _ in range(20):
        offsets = np.repeat(0.1 * generator.normal(size=8), 256)[:, None, None]
        draws = generator.normal(size=(2048, 30, 1)) + offsets
        assert "rhat" in nested_problems(draws)
        errors.append(1 / np.sqrt(diagnostics.ess_mean(draws, 8)))
    assert np.mean(errors) == pytest.approx(0.1 / np.sqrt(8), rel=0.25)
    assert diagnostics.ess_mean(draws - offsets, 8) > 2048 * 30 / 3


@pytest.mark.parametrize(("above", "below"), [(3, 60), (7, 2040), (11, 180)])
def test_the_quantile_of_f_is_near_that_of_scipy(above, below):
    exact = stats.f.ppf(0.9995, above, below)
    assert diagnostics._f_quantile(0.9995, above, below) == pytest.approx(exact, rel=0.05)


def test_thinning_does_not_hide_a_low_bfmi():
    energy = np.sqrt(10) * autoregressive(0.95, (4, 20_000))  # Ten momenta make these jumps.
    whole, thinned = diagnostics.bfmi(energy), energy[:, ::40]
    np.testing.assert_allclose(diagnostics.bfmi(thinned, 10), whole, rtol=0.25)
    assert (diagnostics.bfmi(thinned) > 1).all()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("stuck", [1, 3, 200])
def test_a_divergence_names_the_scale_of_a_funnel_even_where_a_chain_sticks(seed, stuck):
    generator = np.random.default_rng(seed)
    mu, tau = generator.normal(4, 3, (4, 1000)), abs(generator.normal(0, 4, (4, 1000)))
    mu[0, 0], tau[0, 0] = 15, 0.4  # At the draw that repeats, mu is the more unusual.
    theta = mu[..., None] + tau[..., None] * generator.normal(size=(4, 1000, 8))
    draws, diverging = {"mu": mu, "tau": tau, "theta": theta}, np.zeros((4, 1000), bool)
    diverging[0, :stuck] = True
    for leaf in draws.values():
        leaf[0, :stuck] = leaf[0, 0]
    message = kinds(draws, {"diverging": diverging})["divergences"]
    assert 'mostly where "tau" is small' in message and 'the spread of "theta"' in message
    flat = np.concatenate([theta - mu[..., None], -np.log(tau)[..., None]], -1)
    assert '"x[8]" is large' in kinds({"x": flat}, {"diverging": diverging})["divergences"]
    draws["theta"] = (theta - mu[..., None]) / tau[..., None]
    assert "funnel" not in kinds(draws, {"diverging": diverging})["divergences"]


def test_a_correlation_near_zero_is_not_taken_for_a_want_of_precision():
    r = np.random.default_rng(0).normal(0, 0.1, (4, 1000)).astype("f4")
    diagonal = np.sqrt(1 - r**2)
    factor = np.stack([np.stack([r * 0 + 1, r * 0], -1), np.stack([r, diagonal], -1)], -2)
    assert "precision" not in kinds({"factor": factor}, {"diverging": r > 0.3})
    assert "precision" in kinds({"diagonal": diagonal}, {"diverging": r > 0.3})
