"""What the first release saved of a NumPyro model, which had another start and no data then."""

import shutil

import jax
import numpy as np
import pytest

import jaxbayes as jb
from tests.formats import copies, numpyro_runs

FOLDER = copies.RELEASE / "numpyro"
pytestmark = pytest.mark.filterwarnings("ignore::jaxbayes.SamplingWarning")


@pytest.fixture(autouse=True)
def numpyro_broadcasts():
    with jax.numpy_rank_promotion("allow"):
        yield


def test_its_fit_continues_and_gains_the_sites_own_names():
    old = jb.load(FOLDER / "fit.jaxbayes")
    new = jb.extend(old, jb.from_numpyro(numpyro_runs.model, numpyro_runs.Y).logdensity, draws=5)
    for name, draws in old.draws.items():
        np.testing.assert_array_equal(new.draws[name][:, :20], draws)
    share = 1 / (1 + np.exp(-new.draws["below_unconstrained"]))
    np.testing.assert_allclose(new.draws["below"], share * new.draws["top"], 1e-5)
    assert new.derived["mean"].shape == (2, 25, 3)


def test_its_checkpoint_resumes_for_the_same_arguments_only(tmp_path):
    folder = copies.reverse_chains(shutil.copytree(FOLDER / "checkpoint", tmp_path / "run"))
    old = jb.load(FOLDER / "fit.jaxbayes")
    np.testing.assert_array_equal(numpyro_runs.sample(folder).draws["top"], old.draws["top"][::-1])
    with pytest.raises(ValueError, match="another logdensity"):
        numpyro_runs.sample(folder, numpyro_runs.Y + 1)
