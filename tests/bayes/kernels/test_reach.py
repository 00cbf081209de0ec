import functools

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import jaxbayes as jb
from jaxbayes.core.compile import Program
from jaxbayes.kernels.program import Job
from jaxbayes.kernels.reach import reach_problems


def uniform(low, high):
    return lambda z: jnp.where((z >= low) & (z <= high), 0.0, -jnp.inf)


def test_a_die_that_counts_from_one_is_reported():
    with pytest.warns(jb.SamplingWarning, match='0 to 5, but "params" also has mass at 6'):
        jb.sample(jax.random.key(0), uniform(1, 6), 1, jb.discrete, kernel=jb.categorical(6))


@pytest.mark.parametrize(
    ("density", "count", "message"),
    [
        (lambda z: stats.binom.logpmf(z, 4, 0.5), 4, "mass at 4"),
        (lambda z: stats.poisson.logpmf(z, 3.0), 5, "mass at 5"),
        (uniform(-1, 1), 2, "mass at -1"),
        (lambda z: jnp.arange(3.0)[z], 4, "too many. An index is out of range: it is 3"),
        (lambda z: stats.poisson.logpmf(z, 3.0), 30, None),
        (lambda z: stats.bernoulli.logpmf(z, 0.5), 2, None),
        (lambda z: 0.3 * z, 2, None),
        (lambda z: jnp.arange(3.0)[z], 3, None),
        (lambda z: uniform(1, 6)(z) + jnp.ones(6)[z - 1], 9, None),
    ],
)
def test_a_range_is_doubted_only_where_the_density_has_another(density, count, message):
    def logdensity(p):
        return jax.vmap(density)(p["z"]).sum() - p["a"] ** 2

    position = {"a": np.float32(0), "z": np.ones(3, np.int32)}
    kernel = jb.cycle(jb.gibbs({"z": jb.categorical(count)}), jb.gibbs({"a": jb.nuts()}))
    job = Job(position, None, None, logdensity)
    found = list(reach_problems(kernel, job, Program(logdensity), [position]))
    assert len(found) == bool(message) and all(message in problem for problem in found)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (blackjax.elliptical_slice, "prior would count twice"),
        (functools.partial(blackjax.mgrad_gaussian, step_size=1.0), "prior would count twice"),
        (blackjax.sgld, "takes grad_estimator"),
    ],
)
def test_an_algorithm_that_takes_something_other_than_the_density_is_refused(algorithm, message):
    with pytest.raises(ValueError, match=message):
        jb.from_blackjax(algorithm)
