import jax
import numpy as np
import pytest

import jaxbayes as jb
from jaxbayes.core.compile import Program
from jaxbayes.core.placement import Placement, in_background


def test_the_default_device_is_obeyed(four_devices):
    chosen = jax.devices()[2]
    with jax.default_device(chosen):
        assert list(Placement.choose(4, None, None).mesh.devices) == [chosen]
        assert in_background(lambda: jax.device_put(1.0).devices()).result() == {chosen}
        assert Placement.choose(4, None, jax.devices()).mesh.size == 4
    with jax.default_device("cpu"):
        assert [Placement.choose(n, None, None).mesh.size for n in (1, 4, 5, 6)] == [1, 4, 3, 3]


@pytest.mark.parametrize("chosen", [None, "bfloat16"])
def test_functions_are_traced_in_full_precision_unless_the_user_chose_another(chosen):
    seen = set()

    def spy(mu, y):
        seen.add(jax.default_matmul_precision.value)
        return y * mu

    fit, model = jb.Fit(np.zeros((1, 4), np.float32)), jb.Model(lambda mu: 0.0, spy)
    with jax.default_matmul_precision(chosen):
        Program(spy).eval_shape(1.0, 1.0)
        jb.log_predictive(model, fit, [1.0, 2.0])
    assert seen == {chosen or "highest"}
