import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxcpc.models import winograd
from jaxcpc.models.audio import log_mel
from jaxcpc.models.convolution import as_product, native
from jaxcpc.models.layers import GRU
from jaxcpc.models.patches import Augmentation, augment, cut

pytestmark = pytest.mark.usefixtures("quick_compiles")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_same_values_and_gradients(ours, reference, *arguments):
    def both(function, *arguments):
        values, pull = jax.vjp(function, *arguments)
        return values, pull(normal(*values.shape))

    results = jax.jit(lambda *a: (both(ours, *a), both(reference, *a)))(*arguments)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4, rtol=1e-4), *results)


@pytest.mark.parametrize(
    ("inputs", "kernel", "stride", "padding"),
    [
        ((2, 43, 3), (8, 3, 5), 4, ((4, 0),)),
        ((2, 20, 3), (3, 3, 5), 2, ((1, 1),)),
        ((2, 4, 4, 6), (3, 3, 6, 5), 2, ((1, 1), (1, 1))),
        ((2, 9, 12, 3), (2, 3, 3, 5), 2, ((1, 0), (1, 1))),
    ],
)
def test_the_product_form_equals_xlas_convolution(inputs, kernel, stride, padding):
    assert_same_values_and_gradients(
        lambda x, w: as_product(x, w, stride, padding),
        lambda x, w: native(x, w, stride, padding),
        normal(*inputs),
        normal(*kernel),
    )


def test_the_minimal_filter_equals_xlas_convolution():
    assert_same_values_and_gradients(
        lambda x, w: winograd.causal_convolution(x, w, 2),
        lambda x, w: native(x, w, 2, ((2, 0),)),
        normal(2, 23, 6),
        normal(4, 6, 5),
    )


def test_the_gru_and_its_gradient_rule_equal_flaxs_cell():
    graph, state = nnx.split(GRU(3, 4, rngs=nnx.Rngs(0)))
    cell_graph, cell_state = nnx.split(nnx.GRUCell(3, 4, rngs=nnx.Rngs(0)))

    def reference(state, latents):
        ours, cell = nnx.merge(graph, state), nnx.merge(cell_graph, cell_state, copy=True)
        cell.dense_i.kernel, cell.dense_i.bias = ours.inputs.kernel, ours.inputs.bias
        cell.dense_h.kernel = ours.recurrent
        states = [jnp.zeros((2, 4))]
        for time in range(5):
            states.append(cell(states[-1], latents[:, time])[0])
        return jnp.stack(states[1:], 1)

    assert_same_values_and_gradients(
        lambda state, latents: nnx.merge(graph, state)(latents), reference, state, normal(2, 5, 3)
    )


def test_a_tone_is_loudest_in_its_mel_band():
    tones = np.sin(2 * np.pi * np.array([[300], [1000], [3000]]) * np.arange(800) / 8000)
    bands = np.asarray(jax.jit(log_mel, static_argnums=1)(tones, 8000))[:, -1].argmax(-1)
    expected = 41 * np.log1p(np.array([300, 1000, 3000]) / 700) / np.log1p(4000 / 700) - 1
    np.testing.assert_allclose(bands, expected, atol=1)


def test_patches_are_overlapping_windows():
    images = normal(2, 12, 16, 3)
    windows = np.lib.stride_tricks.sliding_window_view(images, (8, 8), (1, 2))[:, ::4, ::4]
    patches = jax.jit(cut, static_argnums=(1, 2))(images, 8, 4)
    np.testing.assert_array_equal(patches, np.moveaxis(windows, 3, -1))


def test_each_patch_gets_its_own_crop_and_colour():
    settings = Augmentation(margin=2, drop_colour=1.0, warp=0.2)
    changed = jax.jit(lambda key, image: augment(key, image, 8, 4, settings))
    patches = np.asarray(changed(jax.random.key(0), np.ones((24, 24, 3), np.float32)))
    assert (patches[:, :, [0, -1]] == 0.5).all()
    inside = patches[:, :, 1:-1, 1:-1]
    np.testing.assert_allclose(inside.sum(-1), 1, atol=1e-5)
    assert set(inside[:, :, 0, 0].argmax(-1).ravel()) == {0, 1, 2}
