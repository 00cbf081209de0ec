import functools

import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

import jaxcpc

KEY = jax.random.key(0)
WAVES = np.random.default_rng(0).standard_normal((4, 480), np.float32)
LENGTHS = np.array([480, 300, 0, 410])
pytestmark = pytest.mark.usefixtures("quick_compiles")


def small_audio():
    return jaxcpc.AudioCPC(sample_rate=4000, rngs=nnx.Rngs(0))


def on_one_device(model, *batch, **options):
    # Plain gradient descent, since Adam would hide a gradient that is off by a factor.
    state, step = jaxcpc.make_step(KEY, model, optax.sgd(1.0), **options)
    return jax.device_get(jax.jit(step)(state, *batch))


def on_devices(count, how, model, *batch, **options):
    state, step = jaxcpc.make_step(KEY, model, optax.sgd(1.0), axis_name="x", **options)
    devices = jax.devices()[:count]
    if how == "pmap":
        mapped = jax.pmap(step, "x", in_axes=(None, *[0] * len(batch)), devices=devices)
        result = mapped(state, *(part.reshape(count, -1, *part.shape[1:]) for part in batch))
        return jax.tree.map(lambda leaf: np.asarray(leaf)[-1], result)
    specs = PartitionSpec(), *[PartitionSpec("x")] * len(batch)
    mesh = Mesh(np.array(devices), ("x",))
    mapped = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=PartitionSpec())
    return jax.device_get(jax.jit(mapped)(state, *batch))


@functools.cache
def reference():
    return on_one_device(small_audio(), WAVES, LENGTHS)


@pytest.mark.parametrize(
    ("count", "how"), [pytest.param(2, "pmap", marks=pytest.mark.slow), (4, "shard_map")]
)
@pytest.mark.usefixtures("four_devices")
def test_the_update_does_not_depend_on_the_devices(count, how):
    result = on_devices(count, how, small_audio(), WAVES, LENGTHS)
    chex.assert_trees_all_close(result, reference(), atol=2e-5, rtol=1e-4)
    moved = result[0].params.context.recurrent[...] - small_audio().context.recurrent[...]
    assert abs(moved).max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("negatives", ["batch", "same_example", "other_examples", 7])
def test_nor_do_augmentation_and_the_choice_of_negatives(negatives):
    model = jaxcpc.ImageCPC(rngs=nnx.Rngs(0))
    images = np.random.default_rng(0).random((4, 32, 32, 3), np.float32)
    result = on_devices(2, "shard_map", model, images, negatives=negatives)
    expected = on_one_device(model, images, negatives=negatives)
    chex.assert_trees_all_close(result[0], expected[0], atol=5e-5, rtol=1e-4)


def test_the_state_does_not_share_the_callers_key():
    key = jax.random.key(0)
    jaxcpc.make_step(key, small_audio(), optax.sgd(1.0))[0].key_data.delete()
    assert jax.random.key_data(key).tolist() == [0, 0]


def test_bfloat16_keeps_float32_weights_and_nearly_the_same_loss():
    state, metrics = on_one_device(small_audio(), WAVES, LENGTHS, dtype="bfloat16")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state.params)} == {"float32"}
    assert 0 < abs(metrics.loss - reference()[1].loss) < 0.02


@pytest.mark.parametrize(
    ("build", "batch"),
    [
        (lambda rngs: jaxcpc.AudioCPC("v1", rngs=rngs), np.zeros((2, 1600), np.float32)),
        (lambda rngs: jaxcpc.ImageCPC(rngs=rngs), np.zeros((2, 32, 32, 3), np.uint8)),
        (lambda rngs: jaxcpc.TextCPC(50, rngs=rngs), np.ones((2, 5, 6), np.int32)),
    ],
    ids=["audio", "image", "text"],
)
def test_the_step_lowers_for_gpus_and_tpus(build, batch, accelerator, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: accelerator.backend)
    state, step = jaxcpc.make_step(KEY, build(nnx.Rngs(0)), optax.sgd(0.1), dtype="bfloat16")
    program = accelerator.lower(step, state, batch)
    assert "stablehlo.convolution" in program.mlir_module()
    assert "callback" not in program.mlir_module()


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["v1", "v2"])
def test_the_papers_image_presets_take_a_step(preset):
    model = jaxcpc.ImageCPC(preset, rngs=nnx.Rngs(0))
    before = np.array(model.encoder.stem.kernel[...])
    state, step = jaxcpc.make_step(KEY, model, optax.sgd(1e-2))
    image = np.random.default_rng(0).integers(0, 256, (1, 260, 260, 3), np.uint8)
    state, metrics = jax.jit(step, donate_argnums=0)(state, image)
    assert abs(metrics.bound) < 1
    after = np.asarray(state.params.encoder.stem.kernel[...])
    assert np.isfinite(after).all()
    assert (after != before).any()
