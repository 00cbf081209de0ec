"""Summing out discrete sites, against sums by hand."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import special
from scipy.stats import norm

import jaxbayes as jb

KEY, Y = jax.random.key(0), np.array([[0.3, 2.2, 1.9], [-0.4, 0.1, 1.0]])
LOG_SHARES = np.log([0.7, 0.3])


def switch():
    return sample("z", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})


def parts(converted, params):
    model = converted.logdensity
    function = jax.jit(lambda p: (model.log_prior(p), model.log_likelihood(p, None), model(p)))
    return jax.device_get(function(params))


def test_the_likelihood_has_a_term_for_each_independent_group():
    def model(y):
        mu = deterministic("double", 2 * sample("mu", dist.Normal())) / 2
        with plate("group", 2, dim=-2):
            centre = deterministic("centre", mu * switch())
            x = sample("x", dist.Normal(centre, 1))
            with plate("row", 3, dim=-1):
                sample("y", dist.Normal(x + centre, 1), obs=y)

    converted, x = jb.from_numpyro(model, Y), np.array([[0.5], [-0.5]])
    assert set(converted.init) == {"mu", "x"}
    assert set(jax.eval_shape(converted.logdensity.derived, converted.init, None)) == {"double"}
    latent = LOG_SHARES + norm.logpdf(x, [0, 1.5])
    joint = latent + norm.logpdf(Y[..., None], x[..., None] + [0, 1.5]).sum(1)
    latent, joint = special.logsumexp([latent, joint], 2)
    prior, likelihood, total = parts(converted, {"mu": 1.5, "x": x})
    assert prior == pytest.approx(norm.logpdf(1.5) + latent.sum(), 1e-5)
    np.testing.assert_allclose(likelihood, joint - latent, 1e-5)
    assert total == pytest.approx(prior + likelihood.sum(), 1e-5)


@pytest.mark.slow
def test_a_markov_chain_in_a_loop_is_summed_over_all_paths():
    moves = np.array([[0.9, 0.1], [0.4, 0.6]])

    def model(y):
        top = sample("top", dist.Exponential())
        mu = sample("mu", dist.Uniform(0, top))

        def step(last, observed):
            z = sample(
                "z", dist.Categorical(jnp.array(moves)[last]), infer={"enumerate": "parallel"}
            )
            sample("y", dist.Normal(mu * z, 1), obs=observed)
            return z, None

        scan(step, 0, y)

    converted, paths = (
        jb.from_numpyro(model, Y[0]),
        np.array([*itertools.product([0, 1], repeat=3)]),
    )
    terms = np.log(moves[np.pad(paths, ((0, 0), (1, 0)))[:, :-1], paths]) + norm.logpdf(
        Y[0], 2 * paths
    )
    prior, likelihood, total = parts(converted, {"top": 8.0, "mu_unconstrained": -np.log(3)})
    assert prior == pytest.approx(-8 + np.log(1 / 4 * 3 / 4), 1e-5)
    assert likelihood[0] == pytest.approx(special.logsumexp(terms.sum(1)), 1e-5)
    assert total == pytest.approx(prior + likelihood[0], 1e-5)


@pytest.mark.slow
def test_a_switch_that_all_rows_share_is_drawn_from_its_posterior_and_bars_loo():
    def model(y):
        mean = sample("mu", dist.Normal()) * switch()
        with plate("row", len(y)):
            sample("y", dist.Normal(mean, 1), obs=y)

    converted, fit = jb.from_numpyro(model, Y[0]), jb.Fit({"mu": np.ones((1, 4000), "f")})
    share = special.softmax(LOG_SHARES + norm.logpdf(Y[0, :, None], [0, 1]).sum(0))[1]
    assert jb.simulate(KEY, *converted, fit)["y"].mean() == pytest.approx(share, abs=0.06)
    with pytest.raises(ValueError, match='all share "z", which is summed out'):
        jb.loo(*converted, fit)


def test_an_axis_outside_every_plate_is_refused():
    def model():
        sample("y", dist.Normal(sample("mu", dist.Normal()) * switch(), 1), obs=Y[:, 0])

    with pytest.raises(ValueError, match="plate"):
        jb.from_numpyro(model)
