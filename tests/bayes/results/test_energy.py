import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxbayes as jb
from jaxbayes.run import legacy


def test_hmc_records_the_energy_at_its_draw_and_a_thinned_run_shows_a_low_bfmi():
    def funnel(x):
        return norm.logpdf(x[0]) + norm.logpdf(x[1:], 0, jnp.exp(x[0])).sum()

    kernel = jb.hmc(step_size=0.15, num_steps=12, adapt=False)
    with pytest.warns(jb.SamplingWarning):
        fit = jb.sample(jax.random.key(0), funnel, np.ones(31), kernel=kernel, draws=300, thin=40)
    assert 0.3 < fit.stats["accepted"].mean() < 0.99  # Both cases occur.
    kinetic = fit.stats["energy"] + fit.stats["logdensity"]
    assert kinetic.min() > 0 and kinetic.mean() == pytest.approx(31 / 2, abs=0.7)  # 6 errors
    assert "bfmi" in {problem.kind for problem in fit.problems}


def test_a_stored_run_of_hmc_without_energies_gets_nan_for_them():
    names = ["a.accepted", "a.energy", "b.energy", "logdensity"]
    stored = [np.full((2, 3), n) for n in (0, 1, 3, 4)]
    leaves = legacy.record_leaves(stored, ({"x": 0}, dict.fromkeys(names, 0)))
    np.testing.assert_array_equal([leaf[0, 0] for leaf in leaves], [0, 1, np.nan, 3, 4])
