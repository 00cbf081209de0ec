import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def numpyro_broadcasts():
    with jax.numpy_rank_promotion("allow"):
        yield
