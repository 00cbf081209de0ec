"""Files that version 1 of each format wrote. They are never rewritten, and must always open."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxbayes as jb

FORMATS = Path(__file__).parents[2] / "formats"
INIT, SUPPORTS = {"mu": [0, 0], "share": 0.5}, {"share": jb.interval(0, 2)}
pytestmark = pytest.mark.filterwarnings("ignore::jaxbayes.SamplingWarning")


def logdensity(p, y):
    return -((y - p["mu"]) ** 2).sum() / 2 - p["share"]


def run(checkpoint):
    options = {"data": [1.0, 5.0], "chains": 2, "draws": 40, "checkpoint": checkpoint}
    return jb.sample(jax.random.key(0), logdensity, INIT, SUPPORTS, **options)


def test_a_version_1_fit_opens_and_extends():
    fit = jb.load(FORMATS / "fit-1.jaxbayes")
    assert fit.draws["mu"].shape == (2, 40, 2)
    assert fit.supports["share"] == SUPPORTS["share"]
    assert "ess_bulk" in {problem.kind for problem in fit.problems}
    longer = jb.extend(fit, logdensity, data=[1.0, 5.0], draws=1000)
    np.testing.assert_array_equal(longer.draws["mu"][:, :40], fit.draws["mu"])
    assert longer.draws["mu"].mean((0, 1)) == pytest.approx([1, 5], abs=0.15)


def test_a_version_1_checkpoint_resumes(tmp_path):
    folder = shutil.copytree(FORMATS / "checkpoint-1", tmp_path / "run")
    saved = jb.load(FORMATS / "fit-1.jaxbayes")
    np.testing.assert_array_equal(run(folder).draws["mu"], saved.draws["mu"])
    max(folder.glob("state-*")).unlink()  # The state before it is from the middle of warm-up.
    assert run(folder).draws["mu"].mean((0, 1)) == pytest.approx([1, 5], abs=0.6)
