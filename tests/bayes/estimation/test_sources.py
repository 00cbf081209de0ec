"""Whatever takes a fit tells its parameters from the other values that `keep` stored."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import stats

import jaxbayes as jb
from tests.formats import chains, copies

KEY, Y = jax.random.key(0), np.sin(np.arange(30.0)) + 1
# The prior reads every leaf that it is given, so a stray one would change the answer.
MODEL = jb.Model(
    lambda p: sum(norm.logpdf(leaf) for leaf in jax.tree.leaves(p)),
    lambda p, y: norm.logpdf(y, p["b"]),
)
EXACT = stats.multivariate_normal(np.zeros(30), np.eye(30) + 1).logpdf(Y)


def sample(keep):
    return jb.sample(KEY, MODEL, {"b": 0.0}, data=Y, keep=keep)


@pytest.mark.parametrize(
    "keep",
    [
        lambda p: {"b": jnp.array(p["b"]), "odds": jnp.exp(p["b"])},
        lambda p: {"slope": p["b"], "b": 2 * p["b"]},
    ],
)
def test_evidence_and_predictions_use_the_parameters_alone(keep, tmp_path):
    sample(keep).save(tmp_path / "fit")
    result = jb.evidence(KEY, MODEL, jb.load(tmp_path / "fit"), data=Y)
    assert result.log_value == pytest.approx(EXACT, abs=0.02)
    expected = stats.norm.logpdf(3.0, Y.sum() / 31, np.sqrt(32 / 31))
    new = jb.log_predictive(MODEL, jb.load(tmp_path / "fit"), [3.0])
    assert new[0] == pytest.approx(expected, abs=0.05)


def test_a_parameter_that_keep_changed_is_not_taken_for_itself():
    fit = sample(lambda p: {"b": abs(p["b"])})
    with pytest.raises(ValueError, match='keep= dropped or changed "b"'):
        jb.evidence(KEY, MODEL, fit, data=Y)
    with pytest.raises(ValueError, match="loo needs the draws of every parameter"):
        jb.loo(MODEL, fit, data=Y)
    with pytest.warns(jb.SamplingWarning, match='under the name of the parameter "b"'):
        jb.predict(lambda p: p["b"], fit)


def test_evidence_objects_to_draws_that_the_density_never_reads():
    b = np.random.default_rng(0).normal(Y.sum() / 31, 31**-0.5, (4, 200))
    with pytest.warns(jb.SamplingWarning, match='never reads "odds"'):
        jb.evidence(KEY, lambda p: MODEL({"b": p["b"]}, Y), jb.Fit({"b": b, "odds": np.exp(b)}))


def test_the_parameters_of_the_first_releases_fits_are_known():
    def load(name):
        return jb.load(copies.RELEASE / "fits" / f"{name}.jaxbayes")

    missing = {name: load(name)._parameters().missing for name in chains.FITS}
    assert {name: x for name, x in missing.items() if x} == {
        "keep_names": ["mu"],
        "keep_function": ["rate"],
    }
    fit = load("keep_function")
    fit.draws["rate"] = fit.draws["twice"]
    assert fit._parameters().missing == ["rate"]
    fit.draws["rate"] = fit.draws["twice"] / 2
    assert fit._parameters().supports["rate"] == jb.positive
    assert list(fit._parameters().draws) == ["mu", "rate"]
