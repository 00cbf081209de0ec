"""The eight posteriordb posteriors against their reference draws, from naive starts."""

import jax
import pytest

import jaxbayes as jb
from benchmarks import posteriors

pytestmark = pytest.mark.filterwarnings("ignore::jaxbayes.SamplingWarning")


def check(name, shared, **options):
    posterior = posteriors.load(name, shared / "posteriors")
    arguments = (posterior.logdensity, posterior.init, posterior.supports)
    options |= {"data": posterior.data, "devices": jax.devices()[:1]}
    fit = jb.sample(jax.random.key(0), *arguments, **options)
    mean_error, sd_error = posteriors.errors(posterior, fit.draws)
    assert mean_error < 0.15
    assert sd_error < 0.15
    assert min(row["ess_bulk"] for row in fit.summary().values()) >= 1000
    assert {problem.kind for problem in fit.problems} <= {"divergences"}
    assert fit.stats["diverging"].mean() < 0.002


@pytest.mark.parametrize("name", posteriors.BUILDERS)
@pytest.mark.parametrize("double", [False, True], ids=["float32", "float64"])
def test_the_defaults_are_right(name, double, shared):
    with jax.enable_x64(double):
        check(name, shared)


@pytest.mark.parametrize(
    "name",
    [
        name if name == "earnings" else pytest.param(name, marks=pytest.mark.slow)
        for name in posteriors.BUILDERS
    ],
)
def test_many_short_chains_are_right(name, shared):
    check(name, shared, kernel=jb.hmc(), chains=256, draws=40)
