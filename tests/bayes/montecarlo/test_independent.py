import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import cauchy, norm
from scipy import stats

import jaxbayes as jb

KEY = jax.random.key(0)
CAUCHY = jax.random.cauchy, cauchy.logpdf
BOUND = np.log(np.sqrt(2 * np.pi / np.e))  # the largest ratio of a normal to a Cauchy density


def test_rejection_returns_exactly_n_exact_draws():
    fit = jb.rejection(KEY, norm.logpdf, *CAUCHY, log_bound=BOUND, draws=50_001)
    assert fit.draws.shape == (1, 50_001) and fit.problems == []
    assert stats.kstest(fit.draws[0], "norm").pvalue > 1e-3
    assert fit.estimates["acceptance_rate"] == pytest.approx(np.exp(-BOUND), abs=0.007)
    assert abs(fit.estimates["log_evidence"]) < 4 * fit.estimates["log_evidence_error"]


def test_rejection_reports_an_envelope_that_is_too_low_and_the_bound_that_is_needed():
    with pytest.warns(jb.SamplingWarning, match=f"raise it above {BOUND:.4f}"):
        fit = jb.rejection(KEY, norm.logpdf, *CAUCHY, log_bound=BOUND - 0.01)
    assert fit.problems[0].kind == "envelope"


def test_hopeless_rejection_stops_early():
    with pytest.raises(RuntimeError, match=r"accepted 0 of \d{6} proposals"):
        jb.rejection(KEY, norm.logpdf, *CAUCHY, log_bound=50)


def shifted(x, data):
    return norm.logpdf(x, data) + 200


def test_importance_gives_moments_and_the_normaliser_with_honest_errors():
    scores = []
    for key in jax.random.split(KEY, 40):
        fit = jb.importance(key, shifted, *CAUCHY, data=1.0)
        mean = jb.expectation(jnp.square, fit)
        plain = jb.expectation(jnp.square, fit, normalize=False)
        scores.append(
            [
                (fit.estimates["log_evidence"] - 200) / fit.estimates["log_evidence_error"],
                (mean.mean - 2) / mean.standard_error,
                (plain.mean - 2 * np.exp(200)) / plain.standard_error,
            ]
        )
    # Of 40 right z-scores, the root mean square leaves this range once in 2,000 runs.
    np.testing.assert_allclose(np.sqrt(np.mean(np.square(scores), 0)), 1, atol=0.4)


def test_a_narrow_proposal_is_reported_and_a_perfect_one_is_not(tmp_path):
    with pytest.warns(jb.SamplingWarning, match="k̂"):
        fit = jb.importance(KEY, lambda x: norm.logpdf(x, 0, 10), jax.random.normal, norm.logpdf)
    assert fit.estimates["pareto_k"] > 0.7
    fit = jb.importance(KEY, norm.logpdf, jax.random.normal, norm.logpdf)
    assert fit.estimates["ess"] == pytest.approx(4000)
    fit.save(tmp_path / "fit")
    assert jb.load(tmp_path / "fit").estimates == fit.estimates


def test_resampling_follows_the_weights_and_the_supports():
    fit = jb.importance(KEY, norm.logpdf, *CAUCHY, supports=jb.positive)
    equal = jb.resample(KEY, fit)
    assert equal.log_weights is None and equal.draws.shape == (1, round(fit.estimates["ess"]))
    assert stats.kstest(equal.draws[0], "halfnorm").pvalue > 1e-3


@pytest.mark.parametrize(
    ("logdensity", "log_proposal", "message"),
    [
        (lambda x: jnp.ones(2) * x, norm.logpdf, "logdensity must return a scalar"),
        (norm.logpdf, jnp.log, "log_proposal is nan"),
        (lambda x: jnp.log(x - 100), norm.logpdf, "at all 4000 proposals"),
    ],
)
def test_bad_input_is_named(logdensity, log_proposal, message):
    with pytest.raises(ValueError, match=message):
        jb.importance(KEY, logdensity, jax.random.normal, log_proposal)


def test_derived_quantities_and_labels_follow_their_draws_through_resampling():
    fit = jb.importance(
        jax.random.key(0),
        lambda x: -(x**2) / 2,
        jax.random.cauchy,
        jax.scipy.stats.cauchy.logpdf,
        derived=lambda x: {"multiples": x * np.array([2, 3])},
        dims={"multiples": ["times"]},
        coords={"times": ["two", "three"]},
    )
    resampled = jb.resample(jax.random.key(1), fit, draws=100)
    np.testing.assert_allclose(resampled.derived["multiples"][..., 0], 2 * resampled.draws)
    assert "multiples[three]" in resampled.summary()
