"""The fits and checkpoints that release 0.1.0 wrote from `sample` open and continue."""

import shutil
from unittest import mock

import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes.run import driver
from tests.formats import chains, copies
from tests.formats.chains import CHECKPOINT_DRAWS, CHECKPOINTS, FITS, MOMENTS

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::jaxbayes.SamplingWarning")]
VERSION_2 = copies.RELEASE.with_name("version-2")


def assert_begins_with(draws, kept):
    for name, leaf in kept.items():
        np.testing.assert_array_equal(draws[name][:, : leaf.shape[1]], leaf)


def assert_right(draws, first):
    """From draw `first` on, chains mix, and means and variances are within five standard errors.

    That is a false alarm in about one of 10,000 runs of this file.
    """
    errors = {}
    for name, leaf in draws.items():
        mean, sd = (np.asarray(moment) for moment in MOMENTS[name])
        standard = (leaf[:, first:] - mean) / sd
        errors |= {name: standard, f"{name} squared": standard**2 - 1}
    for name, row in jb.Fit(errors).summary().items():
        assert row["ess_bulk"] > 200, name
        assert abs(row["mean"]) < 5 * row["sd"] / np.sqrt(row["ess_bulk"]), name


@pytest.mark.parametrize("name", FITS)
def test_a_fit_opens_and_extends(name):
    call, kept = FITS[name], copies.recorded(f"fits/{name}")
    fit = jb.load(copies.RELEASE / "fits" / f"{name}.jaxbayes")
    np.testing.assert_equal(fit.draws, kept)
    first, more = fit.stats["diverging"].shape[1], 6400 // call.chains

    longer = call.extend(fit, more)
    assert {leaf.shape[:2] for leaf in longer.draws.values()} == {(call.chains, first + more)}
    assert_begins_with(longer.draws, kept)
    assert_begins_with(longer.stats, fit.stats)
    assert (longer.warmup, longer.superchains) == (fit.warmup, fit.superchains)
    assert_right(longer.draws, first)
    for statistic, values in longer.stats.items():
        if statistic.endswith("step_size") and np.isfinite(values).all():
            assert (values == values[:, :1]).all(), "the tuning changed"
    if name == "own_kernel":
        steps = call.warmup + call.thin * np.arange(1, first + more + 1)
        np.testing.assert_array_equal(longer.stats["steps"], [steps] * call.chains)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_resumes(name, tmp_path):
    call, kept = CHECKPOINTS[name][0], copies.recorded(f"checkpoints/{name}")
    first = kept["rate"].shape[1] if name.endswith("in_sampling") else 0
    fit = call.sample(CHECKPOINT_DRAWS, copies.checkpoint(name, tmp_path / "run"))
    assert fit.draws["rate"].shape == (call.chains, CHECKPOINT_DRAWS)
    assert_begins_with(fit.draws, kept)
    assert_right(fit.draws, first)
    np.testing.assert_equal(call.sample(CHECKPOINT_DRAWS, tmp_path / "run").draws, fit.draws)

    folder = copies.reverse_chains(copies.checkpoint(name, tmp_path / "reversed"))
    other = call.sample(CHECKPOINT_DRAWS, folder)
    assert_begins_with(other.draws, {parameter: leaf[::-1] for parameter, leaf in kept.items()})
    assert not np.array_equal(other.draws["rate"][:, first:], fit.draws["rate"][:, first:])


def test_a_fit_of_version_2_gives_its_tuning_and_extends():
    fit = jb.load(VERSION_2 / "other_kernels.jaxbayes")
    assert fit.tuning(1)["inverse_mass"].shape == (1,)
    longer = FITS["other_kernels"].extend(fit, 1600)
    assert_begins_with(longer.draws, fit.draws)
    assert_right(longer.draws, 40)


def test_a_fit_of_version_3_has_its_labels_and_extends():
    fit = jb.load(VERSION_2.with_name("fit-3.jaxbayes"))
    assert list(fit.summary()) == ["mu[north]", "mu[Zürich]", "rate", "half"]
    assert (fit.restarts, fit.reparameterization) == ([(25, 1, 3, 40.5)], "Set for the sample.")
    longer = chains.Call().extend(fit, 1600, derived=chains.half_the_rate)
    assert_begins_with(longer.draws | longer.derived, fit.draws | fit.derived)
    assert_right(longer.draws, 40)


def test_a_checkpoint_of_version_2_resumes(tmp_path):
    folder = shutil.copytree(VERSION_2 / "nuts_in_sampling", tmp_path / "run")
    fit = CHECKPOINTS["nuts_in_sampling"][0].sample(CHECKPOINT_DRAWS, folder)
    assert_begins_with(fit.draws, dict(np.load(VERSION_2 / "nuts_in_sampling.npz")))
    assert_right(fit.draws, 0)


@pytest.mark.parametrize("step", [20, 100])
def test_a_checkpoint_of_version_3_resumes_in_its_own_coordinates(step, tmp_path):
    stored = VERSION_2.with_name("checkpoint-3") / f"funnel_{step}"
    with mock.patch.object(driver, "find_hierarchy", side_effect=AssertionError):
        fit = chains.sample_funnel(shutil.copytree(stored, tmp_path / "run"))
    assert fit.reparameterization == "Warm-up rescaled effects by rate."
    assert_right(fit.draws, 0)
