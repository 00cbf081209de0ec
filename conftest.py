"""Settings that every test and doctest shares."""

from pathlib import Path

import jax
import pytest
from jaxtyping import install_import_hook

import tests.shapes  # noqa: F401  (the hook finds it by name)
from tests.accelerators import Accelerator

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
install_import_hook(["jaxbayes", "jaxcpc"], "tests.shapes.check")


def pytest_addoption(parser):
    parser.addoption("--compile", action="store_true", help="compile for an H100 and a TPU v5e")


@pytest.fixture(params=[pytest.param(p, marks=pytest.mark.accelerator) for p in ("cuda", "tpu")])
def accelerator(request):
    return Accelerator(request.param, request.config.getoption("--compile"))


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parent.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the data sets in ../shared/data")
    return folder


@pytest.fixture
def four_devices():
    if jax.device_count() < 4:
        pytest.skip("needs four devices: JAX_PLATFORMS=cpu simulates them")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
