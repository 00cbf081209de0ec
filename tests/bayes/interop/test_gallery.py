"""Whole posteriors, against NumPyro's own NUTS on the same model."""

import warnings

import jax
import numpy as np
import pytest
from numpyro.infer import MCMC, NUTS

import jaxbayes as jb
from tests.bayes.interop import gallery


def below(draws, limits):
    """Shares below a quantile have a Monte Carlo error however heavy the tails are."""
    return jb.Fit({name: 1.0 * (draws[name] < limit) for name, limit in limits.items()}).summary()


@pytest.mark.slow
@pytest.mark.parametrize("example", gallery.ALL)
def test_the_posterior_is_that_of_numpyros_sampler(example):
    """To 5 Monte Carlo errors: all 1,500 comparisons pass together 999 times in 1,000."""
    model, data = example(np.random.default_rng(0))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fit = jb.sample(jax.random.key(0), *jb.from_numpyro(model, **data))
        run = MCMC(NUTS(model), num_warmup=500, num_samples=4000, progress_bar=False)
        run.run(jax.random.key(0), **data)
    assert not [problem for problem in fit.problems if problem.kind != "divergences"]
    ours, theirs = fit.draws | (fit.derived or {}), jax.device_get(run.get_samples(True))
    assert {name.removesuffix("_unconstrained") for name in ours} == set(theirs)
    for level in (0.15, 0.5, 0.85):
        limits = {name: np.quantile(draws, level, (0, 1)) for name, draws in theirs.items()}
        for (name, a), b in zip(
            below(ours, limits).items(), below(theirs, limits).values(), strict=True
        ):
            error = np.hypot(*np.nan_to_num([a["mcse"], b["mcse"]]))
            assert abs(a["mean"] - b["mean"]) <= 5 * error, (name, level)
