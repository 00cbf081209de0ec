import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxcpc.training.programs import compiled


@pytest.mark.parametrize("size", [3, 300])
def test_a_float64_array_changed_in_place_is_noticed(size):
    shift, layer = np.zeros(size), nnx.Linear(1, 1, rngs=nnx.Rngs(0))

    def function(layer, x):
        return layer(x) + jnp.mean(shift)

    assert compiled(function, layer)(np.zeros(1, "f4")) == 0
    shift += 5
    assert compiled(function, layer)(np.zeros(1, "f4")) == pytest.approx(5)
