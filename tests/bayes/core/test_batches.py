import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes.core import batches
from jaxbayes.core.compile import Program


def test_a_wide_intermediate_inside_a_nested_call_shrinks_the_batch():
    inner = jax.jit(lambda x: jnp.sum(x * jnp.ones((1024, 1024))))
    assert batches.batch_size(Program(inner), 1.0) == 4


def test_a_ragged_last_batch_compiles_nothing_more():
    traces = []
    program = Program(lambda x: traces.append(1) or 2 * x)
    values = np.arange(11, dtype=np.float32)
    np.testing.assert_array_equal(batches.map_draws(program, values, size=4), 2 * values)
    assert len(traces) == 1


def test_old_closures_are_let_go():
    def fit():
        def logdensity(x):
            return -(x**2)

        jb.predict(logdensity, jb.map_estimate(logdensity, 1.0))
        return weakref.ref(logdensity)

    first = fit()
    gc.collect()
    assert first() is None


def test_a_seed_in_place_of_a_key_is_explained():
    with pytest.raises(TypeError, match=r"jax\.random\.key\(0\)"):
        jb.monte_carlo(0, abs, jax.random.normal)


def test_a_changed_variable_is_noticed_and_new_data_compile_nothing(compilations):
    centre = 1.0

    def logdensity(x, scale):
        return -(((x - centre) / scale) ** 2)

    assert jb.map_estimate(logdensity, 0.0, data=1.0).params == pytest.approx(1)
    before = compilations()
    assert jb.map_estimate(logdensity, 0.0, data=2.0).params == pytest.approx(1)
    assert compilations() == before
    centre = 5.0
    assert jb.map_estimate(logdensity, 0.0, data=1.0).params == pytest.approx(5)


def test_blocks_on_threads_keep_their_order_and_the_callers_error_state():
    values, sizes = np.arange(300_000.0).reshape(-1, 3), []

    def logs(block):
        sizes.append(len(block))
        return {"log": np.log(block)}

    with np.errstate(divide="ignore"):
        np.testing.assert_array_equal(batches.map_blocks(logs, values)["log"], np.log(values))
    assert len(sizes) > 2
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        batches.map_blocks(logs, values)
