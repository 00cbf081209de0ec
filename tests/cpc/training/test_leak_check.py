"""`train` reports a context that sees what it must predict."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxcpc
from jaxcpc.models import image
from jaxcpc.models.resnet import Stack
from jaxcpc.training.kind import kind_of
from jaxcpc.training.leaks import find_leaks

NOISE = np.random.default_rng(0).standard_normal((8, 32, 2), np.float32)
pytestmark = pytest.mark.usefixtures("quick_compiles")


def own(skip=0, kernel=5, context=jnp.tanh, **options):
    rngs = nnx.Rngs(0)
    encoder = nnx.Conv(2, 4, (kernel,), rngs=rngs, **options)
    predictor = jaxcpc.Predictor(4, 4, steps=2, skip=skip, rngs=rngs)
    return jaxcpc.CPC(encoder, nnx.Sequential(context), predictor)


def leaks(model, batch=NOISE, timed=True):
    noise, ahead = kind_of(model).noise(model, batch), []
    jax.eval_shape(lambda x: ahead.append(model.pairs(x, None, None).ahead), noise)
    return " ".join(find_leaks(model, noise, ahead[0], timed=timed))


def test_flaxs_default_padding_is_reported_with_the_least_skip_that_cures_it():
    with pytest.warns(jaxcpc.TrainingWarning) as caught:
        run = jaxcpc.train(jax.random.key(0), own(), NOISE, steps=1, devices=jax.devices()[:1])
    # Kernels of five overlap until they are five apart.
    assert "skip=4" in run.problems[0]
    assert run.problems[0] == str(caught[0].message)
    assert "skip=4" in leaks(own(skip=3))
    assert not leaks(own(skip=4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": 6, "strides": 2, "padding": "CAUSAL"}, "skip=2"),
        ({"context": jax.lax.stop_gradient}, "skip=4"),
        ({"kernel_init": nnx.initializers.zeros}, "skip=4"),
        ({"kernel": 1, "context": lambda z: z + z.mean(1, keepdims=True)}, "no skip cures"),
        ({"kernel": 1, "context": lambda z: z - z.mean(0, keepdims=True)}, "other examples"),
    ],
)
def test_other_leaks_are_named(options, message):
    assert message in leaks(own(**options))


def test_a_leak_between_sentences_is_found_without_gradients():
    model, ids = jaxcpc.TextCPC(9, rngs=nnx.Rngs(0)), np.arange(96).reshape(2, 12, 4) % 9
    model.context = nnx.Sequential(lambda z: jnp.pad(z[:, 1:, :128], ((0, 0), (0, 1), (0, 0))))
    assert "skip=1" in leaks(model, ids)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["base", "small", "v1"])
def test_audio_presets_may_overlap_but_not_look_ahead(preset):
    model = jaxcpc.AudioCPC(preset, rngs=nnx.Rngs(0))
    waves = np.random.default_rng(0).standard_normal((2, 5120), np.float32)
    assert not leaks(model, waves)
    width = len(model.context.recurrent[...])
    model.context = nnx.Sequential(
        lambda z: jnp.pad(jnp.tile(z, (1, 1, 4))[:, 2:, :width], ((0, 0), (0, 2), (0, 0)))
    )
    assert "skip=" in leaks(model, waves)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["v1", "v2"])
def test_the_papers_image_presets_do_not_leak(preset, monkeypatch):
    """With their own patches and contexts, but one block in each stack, to save minutes."""
    design = getattr(image, preset.upper())
    stacks = tuple(Stack(1, 8, 32, stack[3]) for stack in design.stacks)
    monkeypatch.setattr(image, preset.upper(), design._replace(stacks=stacks))
    assert not leaks(jaxcpc.ImageCPC(preset, rngs=nnx.Rngs(0)), timed=False)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["tiny", "small"])
def test_an_image_encoder_that_sees_other_patches_is_found(preset):
    model = jaxcpc.ImageCPC(preset, image_shape=(8, 8), rngs=nnx.Rngs(0))
    assert not leaks(model, timed=False)
    model.encoder = nnx.Sequential(model.encoder, lambda z: z - z.mean(0, keepdims=True))
    found = leaks(model, timed=False)
    assert "one patch at a time" in found
    assert "other examples" in found
