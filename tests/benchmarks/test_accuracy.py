import numpy as np
import pytest

from benchmarks.bayes.sampling.accuracy import objection, summarise

TRUTH = {"a": {"mean": 3.0, "sd": 2.0}, "b": {"mean": 0.0, "sd": 1.0}}


def run(library="ours", reference=TRUTH, change=lambda draws: draws, seed=0):
    a, b = np.random.default_rng(seed).normal(size=(2, 4, 1000))
    return {"library": library} | summarise({"a": 3 + 2 * change(a), "b": b}, reference)


def test_exact_draws_pass():
    assert objection(run(), []) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda draws: draws + 0.25, "a mean is off"),
        (lambda draws: draws * 0.8, "an sd is off"),
        (lambda draws: draws + np.array([[0], [0], [0], [2]]), "R-hat"),
        (lambda draws: np.repeat(draws[:, :10], 100, axis=1), "ESS"),
    ],
)
def test_a_wrong_run_is_caught(change, message):
    assert message in objection(run(change=change), [])


def test_without_a_reference_only_other_libraries_vouch_for_a_run():
    wrong = [run("ours", None, lambda draws: draws + 0.3, seed) for seed in range(3)]
    peers = [
        run("numpyro", None, seed=3),
        run("stan", None, seed=4),
        {"library": "x", "failure": "!"},
    ]
    assert "a mean is off" in objection(wrong[0], wrong + peers)
    assert objection(run("ours", None), wrong + peers) is None


def test_a_peer_that_diverged_vouches_for_nothing():
    narrow = run("nutpie", None, lambda draws: draws * 0.7, 1)
    assert "an sd is off" in objection(run("ours", None), [narrow])
    assert objection(run("ours", None), [narrow | {"divergences": 134}]) is None
