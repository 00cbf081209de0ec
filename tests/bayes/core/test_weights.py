import numpy as np
import pytest
from scipy import special

from jaxbayes.core import weights


@pytest.mark.parametrize("count", [100, 1001, 4000])
def test_smoothing_matches_arviz(count):
    from arviz_stats.base import array_stats

    rng = np.random.default_rng(count)
    ratios = np.linspace(0.05, 1.5, 12)[:, None] * rng.exponential(size=(12, count))
    expected, shapes = array_stats.psislw(-ratios, r_eff=0.8)
    np.testing.assert_allclose(weights.pareto_smooth(ratios, 0.8), shapes, atol=1e-8)
    np.testing.assert_allclose(special.log_softmax(ratios, 1), expected, atol=1e-8)


def test_ties_are_harmless_unless_a_few_draws_hold_the_weight():
    equal, lonely = np.zeros(1000), np.where(np.arange(1000) < 3, 0, -np.inf)
    for log_weights, shape in ((equal, -np.inf), (lonely, np.inf)):
        smoothed, found = weights.smooth(log_weights)
        assert found == shape and np.array_equal(smoothed, log_weights)


@pytest.mark.parametrize("seed", range(20))
def test_systematic_resampling_is_within_one_of_each_share(seed):
    rng = np.random.default_rng(seed)
    log_weights = np.where(rng.random(30) < 0.3, -np.inf, rng.normal(0, 3, 30))
    counts = np.bincount(weights.systematic(rng, log_weights, 100), minlength=30)
    assert np.all(abs(counts - 100 * special.softmax(log_weights)) < 1)
