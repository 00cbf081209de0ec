import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse
from sklearn.metrics import normalized_mutual_info_score, roc_auc_score

import jaxbayes as jb
from jaxbayes.models import mmsb
from jaxbayes.models.mmsb import fitting
from jaxbayes.models.mmsb.network import index_pairs

KEY = jax.random.key(0)
GENERATOR = np.random.default_rng(0)
SHARES = GENERATOR.dirichlet(np.full(3, 0.15), 150)
BLOCKS = np.array([[0.02, 0.4, 0.02], [0.02, 0.02, 0.4], [0.4, 0.02, 0.02]])
CHANCES = SHARES @ BLOCKS @ SHARES.T * (1 - np.eye(150))
EDGES = np.argwhere(GENERATOR.random((150, 150)) < CHANCES)
HIDDEN = np.argwhere(GENERATOR.random((150, 150)) < 0.3)
OPTIONS = {"num_groups": 3, "directed": True, "held_out": HIDDEN, "sweeps": 300, "alpha": 0.15}


@pytest.fixture(scope="module")
def fit():
    return mmsb.fit(KEY, EDGES, chains=2, **OPTIONS)


def test_a_planted_cycle_of_groups_is_recovered_with_a_third_of_pairs_hidden(fit):
    order = optimize.linear_sum_assignment(SHARES.T @ fit.memberships, maximize=True)[1]
    error = fit.memberships[:, order] - SHARES
    assert abs(error).mean() < 0.07
    assert (abs(error) < 3 * fit.memberships_std[:, order] + 0.02).mean() > 0.95
    np.testing.assert_allclose(fit.blocks[np.ix_(order, order)], BLOCKS, atol=0.05)
    assert fit.blocks_std.min() > 0 and fit.blocks_std.max() < 0.05
    found, truth = fit.link_probability(HIDDEN), CHANCES[tuple(HIDDEN.T)]
    assert found.mean() == pytest.approx(truth.mean(), rel=0.06)
    assert 0.5 < (found - truth).std() / fit.link_probability_std(HIDDEN).mean() < 2
    assert fit.agreement.min() > 0.98


def test_whether_a_hidden_pair_is_linked_changes_nothing(fit, tmp_path):
    edges = np.concatenate([HIDDEN, EDGES[::-1], EDGES])
    mmsb.fit(KEY, edges, chains=2, checkpoint=tmp_path / "run", **OPTIONS).save(tmp_path / "fit")
    loaded = jb.load(tmp_path / "fit")
    np.testing.assert_array_equal(loaded.link_probability(HIDDEN), fit.link_probability(HIDDEN))


def test_unseen_nodes_and_self_links(fit):
    chances = fit.link_probability([(0, 0), (0, 999), (998, 999)])
    assert chances[0] == 0
    np.testing.assert_allclose(chances[1:], CHANCES.mean(), rtol=0.5)
    assert fit.link_probability([]).shape == (0,)


def test_ids_self_links_repeats_and_isolated_nodes():
    edges = pd.DataFrame({"a": ["x", 7, "x", "loop", 7], "b": [7, "x", 7, "loop", "y"]})
    names, links, hidden = index_pairs(edges, {("y", 7)}, ["alone"], directed=False)
    assert names.tolist() == [7, "alone", "loop", "x", "y"]
    assert (links.tolist(), hidden.tolist()) == ([[0, 3]], [[0, 4]])
    assert index_pairs(edges, {("y", 7)}, None, directed=True)[1].tolist() == [
        [0, 2],
        [0, 3],
        [2, 0],
    ]


def test_switched_labels_are_undone_in_memberships_and_blocks_alike():
    orders = [[[0, 1, 2], [2, 0, 1]], [[1, 0, 2], [2, 1, 0]]]
    blocks = np.arange(9.0).reshape(3, 3)
    shares = np.array([[SHARES[:, order] for order in chain] for chain in orders])
    switched = np.array([[blocks[np.ix_(order, order)] for order in chain] for chain in orders])
    np.testing.assert_allclose(fitting._relabel(shares, switched, 1), 1)
    by_size = np.argsort(-SHARES.sum(0))
    assert (shares == SHARES[:, by_size]).all()
    assert (switched == blocks[np.ix_(by_size, by_size)]).all()


@pytest.mark.parametrize(
    "options", [{"num_groups": 1}, pytest.param({"num_groups": 200}, marks=pytest.mark.slow)]
)
def test_one_link_and_any_number_of_groups(options, tmp_path, x64):
    fit = mmsb.fit(KEY, [("$\\a$", "b")], sweeps=12, **options)
    np.testing.assert_allclose(fit.memberships.sum(1), 1)
    assert 0 < fit.link_probability([("b", "$\\a$")]) <= 1
    figure = fit.plot()
    figure.savefig(tmp_path / "links.png")  # It would fail if an id were read as mathematics.
    plt.close(figure)


def test_a_likelihood_that_is_still_rising_is_a_problem():
    steady = np.random.default_rng(0).normal(-1000, 5, (1, 100))
    assert not list(fitting._problems(steady))
    assert [p.kind for p in fitting._problems(steady + np.arange(100))] == ["unsettled"]


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        (EDGES, {"num_groups": 0}, "num_groups"),
        (EDGES, {"alpha": -1}, "alpha must be from"),
        (EDGES, {"link": "logit"}, "link must be"),
        (EDGES, {"link": "bernoulli", "degree_corrected": True}, 'need link="poisson"'),
        (np.c_[:7000, 1:7001], {"link": "bernoulli"}, "at most 6000"),
        (EDGES, {"held_out": [("0", "1")]}, "knows that id as 0"),
        (EDGES.T, {}, "one row of two ids"),
        ([(1, 2), (3,)], {}, "edges"),
        ([(1, None)], {}, r"edges\[0\]\[1\] is None"),
        (sparse.eye_array(3), {}, "nonzero"),
        ("edges.csv", {}, "read_edges"),
        ([(1, 1)], {}, "no link"),
        ([], {}, "no link"),
    ],
)
def test_bad_input_is_refused(edges, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mmsb.fit(KEY, edges, **options)


def groups_found(shared, name, **options):
    fit = mmsb.fit(KEY, mmsb.read_edges(shared / "networks" / f"{name}.edges.csv"), **options)
    known = pd.read_csv(shared / "networks" / f"{name}.nodes.csv").group.to_numpy()
    return known[fit.nodes], fit.memberships.argmax(1)


def misplaced(known, found):
    table = pd.crosstab(known, found).to_numpy()
    return len(known) - table[optimize.linear_sum_assignment(table, maximize=True)].sum()


@pytest.mark.slow
def test_the_original_model_finds_sampsons_factions(shared):
    found = groups_found(shared, "sampson", num_groups=3, directed=True, link="bernoulli")
    assert misplaced(*found) <= 1


@pytest.mark.slow
def test_football_and_political_blogs(shared):
    assert normalized_mutual_info_score(*groups_found(shared, "football", num_groups=12)) >= 0.88
    assert misplaced(*groups_found(shared, "polblogs", num_groups=2, sweeps=300)) <= 0.07 * 1222
    table = pd.read_csv(shared / "networks" / "polblogs.edges.csv")
    edges = table[["source", "target"]].to_numpy()
    absent = mmsb.read_edges(shared / "networks" / "polblogs.test_nonlinks.csv")
    hidden = np.concatenate([edges[table.split == "test"], absent])
    chances = mmsb.fit(KEY, edges, held_out=hidden, sweeps=300).link_probability(hidden)
    assert roc_auc_score(np.arange(len(hidden)) < len(absent), chances) >= 0.92
