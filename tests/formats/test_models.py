"""The checkpoints that release 0.1.0 wrote from the models and the networks continue."""

import numpy as np
import pytest

from tests.formats import copies, models

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::jaxbayes.SamplingWarning")]
WORD_SHARES = models.COUNTS / models.COUNTS.sum(1, keepdims=True)
TRUTH = {
    "lda": (WORD_SHARES, 0.01),
    "bpmf": (models.TASTES, 0.15),
    "mmsb": (np.where(models.SAME_TEAM, 6 / 7, 1 / 31), 0.2),
    "nn": (models.CURVE, 0.15),
}
"""What each model's data were made from, and the root mean square error that their noise allows."""
DETERMINISTIC = ("nn_map", "nn_ensemble", "nn_laplace")


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


@pytest.mark.parametrize("name", models.CHECKPOINTS)
def test_a_checkpoint_resumes(name, tmp_path):
    (fit, stage, _), release = models.CHECKPOINTS[name], copies.recorded(f"checkpoints/{name}")
    result = fit(copies.checkpoint(name, tmp_path / "run"))
    chains, first = release["draws"].shape[:2]
    assert result["draws"].shape[1] > first
    np.testing.assert_allclose(result["draws"][:, :first], release["draws"], rtol=1e-6)

    # The release ran the same call to its end. Only a random method may take another path there.
    distance = rms(result["prediction"] - release["prediction"])
    if name.startswith(DETERMINISTIC):
        assert distance < 1e-3
    else:
        truth, allowed = TRUTH[name.partition("_")[0]]
        assert rms(result["prediction"] - truth) < allowed
        assert distance < allowed / 2
    if "std" in release:
        assert result["std"].mean() == pytest.approx(release["std"].mean(), rel=0.2)

    folder = copies.checkpoint(name, tmp_path / "changed")
    if chains > 1:
        copies.reverse_chains(folder / stage)
    else:  # An optimiser's first array is its position.
        copies.rewrite(folder / stage, lambda number, array: array if number else array / 2)
    other = fit(folder)
    np.testing.assert_allclose(other["draws"][::-1, :first], release["draws"], rtol=1e-6)
    assert not np.array_equal(other["draws"][:, first:], result["draws"][:, first:])
