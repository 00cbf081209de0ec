import jax
import numpy as np
import pytest

import jaxcpc
from examples import likelihood_free


def errors():
    """Of the learnt means, in exact sds, and of the learnt sds, as a share."""
    draws = likelihood_free.learn_posterior(jax.random.key(1), steps=6000).draws.reshape(-1, 2)
    grid, shares = likelihood_free.exact_posterior()
    mean = np.sum(grid * shares, (1, 2))
    sd = np.sqrt(np.sum(grid**2 * shares, (1, 2)) - mean**2)
    return np.concatenate([abs(draws.mean(0) - mean) / sd, abs(draws.std(0) / sd - 1)])


@pytest.mark.slow
def test_the_learnt_posterior_matches_the_exact_one():
    assert errors().max() < 0.15


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxbayes.SamplingWarning")
def test_contrasting_the_data_instead_bends_the_posterior(monkeypatch):
    info_nce = jaxcpc.info_nce
    monkeypatch.setattr(jaxcpc, "info_nce", lambda queries, keys: info_nce(keys, queries))
    assert errors().max() > 0.3
