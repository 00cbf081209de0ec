"""The CPC runs that release 0.1.0 wrote open, embed as they did, and train on."""

import shutil

import numpy as np
import pandas as pd
import pytest

import jaxcpc
from tests.formats.copies import RELEASE, recorded
from tests.formats.runs import KINDS, SETTINGS, STOPPED_AT, command

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::jaxcpc.TrainingWarning")]


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def run(kind, tmp_path):
    return shutil.copytree(RELEASE / "runs" / kind, tmp_path / "run")


def assert_close(found, wanted, tolerance):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * abs(wanted).max())


def test_a_run_gives_the_embeddings_that_it_gave(kind, run, tmp_path):
    command("embed", run, RELEASE / "data" / kind, "--out", tmp_path / "features.npz")
    stored = recorded(f"embeddings/{kind}")
    with np.load(tmp_path / "features.npz") as written:
        assert_close(written["features"], stored["features"], 1e-4)
        for name in "names", "damaged":
            np.testing.assert_array_equal(written[name], stored[name])


@pytest.mark.parametrize(
    "kind", [k if k == "text" else pytest.param(k, marks=pytest.mark.slow) for k in KINDS]
)
def test_a_stopped_run_ends_as_the_release_would_have_ended_it(kind, run):
    """The stored weights are pruned and the command's are not, so a new start would end far off."""
    before, data = pd.read_csv(run / "log.csv"), RELEASE / "data" / kind
    assert before.step.max() == STOPPED_AT
    options = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    command("train", kind, data, "--out", run, *options)

    log, whole = pd.read_csv(run / "log.csv"), recorded(f"runs/{kind}")
    pd.testing.assert_frame_equal(log.loc[before.index, before.columns], before)
    assert log.step.max() == SETTINGS["steps"]
    assert_close(log.loss, whole["losses"], 1e-3)
    assert_close(jaxcpc.embed(jaxcpc.load(run), data).features, whole["features"], 1e-2)
