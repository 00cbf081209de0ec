import jax
import numpy as np
import pytest
from scipy import stats

import jaxbayes as jb
from jaxbayes.models import bpmf
from jaxbayes.models.bpmf import rows, sweep

KEY = jax.random.key(0)
USERS, ITEMS = np.array([0, 0, 1, 1, 2]), np.array([0, 1, 0, 1, 1])


@pytest.mark.parametrize(
    ("draw", "rank"), [(rows.in_turn, 3), (rows.in_turn, 40), (rows.in_tiles, 3)]
)
def test_a_side_is_drawn_as_a_dense_float64_regression_would(draw, rank, monkeypatch):
    monkeypatch.setattr(rows, "_TILE", 1000)
    monkeypatch.setattr(rows, "_CACHE_BYTES", 5000)  # Rank 40 is prefetched, and rank 3 is not.
    generator, size = np.random.default_rng(0), rank + 1
    users = np.minimum(generator.geometric(0.05, 900), 69) * (generator.random(900) < 0.6)
    items, values = generator.integers(50, size=900), generator.normal(size=900)
    others, noise = generator.normal(size=(50, size)), generator.normal(size=(71, size))
    prior = np.c_[np.eye(size) + 0.3, generator.normal(size=size)]
    side = rows.arrange(users, items, values, (71, 50), 4)
    assert side.partners.size <= 900 + 3 * 71
    vectors, errors = jax.jit(draw)(side, others, prior, 2.0, noise)
    for user in range(71):
        mine = others[items[users == user]]
        features, targets = (
            np.c_[np.ones(len(mine)), mine[:, 1:]],
            values[users == user] - mine[:, 0],
        )
        precision = prior[:, :-1] + 2 * features.T @ features
        expected = np.linalg.solve(precision, prior[:, -1] + 2 * features.T @ targets)
        expected += np.linalg.solve(np.linalg.cholesky(precision).T, noise[user])
        np.testing.assert_allclose(vectors[user], expected, atol=2e-3)
        squares = ((targets - features @ expected) ** 2).sum()
        np.testing.assert_allclose(errors[user], squares, rtol=2e-3, atol=5e-3)


def fitted(position):
    users, items = position["users"][:, USERS], position["items"][:, ITEMS]
    return users[..., 0] + items[..., 0] + users[..., 1] * items[..., 1]


def from_the_model(size):
    generator = np.random.default_rng(0)

    def side(count):
        precision = stats.wishart(4, np.eye(2)).rvs(size, generator)
        root = np.linalg.cholesky(np.linalg.inv(precision)).swapaxes(1, 2)
        mean = generator.normal(size=(size, 1, 2)) / 2**0.5
        return (mean + generator.normal(size=(size, count, 2))) @ root

    position = {"users": side(3), "items": side(2)}
    position["noise_precision"] = generator.exponential(1 / sweep.NOISE_RATE, size)
    ratings = generator.normal(fitted(position), position["noise_precision"][:, None] ** -0.5)
    # Laying out the ratings' numbers shows where each one goes.
    layout = bpmf.prepare(KEY, USERS, ITEMS, np.arange(1, 6), rank=1)[0]
    padded = np.pad(ratings, ((0, 0), (1, 0)))
    data = jax.tree.map(
        lambda x: padded[:, x.astype(int)] if x.dtype.kind == "f" else np.array([x] * size), layout
    )
    return position, ratings, data


@pytest.mark.parametrize("planted", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gewekes_joint_test_passes_and_catches_a_wrong_wishart(
    run_each, largest_drift, monkeypatch, planted
):
    monkeypatch.setattr(sweep, "NOISE_RATE", 1.0)  # Noisy ratings let the chains move far.
    position, ratings, data = from_the_model(20_000)
    monkeypatch.setattr(sweep, "EXTRA_FREEDOM", 2 + planted)

    def statistics(p):
        sides = np.concatenate([p["users"], p["items"]], 1)
        residuals = (ratings - fitted(p)) ** 2 * p["noise_precision"][:, None]
        products = sides[:, 0] * sides[:, 1], sides[..., 0] * sides[..., 1]
        return list(map(np.tanh, (sides, sides**2, *products, residuals, p["noise_precision"])))

    after = run_each(bpmf.gibbs(), data, position, 8)
    assert (largest_drift(statistics(position), statistics(after)) > 4.5) == planted


def test_logdensity_satisfies_steins_identity_under_the_model(monkeypatch):
    """E[f′(x) + f(x) ∂ log p] = 0 for a bounded f, at 4.5 standard errors."""
    monkeypatch.setattr(sweep, "NOISE_RATE", 1.0)
    position, _, data = from_the_model(20_000)
    slopes = jax.jit(jax.vmap(jax.grad(bpmf.logdensity)))(position, data)
    for name, x in position.items():
        terms = 1 - np.tanh(x) ** 2 + np.tanh(x) * np.asarray(slopes[name])
        assert (abs(terms.mean(0)) < 4.5 * terms.std(0) / len(x) ** 0.5).all()


@pytest.mark.filterwarnings("ignore::jaxbayes.SamplingWarning")
def test_inside_gibbs_it_moves_only_its_block():
    ratings = np.array([1.0, -1, -1, 1, 0.5])
    data, start = bpmf.prepare(KEY, USERS, ITEMS, ratings, rank=1)
    known = jb.exact(lambda key, position: jax.numpy.float32(1e4))
    kernel = jb.gibbs({"noise_precision": known, ("users", "items"): bpmf.gibbs()})
    supports = {"noise_precision": jb.positive}
    fit = jb.sample(
        KEY,
        bpmf.logdensity,
        start,
        data=data,
        supports=supports,
        kernel=kernel,
        chains=1,
        draws=300,
    )
    assert (fit.draws["noise_precision"] == 1e4).all()
    residuals = fitted({name: value[0] for name, value in fit.draws.items()}) - ratings
    assert residuals.std() == pytest.approx(0.01, rel=0.15)


def test_no_array_of_all_rows_is_copied_for_each_row(largest_copy_in_native_loops):
    data, start = bpmf.prepare(KEY, np.arange(5000), np.arange(5000), np.ones(5000), rank=2)
    assert largest_copy_in_native_loops(bpmf.gibbs(), data, start) < 5000


def test_it_lowers_for_accelerators(lower_for):
    data, start = bpmf.prepare(KEY, USERS, ITEMS, np.ones(5))
    assert "dot_general" in lower_for(bpmf.gibbs(), data, start)
