"""Posteriors from naive starts, against exact answers and against posteriordb's reference draws.

The exact ones need no data, so a bare clone checks accuracy too.
"""

import jax
import pytest

import jaxbayes as jb
from benchmarks.bayes import exact, posteriors

pytestmark = pytest.mark.filterwarnings("ignore::jaxbayes.SamplingWarning")
MANY_CHAINS = {"kernel": jb.hmc(), "chains": 256, "draws": 40}


def check(posterior, sample=jb.sample, **options):
    arguments = (posterior.logdensity, posterior.init, posterior.supports)
    options |= {"data": posterior.data, "devices": jax.devices()[:1]}
    fit = sample(jax.random.key(0), *arguments, **options)
    mean_error, sd_error = posteriors.errors(posterior, fit.draws)
    assert mean_error < 0.15, "a mean is wrong"
    assert sd_error < 0.15
    assert min(row["ess_bulk"] for row in fit.summary().values()) >= 1000
    assert {problem.kind for problem in fit.problems} <= {"divergences"}
    assert fit.stats["diverging"].mean() < 0.002


def slow_but_earnings(names):
    return [n if n == "earnings" else pytest.param(n, marks=pytest.mark.slow) for n in names]


@pytest.mark.parametrize("name", exact.BUILDERS)
def test_the_defaults_give_exact_answers(name):
    check(exact.BUILDERS[name]())


@pytest.mark.parametrize("name", slow_but_earnings(exact.BUILDERS))
def test_the_defaults_give_exact_answers_in_float64(name, x64):
    check(exact.BUILDERS[name]())


@pytest.mark.slow
@pytest.mark.parametrize("name", exact.BUILDERS)
def test_many_short_chains_give_exact_answers(name):
    check(exact.BUILDERS[name](), **MANY_CHAINS)


def test_a_dropped_jacobian_is_caught():
    right = exact.BUILDERS["constrained"]()

    def logdensity(p, data):
        return right.logdensity(p, data) - jax.numpy.log(p["rate"])

    with pytest.raises(AssertionError, match="a mean is wrong"):
        check(right._replace(logdensity=logdensity))


@pytest.mark.slow
@pytest.mark.parametrize("name", posteriors.BUILDERS)
@pytest.mark.parametrize("double", [False, True], ids=["float32", "float64"])
def test_the_defaults_are_right(name, double, shared):
    with jax.enable_x64(double):
        check(posteriors.load(name, shared / "posteriors"))


@pytest.mark.slow
@pytest.mark.parametrize("name", posteriors.BUILDERS)
def test_many_short_chains_are_right(name, shared):
    check(posteriors.load(name, shared / "posteriors"), **MANY_CHAINS)


@pytest.mark.slow
@pytest.mark.parametrize("name", posteriors.BUILDERS)
@pytest.mark.parametrize("double", [False, True], ids=["float32", "float64"])
def test_run_chains_is_right(name, double, shared):
    def run(key, *arguments, data, devices):
        return jb.diagnose(*jb.run_chains(key, *arguments, data=data))

    with jax.enable_x64(double):
        check(posteriors.load(name, shared / "posteriors"), run)
