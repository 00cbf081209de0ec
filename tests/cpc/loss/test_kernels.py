from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

from jaxcpc.loss import info_nce, kernel_gpu, kernels


def in_bfloat16(arguments):
    return arguments | {name: arguments[name].astype(jnp.bfloat16) for name in ("queries", "keys")}


@pytest.mark.parametrize("negatives", [pytest.param("all", marks=pytest.mark.slow), "same_group"])
def test_the_tpu_kernel_matches_the_dense_loss_when_interpreted(
    negatives, problem, fused, dense, agree
):
    arguments = problem(0, 150, 270, 10, negatives)
    if negatives == "same_group":
        arguments["query_groups"][:5] = 99  # These have no negative in their own group.
    options = {"implementation": "pallas", "block_size": 128}
    agree(fused(**arguments, **options), dense(**arguments))
    extreme = arguments | {"temperature": 0.001}
    agree(fused(**extreme, **options), dense(**extreme), tolerance=2e-3)


@pytest.mark.usefixtures("four_devices")
def test_the_kernel_matches_xla_without_gradients_and_across_devices():
    queries, keys = np.random.default_rng(0).normal(size=(2, 2, 20, 6))
    loss = jax.pmap(lambda q, k: info_nce(q, k, axis_name="i", implementation="pallas"), "i")
    expected = info_nce(queries.reshape(40, 6), keys.reshape(40, 6))
    np.testing.assert_allclose(loss(queries, keys), expected, rtol=1e-6)


@pytest.mark.parametrize("features", [70, pytest.param(300, marks=pytest.mark.slow)])
def test_the_gpu_kernel_matches_the_dense_loss_when_interpreted(
    features, problem, fused, dense, agree, monkeypatch
):
    def interpreted(*arguments, tile, **options):
        return kernel_gpu.stream(*arguments, **options, interpret=InterpretGPUParams())

    def scores(own, others):
        return jnp.dot(own[...], others[...].T, preferred_element_type=jnp.float32)

    monkeypatch.setattr(kernels, "_stream", interpreted)
    if jax.__version_info__ < (0, 12):  # That interpreter cannot transpose an operand of wgmma.
        monkeypatch.setattr(kernel_gpu, "_scores", scores)
    # Three tiles of keys, so that a buffer is filled a second time.
    arguments = in_bfloat16(problem(0, 70, 140, features, "other_groups")) | {"temperature": 5.0}
    result, expected = fused(**arguments, implementation="pallas"), dense(**arguments)
    np.testing.assert_allclose(result["losses"], expected.losses, rtol=1e-5)
    agree(result, expected, tolerance=0.01)


@pytest.fixture
def chosen(accelerator, monkeypatch):
    """The accelerator, with the loss planned for it."""
    monkeypatch.setattr(jax, "default_backend", lambda: accelerator.backend)
    return accelerator


@pytest.mark.parametrize(
    ("dtype", "features"),
    [(jnp.bfloat16, 64), (jnp.bfloat16, 512), (jnp.bfloat16, 4096)]
    + [(jnp.float32, features) for features in (256, 512, 2048)],
)
def test_the_kernels_lower_or_refuse(dtype, features, chosen):
    def loss(queries, keys, groups):
        return info_nce(
            queries, keys, key_groups=groups, negatives="other_groups", implementation="pallas"
        )

    rows, groups = jax.ShapeDtypeStruct((65536, features), dtype), np.zeros(65536, np.int32)
    lower = partial(chosen.lower, jax.grad(loss, (0, 1)), rows, rows, groups)
    if chosen.platform == "tpu":
        assert lower().mlir_module().count("tpu_custom_call") >= 2
    elif dtype == jnp.bfloat16 and features <= 512:
        assert lower().mlir_module().count("mosaic_gpu") >= 2
    else:
        with pytest.raises(ValueError, match="bfloat16 features on a GPU"):
            lower()


@pytest.mark.parametrize(("dtype", "operands"), [(jnp.bfloat16, "bf16"), (jnp.float32, "f32")])
def test_the_xla_sweep_lowers_without_rounding_its_products(dtype, operands, chosen):
    rows = jax.ShapeDtypeStruct((65536, 512), dtype)
    module = chosen.lower(jax.grad(info_nce, (0, 1)), rows, rows).mlir_module()
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) == 3
    for line in products:
        assert f"x{operands}>) -> " in line
        assert ("HIGHEST" in line) == (operands == "f32")


@pytest.mark.parametrize("size", [2**16, 2**20])
def test_a_large_loss_needs_under_a_gigabyte_for_each_65536_rows(size, chosen):
    if not chosen.compiles:
        pytest.skip("needs the vendors' compilers: run `make test-compilers`")
    rows = jax.ShapeDtypeStruct((size, 512), jnp.bfloat16)
    program = chosen.compile(jax.value_and_grad(info_nce, (0, 1)), rows, rows)
    assert program.memory_analysis().temp_size_in_bytes < 1e9 * size / 2**16


def test_what_the_kernels_cannot_do_is_refused(monkeypatch):
    rows = np.eye(4)
    with pytest.raises(ValueError, match="cannot sample"):
        info_nce(rows, rows, num_negatives=2, key=jax.random.key(0), implementation="pallas")
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with pytest.raises(ValueError, match="at most 2,048 features"):
        info_nce(np.ones((4, 2049)), np.ones((4, 2049)), implementation="pallas")
