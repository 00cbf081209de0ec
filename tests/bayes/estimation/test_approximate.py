import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import jaxbayes as jb
from jaxbayes.estimation import approximate
from jaxbayes.estimation.gaussian import Gaussian

KEY = jax.random.key(0)
SD = np.array([1e-2, 1.0, 1e3])
CORRELATION = np.array([[1, 0.9, 0.5], [0.9, 1, 0.5], [0.5, 0.5, 1]])
MEAN = np.array([1.0, -5.0, 2e4])


def gaussian(x):
    z = (x - MEAN) / SD
    return -z @ np.linalg.inv(CORRELATION) @ z / 2


def skewed(x):
    return jnp.sum(stats.gamma.logpdf(x, 0.5))


def funnel(p):
    return stats.norm.logpdf(p["x"], 0, p["scale"]).sum() + stats.expon.logpdf(p["scale"])


@pytest.mark.parametrize("method", [jb.laplace, jb.variational, jb.pathfinder])
def test_a_gaussian_posterior_is_matched_exactly(method):
    labels = {"dims": {"params": "axis"}, "coords": {"axis": ["x", "y", "z"]}}
    fit = method(KEY, gaussian, np.zeros(3), derived=lambda x: {"last": x[2]}, **labels)
    assert fit.summary()["last"] == pytest.approx(fit.summary()["params[z]"])
    assert fit.problems == [] and fit.draws.shape == (1, 4000, 3)
    log_normaliser = np.linalg.slogdet(2 * np.pi * CORRELATION * np.outer(SD, SD))[1] / 2
    np.testing.assert_allclose(fit.stats["log_ratio"], log_normaliser, atol=0.05)
    # Four standard errors: a false alarm in 10,000.
    assert np.all(abs(fit.draws[0].mean(0, dtype=float) - MEAN) < 4 * SD / 4000**0.5)
    np.testing.assert_allclose(np.corrcoef(fit.draws[0].T), CORRELATION, atol=0.05)


def test_mean_field_finds_the_conditional_sd_and_says_that_it_is_too_small():
    with pytest.warns(jb.SamplingWarning, match="approximation is poor"):
        fit = jb.variational(KEY, gaussian, np.zeros(3), family="mean_field")
    conditional = SD / np.sqrt(np.diag(np.linalg.inv(CORRELATION)))
    np.testing.assert_allclose(fit.draws[0].std(0, dtype=float), conditional, rtol=0.06)


def test_laplace_keeps_the_jacobian_and_reports_a_skewed_posterior(tmp_path):
    with pytest.warns(jb.SamplingWarning, match="approximation is poor"):
        fit = jb.laplace(KEY, skewed, np.ones(2), supports=jb.positive)
    # log x has its mode at log(shape), with a variance of 1 / shape.
    assert np.log(fit.draws).mean() == pytest.approx(np.log(0.5), abs=0.07)
    assert np.log(fit.draws).var() == pytest.approx(2, rel=0.07)
    fit.save(tmp_path / "fit")
    assert jb.load(tmp_path / "fit").estimates == fit.estimates


def test_variational_reaches_the_best_gaussian_for_a_skewed_posterior():
    with pytest.warns(jb.SamplingWarning, match="approximation is poor"):
        fit = jb.variational(KEY, skewed, np.ones(2), supports=jb.positive)
    # Setting the ELBO's derivatives to zero gives N(log shape − 1 / (2 shape), 1 / shape).
    assert np.log(fit.draws).mean() == pytest.approx(np.log(0.5) - 1, abs=0.12)
    assert np.log(fit.draws).var() == pytest.approx(2, rel=0.15)
    assert [problem.kind for problem in fit.problems] == ["approximation"]


def test_without_a_mode_laplace_refuses_and_variational_goes_on():
    init, supports = {"x": np.ones(4), "scale": 1.0}, {"scale": jb.positive}
    with pytest.raises(ValueError, match=r'needs a mode.*"scale"'):
        jb.laplace(KEY, funnel, init, supports=supports)
    with pytest.warns(jb.SamplingWarning, match="approximation is poor"):
        fit = jb.variational(KEY, funnel, init, supports=supports)
    assert -3 < fit.estimates["elbo"] < 0


def test_a_discrete_parameter_is_refused_by_name():
    with pytest.raises(ValueError, match='"k" is discrete'):
        jb.laplace(KEY, lambda p: 0.0, {"k": 1}, supports={"k": jb.discrete})


def test_a_variational_stage_lowers_for_accelerators(accelerator):
    stage = jax.jit(lambda *args: approximate._stage(lambda x, _: gaussian(x), *args, None)[1])
    root = jnp.eye(3)
    args = Gaussian(jnp.zeros(3), root), root, jnp.zeros((5, 8, 3))
    assert accelerator.lower(stage, *args).platforms == (accelerator.platform,)
