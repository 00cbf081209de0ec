import jax
import pytest

FLAG = "jax_disable_most_optimizations"


@pytest.fixture(scope="module")
def quick_compiles(request):
    """Leave out LLVM's optimisations, which take a third of a test that runs a few tiny steps.

    The slow tests keep them, as do the tests of the loss's rounding and of the stored runs.
    """
    before = jax.config.read(FLAG)
    jax.config.update(FLAG, not any(i.get_closest_marker("slow") for i in request.session.items))
    yield
    jax.config.update(FLAG, before)
    jax.clear_caches()  # Such programs may round differently, so no other test gets them.
