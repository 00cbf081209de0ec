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
    arguments["query_groups"][:5] = 99  # These have no negative in their own group.
    options = {"implementation": "pallas", "block_size": 128}
    agree(fused(**arguments, **options), dense(**arguments))
    extreme = arguments | {"temperature": 0.001}
    agree(fused(**extreme, **options), dense(**extreme), tolerance=2e-3)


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


@pytest.mark.parametrize(("platform", "call"), [("tpu", "tpu_custom_call"), ("cuda", "mosaic_gpu")])
def test_the_kernels_lower(platform, call):
    def loss(queries, keys, groups):
        return info_nce(
            queries, keys, key_groups=groups, negatives="other_groups", implementation="pallas"
        )

    rows, groups = jax.ShapeDtypeStruct((65536, 512), jnp.bfloat16), np.zeros(65536, np.int32)
    exported = jax.export.export(jax.jit(jax.grad(loss, (0, 1))), platforms=[platform])
    assert exported(rows, rows, groups).mlir_module().count(call) >= 2


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize(("dtype", "operands"), [(jnp.bfloat16, "bf16"), (jnp.float32, "f32")])
def test_the_xla_sweep_lowers_without_rounding_its_products(platform, dtype, operands, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: {"cuda": "gpu"}.get(platform, platform))
    rows = jax.ShapeDtypeStruct((65536, 512), dtype)
    exported = jax.export.export(jax.jit(jax.grad(info_nce, (0, 1))), platforms=[platform])
    module = exported(rows, rows).mlir_module()
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) == 3
    for line in products:
        assert f"x{operands}>) -> " in line
        assert ("HIGHEST" in line) == (operands == "f32")


def test_what_the_kernels_cannot_do_is_refused(monkeypatch):
    rows = np.eye(4)
    with pytest.raises(ValueError, match="cannot sample"):
        info_nce(rows, rows, num_negatives=2, key=jax.random.key(0), implementation="pallas")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(ValueError, match="bfloat16 features on a GPU"):
        info_nce(rows, rows, implementation="pallas")
