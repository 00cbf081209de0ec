"""Settings that every test and doctest shares."""

from pathlib import Path

import jax
import pytest
from jaxtyping import install_import_hook

import tests.shapes  # noqa: F401  (the hook finds it by name)

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
install_import_hook(["jaxbayes", "jaxcpc"], "tests.shapes.check")


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parent.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the data sets in ../shared/data")
    return folder


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
