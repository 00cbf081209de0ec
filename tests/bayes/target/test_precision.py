import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import multivariate_normal, norm, poisson

import jaxbayes as jb
from jaxbayes.core.compile import Program
from jaxbayes.target import prepare_data
from jaxbayes.target.checks import check_inputs
from jaxbayes.target.precision import check_rounding

KEY = jax.random.key(0)
NOISE = np.random.default_rng(0).normal(size=300)
TIMES = 1.7e9 + np.arange(300.0)


@pytest.mark.parametrize(
    "column",
    [
        TIMES,
        1.7e9 + NOISE,
        1.7e9 + 20 * np.arange(200_000.0),
        48.8566 + 1e-5 * NOISE,
        np.where(NOISE > 1, np.nan, TIMES)[::-1],
        np.stack([NOISE, TIMES], 1),
        TIMES.astype(np.float32),
    ],
    ids=["seconds", "erased whole", "only steps", "latitude", "missing", "matrix", "already"],
)
def test_a_column_that_float32_erases_is_named(column):
    with pytest.warns(jb.SamplingWarning, match=r'"t" in data are near .*jax_enable_x64'):
        prepare_data({"t": column, "y": NOISE}, allow_nan=True)
    with jax.enable_x64(True):
        prepare_data({"t": column}, allow_nan=True)


def test_columns_that_float32_holds_well_enough_pass():
    shares = np.random.default_rng(0).dirichlet(np.ones(7), 50)
    columns = [1e12 * np.exp(NOISE), 2000 + np.arange(9000) / 365, 1.7e9 + 86400 * np.arange(300.0)]
    columns += [np.full(9, 1.7e9 + 1), shares.sum(1), shares.astype("f4").sum(1), 1e-9 * NOISE]
    prepare_data([*columns, np.linspace(0, 1, 10**6), np.zeros((0, 3)), 2**20 + np.arange(9.0)])


def test_closed_over_and_integer_times_are_seen_where_they_become_floats():
    whole = TIMES.astype(np.int32)
    with pytest.warns(jb.SamplingWarning, match="closed-over array of shape"):
        check_inputs(lambda b, _: b * TIMES, 1.0, None)
    with pytest.warns(jb.SamplingWarning, match="values of data are near"):
        check_inputs(lambda b, t: b * t, 1.0, whole)
    check_inputs(lambda b, t: b * (t - t[0]), 1.0, whole)


def test_the_warning_heads_the_problems_of_the_result():
    with pytest.warns(jb.SamplingWarning, match="float32") as seen:
        fit = jb.laplace(KEY, lambda m, t: norm.logpdf(t - t[0], m, 90).sum(), 0.0, data=TIMES)
    assert fit.problems[0].kind == "precision" and len(seen) == len(fit.problems)


GRID = np.linspace(0, 5, 12)
COUNTS = np.random.default_rng(0).poisson(np.exp(17), 30)


def process(length):
    covariance = jnp.exp(-(np.subtract.outer(GRID, GRID) ** 2) / 2 / length**2) + 1e-10 * np.eye(12)
    return multivariate_normal.logpdf(np.sin(GRID), jnp.zeros(12), covariance)


@pytest.mark.parametrize(
    ("logdensity", "rough", "smooth"),
    [
        (lambda b: poisson.logpmf(COUNTS, jnp.exp(b)).sum(), [17, 17.00002], [1, 2]),
        (process, [1.17, 1.2], [0.4, 0.5]),
    ],
    ids=["large counts", "jitter"],
)
def test_rounding_is_blamed_only_where_the_chains_feel_it(logdensity, rough, smooth):
    assert not check_rounding(program := Program(logdensity), np.float32(smooth), True)
    with pytest.warns(jb.SamplingWarning, match="jax_enable_x64"):
        assert check_rounding(program, np.float32(rough), True)


@pytest.mark.parametrize(
    "problem",
    [
        (lambda t: norm.logpdf(t, 2460000.37, 0.01), 2460000.4),
        (lambda p: -0.9 * (jnp.log(p) + jnp.log1p(-p)), 0.5, jb.unit_interval),
    ],
    ids=["Julian date", "Beta(0.1, 0.1)"],
)
def test_the_first_warning_of_a_run_that_float32_defeats_names_the_cure(problem):
    with warnings.catch_warnings(record=True, action="always") as seen:
        fit = jb.sample(KEY, *problem, warmup=150, draws=500)
    assert fit.problems[0].kind == "precision" and "jax_enable_x64" in str(seen[0].message)


def test_a_start_that_a_lost_jitter_spoils_names_the_cure():
    with pytest.raises(ValueError, match=r"nan at init.*jax_enable_x64"):
        jb.sample(KEY, process, 3.0, jb.positive)


def test_a_frame_used_as_a_matrix_gets_its_own_hint():
    data = prepare_data({"x": pd.DataFrame({"a": NOISE})})
    for use in (lambda x, b: x @ b, jnp.dot, lambda x, b: x.T * b, lambda x, b: x[:, 0] * b):
        with pytest.raises((TypeError, AttributeError, KeyError), match=r"frame.to_numpy\(\)"):
            check_inputs(lambda b, d, use=use: use(d["x"], b), np.zeros(1), data)


@pytest.mark.parametrize(
    "arguments",
    [
        ({"\x1b[31m": np.nan},),
        ({"\x1b[31m": [-1.0, 1.0]}, jb.positive),
        ({"\x1b[31m": "text"},),
        ({"\x1b[31m": 1.0}, {"\x1b[32m": jb.positive}),
    ],
)
def test_control_characters_in_a_name_do_not_reach_an_error(arguments):
    with pytest.raises((TypeError, ValueError), match=r"\\x1b\[31m") as error:
        jb.sample(KEY, lambda p: 0.0, *arguments)
    assert str(error.value).isprintable()


def test_data_may_hold_a_key():
    def logdensity(mu, data):
        return -((mu - jax.random.normal(data["key"])) ** 2)

    estimate = jb.map_estimate(logdensity, 0.0, data={"key": KEY})
    assert estimate.params == pytest.approx(float(jax.random.normal(KEY)), abs=0.02)
