"""A context that sees what it must predict trains well and learns nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxcpc
from jaxcpc.models.convolution import Conv

pytestmark = pytest.mark.usefixtures("quick_compiles")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def samples_seen(model, time):
    """Which samples of a batch of two the first example's context at `time` depends on."""
    waves = normal(2, 8 * model.encoder.stride)
    gradient = jax.jit(jax.grad(lambda waves: model.encode(waves)[1][0, time].sum()))
    return np.asarray(gradient(waves)) != 0


@pytest.mark.parametrize("preset", ["small", "v1"])
def test_an_audio_context_sees_no_later_sample_and_no_other_example(preset):
    model = jaxcpc.AudioCPC(preset, rngs=nnx.Rngs(0))
    seen = samples_seen(model, 4)
    assert seen[0, 780:800].any()
    assert not seen[0, 800:].any()
    assert not seen[1].any()


def test_planted_leaks_are_caught():
    model = jaxcpc.AudioCPC(rngs=nnx.Rngs(0))
    model.encoder.frames.layers[0].padding = ((1, 1),)
    model.context = nnx.Sequential(nnx.BatchNorm(64, use_running_average=False, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(model)

    def context(waves):
        return nnx.merge(graph, state, copy=True).encode(waves)[1][0, 4].sum()

    assert np.asarray(jax.jit(jax.grad(context))(normal(2, 1280)))[1].any()
    model.context = nnx.Sequential(jnp.tanh)
    assert samples_seen(model, 4)[0, 800:].any()


def overlaps(model):
    """For each row of predictions: does it depend on its targets' pixels, or the other image?"""
    images = np.random.default_rng(0).random((2, 28, 28), np.float32)
    positives = []

    def rows(images):
        pairs = model.pairs(images, None, None)
        positives.append(pairs.positives)
        return pairs.queries[0].reshape(-1, 6, 32).sum((1, 2))

    seen = np.asarray(jax.jit(jax.jacrev(rows))(images)) != 0
    assert seen[:, 0].any((1, 2)).all()
    targets = np.zeros_like(seen[:, 0])
    for index, (row, column) in enumerate(zip(*np.divmod(positives[0], 6), strict=True)):
        targets[index // 6, 4 * row : 4 * row + 8, 4 * column : 4 * column + 8] = True
    return (seen[:, 0] & targets).any((1, 2)), seen[:, 1].any((1, 2)), positives[0]


def test_no_direction_sees_the_pixels_it_predicts_or_another_image():
    target, other, positives = overlaps(jaxcpc.ImageCPC(image_shape=(28, 28), rngs=nnx.Rngs(0)))
    assert not target.any()
    assert not other.any()
    down, right, up, left = (np.divmod(each, 6) for each in positives[:96].reshape(4, 24))
    assert (down[0].min(), right[1].min(), up[0].max(), left[1].max()) == (2, 2, 3, 3)


def test_a_context_that_looks_ahead_is_caught():
    model = jaxcpc.ImageCPC(image_shape=(28, 28), rngs=nnx.Rngs(0))
    model.encoder = nnx.Sequential(lambda x: x.reshape(len(x), -1), Conv(64, 64, rngs=nnx.Rngs(0)))
    model.context.stacked.blocks[0].layers[3].padding = ((0, 1), (0, 0))
    target, _, _ = overlaps(model)
    assert target[:16].reshape(4, 4).any(1).all()


@pytest.mark.parametrize(
    ("preset", "ahead", "weights"), [("v1", [2, 3, 4, 5, 6], 28e6), ("v2", [3, 4, 5], 305e6)]
)
def test_the_papers_image_presets_have_their_sizes_and_skip_overlaps(preset, ahead, weights):
    found = {}

    def build():
        model = jaxcpc.ImageCPC(preset, rngs=nnx.Rngs(0))
        found["blocks"] = len(model.encoder.blocks)
        pairs = model.pairs(jnp.zeros((1, 256, 256, 3)), None, None)
        found["ahead"] = sorted(set(pairs.ahead))
        assert min(pairs.ahead) * model.design.stride >= model.design.patch
        return pairs.keys, nnx.state(model.encoder)

    keys, encoder = jax.eval_shape(build)
    assert sum(leaf.size for leaf in jax.tree.leaves(encoder)) == pytest.approx(weights, rel=0.02)
    assert keys.shape == {"v1": (1, 49, 1024), "v2": (1, 36, 64)}[preset]
    assert found == {"blocks": {"v1": 30, "v2": 53}[preset], "ahead": ahead}


def test_a_sentence_latent_ignores_padding_and_later_sentences():
    model = jaxcpc.TextCPC(20, rngs=nnx.Rngs(0))
    ids = np.random.default_rng(0).integers(1, 20, (2, 4, 5))
    changed = np.pad(ids, ((0, 0), (0, 0), (0, 3)))
    changed[0, 2:], changed[1] = 7, 9
    first, second = (nnx.jit(jaxcpc.TextCPC.encode)(model, x)[1] for x in (ids, changed))
    np.testing.assert_allclose(np.asarray(first)[0, :2], np.asarray(second)[0, :2], atol=1e-5)
    assert not np.allclose(np.asarray(first)[0, 2], np.asarray(second)[0, 2], atol=1e-3)
