import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxbayes as jb
from jaxbayes.models import bpmf
from jaxbayes.models.bpmf import fitting

KEY = jax.random.key(0)
GENERATOR = np.random.default_rng(0)
LEFT, RIGHT = GENERATOR.normal(size=(150, 3)), GENERATOR.normal(size=(80, 3))
TRUTH = 1000 + 100 * (LEFT[:, :1] + RIGHT[:, 0] + LEFT[:, 1:] @ RIGHT[:, 1:].T)
USER, ITEM = np.indices(TRUTH.shape).reshape(2, -1)
TABLE = pd.DataFrame(
    {"user": [f"u{u}" for u in USER], "item": -ITEM, "rating": GENERATOR.normal(TRUTH.ravel(), 30)}
)
KNOWN, SEEN = USER < 120, GENERATOR.random(len(USER)) < 0.4


def columns(rows):
    return [TABLE[name][rows] for name in TABLE]


def error_and_coverage(fit, users, items, ratings):
    prediction = fit.predict(users, items)
    low, high = prediction.interval(0.9)
    return np.sqrt(np.mean((prediction.mean - ratings) ** 2)), (
        (low < ratings) & (ratings < high)
    ).mean()


@pytest.fixture(scope="module")
def fit():
    return bpmf.fit(KEY, *columns(KNOWN & SEEN), rank=2, chains=2)


def test_planted_ratings_are_predicted_down_to_the_noise_with_honest_intervals(fit):
    error, coverage = error_and_coverage(fit, *columns(KNOWN & ~SEEN))
    assert error < 34 and 0.88 < coverage < 0.92
    assert fit.noise_std == pytest.approx(30, rel=0.05)


def test_folding_in_is_as_good_as_having_been_in_the_fit(fit):
    assert error_and_coverage(fit, *columns(~KNOWN & ~SEEN))[0] > 120
    wider = fit.fold_in(KEY, *columns(~KNOWN & SEEN))
    error, coverage = error_and_coverage(wider, *columns(~KNOWN & ~SEEN))
    assert error < 35 and 0.86 < coverage < 0.94
    assert (len(fit.users), len(wider.users)) == (120, 150)
    assert not set(wider.recommend("u149", 80).items) & set(TABLE.item[SEEN & (USER == 149)])
    with pytest.raises(ValueError, match="'u0' is already in the fit"):
        fit.fold_in(KEY, ["u0"], [0], [5])


@pytest.mark.parametrize("pair", [("new", 0), ("u0", 99), ("new", 99)])
def test_unseen_ids_match_simulation_from_the_population(fit, pair):
    generator, sides = np.random.default_rng(1), []
    for side, (name, id) in enumerate(zip(("users", "items"), pair, strict=True)):
        root = np.linalg.cholesky(np.linalg.inv(fit.draws["precisions"][:, :, side]))
        vectors = (root @ generator.normal(size=(400, 2, 160, 3, 1)))[..., 0]
        vectors += fit.draws["means"][:, :, side]
        known = getattr(fit, name).tolist()
        sides.append(fit.draws[name][:, :, known.index(id)] if id in known else vectors)
    users, items = sides
    mean = users[..., 0] + items[..., 0] + (users[..., 1:] * items[..., 1:]).sum(-1)
    ratings = fit.offset + fit.scale * generator.normal(mean, fit.draws["noise_precision"] ** -0.5)
    prediction = fit.predict(*pair)
    assert prediction.mean == pytest.approx(ratings.mean(), abs=4.5 * ratings.std() / 128_000**0.5)
    assert prediction.std == pytest.approx(ratings.std(), rel=0.015)


def test_recommendations_are_the_best_unrated_items(fit):
    unrated = ITEM[(USER == 3) & ~SEEN]
    found = fit.recommend("u3", 5)
    assert len(set(-found.items) & set(unrated[np.argsort(-TRUTH[3, unrated])[:5]])) >= 4
    np.testing.assert_allclose(found.mean, fit.predict("u3", found.items).mean)
    assert len(fit.recommend("u3", 999, include_rated=True).items) == 80
    assert fit.predict([], []).mean.shape == (0,)


def test_a_key_fixes_the_result_through_checkpoints_and_files(fit, tmp_path):
    again = bpmf.fit(KEY, *columns(KNOWN & SEEN), rank=2, chains=2, checkpoint=tmp_path / "run")
    again.save(tmp_path / "fit")
    loaded = jb.load(tmp_path / "fit")
    np.testing.assert_array_equal(loaded.predict("u1", fit.items), fit.predict("u1", fit.items))
    figure = loaded.plot(*columns(KNOWN & ~SEEN))
    assert "90% ones cover" in figure.axes[1].get_title()
    plt.close(figure)


def test_ratings_without_noise_or_without_spread_stay_finite():
    users, items, _ = columns(rows := KNOWN & SEEN)
    constant = bpmf.fit(KEY, users, items, np.ones(len(users)), rank=2, chains=2, warmup=100)
    np.testing.assert_allclose(constant.predict(users, items).mean, 1, atol=0.01)
    exact = bpmf.fit(KEY, users, items, TRUTH.ravel()[rows], rank=2, chains=2, warmup=100)
    np.testing.assert_allclose(exact.predict(users, items).mean, TRUTH.ravel()[rows], atol=1)


def test_float64(x64):
    fit = bpmf.fit(KEY, *columns(KNOWN & SEEN), rank=2)
    assert fit.draws["users"].dtype == np.float64
    assert error_and_coverage(fit, *columns(KNOWN & ~SEEN))[0] < 34


def test_a_noise_level_that_is_still_falling_is_a_problem():
    steady = np.random.default_rng(0).normal(10, 0.1, (1, 100))
    assert not list(fitting._problems(steady))
    assert [p.kind for p in fitting._problems(steady + np.linspace(0, 4, 100))] == ["unsettled"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], [1, 2], [3, np.nan]), r"ratings\[1\] is nan"),
        (([1, 2], [1, 2], [3, None]), "missing"),
        (([1, 2], [1, 2], [3, "good"]), "must be numbers"),
        (([1, 2], [1], [3, 4]), "one length"),
        (([], [], []), "no ratings"),
        (([1], [1], [3], 0), "rank"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        bpmf.fit(KEY, *arguments)


@pytest.mark.slow
def test_movielens(shared):
    table = pd.read_csv(shared / "ratings" / "ratings.csv")
    train, test = (table[table.split == name].iloc[:, :3].values.T for name in ("train", "test"))
    error, coverage = error_and_coverage(bpmf.fit(KEY, *train), *test)
    assert error <= 0.84 and 0.87 <= coverage <= 0.93
