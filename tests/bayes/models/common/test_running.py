from pathlib import Path

import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes.core import storage
from jaxbayes.models.common import labels, running

FORMATS = Path(__file__).parents[3] / "formats"


@pytest.mark.parametrize("sweeps", [1, 2, 7, 200, 1001])
@pytest.mark.parametrize("draw_bytes", [1, 2**40])
def test_a_plan_takes_exactly_the_sweeps_asked_for(sweeps, draw_bytes):
    plan = running.plan(sweeps, None, None, share=0.5, most=20, draw_bytes=draw_bytes)
    assert plan["warmup"] + plan["draws"] * plan["thin"] == sweeps
    assert plan["warmup"] >= sweeps // 2
    assert 1 <= plan["draws"] <= (20 if draw_bytes == 1 else 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0, None, None), "sweeps must"), ((9, 9, None), "warmup is 9"), ((9, 4, 6), "draws is 6")],
)
def test_impossible_plans_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        running.plan(*arguments, share=0.5, most=20, draw_bytes=1)


def test_alignment_undoes_shuffled_labels():
    generator = np.random.default_rng(0)
    truth = generator.dirichlet(np.full(5, 0.2), 40)
    shuffles = [generator.permutation(5) for _ in range(9)]
    draws = [truth[:, s] + generator.normal(0, 0.05, truth.shape) for s in shuffles]
    for shuffle, order in zip(shuffles, labels.align(draws.__getitem__, 9), strict=True):
        np.testing.assert_array_equal(shuffle[order], shuffles[-1])


def test_files_of_the_first_release_open():
    topics, ratings, groups = (
        jb.load(FORMATS / f"{k}-1.jaxbayes") for k in ("lda", "bpmf", "mmsb")
    )
    assert [sorted(words) for words in topics.top_words(2)] == [["cat", "dog"], ["bond", "stock"]]
    np.testing.assert_allclose(ratings.predict(["ann", "bo"], 7).mean, [5, 1], atol=0.2)
    assert groups.link_probability([("a", "b"), ("a", "z")]).round().tolist() == [1, 0]


@pytest.mark.parametrize("kind", ["lda", "bpmf", "mmsb"])
def test_truncated_foreign_and_newer_files_are_named_as_such(kind, tmp_path):
    path = tmp_path / "fit"
    path.write_bytes((FORMATS / f"{kind}-1.jaxbayes").read_bytes()[:-50])
    with pytest.raises(ValueError, match="truncated"):
        jb.load(path)
    storage.write(path, kind, 1, {"problems": []})
    with pytest.raises(ValueError, match="damaged"):
        jb.load(path)
    storage.write(path, kind, 2, {})
    with pytest.raises(ValueError, match="newer"):
        jb.load(path)
