import jax
import numpy as np
import pytest

from jaxcpc.information import mutual_information
from jaxcpc.loss import info_nce_with_metrics

KEY = jax.random.key(0)


def gaussians(nats, pairs, dimensions=4):
    """Pairs with that mutual information, and the correlation of each coordinate."""
    correlation = np.sqrt(1 - np.exp(-2 * nats / dimensions))
    x, noise = np.random.default_rng(0).normal(size=(2, pairs, dimensions))
    return x, correlation * x + np.sqrt(1 - correlation**2) * noise, correlation


def bound_with_the_true_ratio(nats, size):
    x, y, correlation = gaussians(nats, 8192)
    # log p(y | x) / p(y), less its terms in x alone, is an inner product.
    queries = np.column_stack([correlation * x, np.full(len(x), -(correlation**2) / 2)])
    keys = np.column_stack([y, (y**2).sum(axis=1)])
    batched = jax.jit(jax.vmap(info_nce_with_metrics, (0, 0, None, None)))
    _, metrics = jax.device_get(
        batched(queries.reshape(-1, size, 5), keys.reshape(-1, size, 5), None, 1 - correlation**2)
    )
    return float(np.mean(metrics.bound)), np.std(metrics.losses) / np.sqrt(len(x))


def test_the_bound_rises_to_the_mutual_information_from_below():
    bounds, errors = np.transpose([bound_with_the_true_ratio(2, size) for size in (4, 32, 2048)])
    assert (np.diff(bounds) > 0.1).all()
    # Four standard errors: a false alarm once in 15,000 seeds.
    assert (bounds[:2] < 2 - 4 * errors[:2]).all()
    assert bounds[2] == pytest.approx(2, abs=4 * errors[2])


def test_the_bound_saturates_at_log_n():
    assert np.log(32) - 0.01 < bound_with_the_true_ratio(12, 32)[0] <= np.log(32) + 1e-6


@pytest.mark.parametrize("nats", [0, 1.5])
def test_the_estimate_is_just_below_the_truth_in_any_units(nats):
    x, y, _ = gaussians(nats, 10_000)
    estimate = mutual_information(KEY, 1e6 + 1e-3 * x, 1e8 * y, batch_size=128)
    margin = 4 * estimate.standard_error
    assert 0.9 * nats - margin <= estimate.nats <= nats + margin


def test_an_estimate_at_its_ceiling_warns():
    x, y, _ = gaussians(20, 10_000)
    with pytest.warns(UserWarning, match="near its ceiling"):
        estimate = mutual_information(KEY, x, y, batch_size=128, steps=200)
    assert estimate.ceiling - 0.5 < estimate.nats <= estimate.ceiling == np.log(128)


def test_the_learned_score_is_the_density_ratio_of_a_discrete_joint():
    joint = np.array([[20, 3, 2, 5], [4, 6, 18, 2], [16, 12, 4, 8]]) / 100
    conditional = joint / joint.sum(axis=1, keepdims=True)
    ratio = np.log(conditional / joint.sum(axis=0))
    contexts = np.array(["a", "b", "c"])
    rows, columns = np.divmod(np.random.default_rng(0).choice(12, 50_000, p=joint.ravel()), 4)
    estimate = mutual_information(KEY, contexts[rows], columns, batch_size=128)
    assert estimate.nats == pytest.approx((joint * ratio).sum(), abs=4 * estimate.standard_error)

    rows, columns = np.divmod(np.arange(12), 4)
    learned = estimate.log_ratio(contexts[rows], columns).reshape(3, 4)
    # The rarest cell has 600 training pairs, so its logarithm has a standard error of 0.04.
    assert np.abs(learned - ratio).max() < 0.16
    assert np.ptp(learned - np.log(conditional), axis=1).min() > 0.4  # It is not p(y | x) itself.


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.ones(60), np.ones(70), "one row for each pair"),
        (np.ones(9), np.ones(9), "at least 50 pairs"),
        (np.ones(60), np.full(60, np.nan), "y holds missing"),
        ([None, *range(59)], np.ones(60), "x holds missing"),
    ],
)
def test_bad_pairs_are_refused(x, y, message):
    with pytest.raises(ValueError, match=message):
        mutual_information(KEY, x, y)
