"""Contexts piece by piece, frame by frame, and in parallel over time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxcpc
from jaxcpc.evaluation import embedding
from jaxcpc.models import mingru, signals

pytestmark = pytest.mark.usefixtures("quick_compiles")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def base(context=None):
    model = jaxcpc.SequenceCPC(2, "base", stride=2, width=4, rngs=nnx.Rngs(0))
    model.context = context or model.context
    return model


@pytest.mark.parametrize(
    ("build", "shape", "cuts"),
    [
        (base, (2, 99, 2), [1, 6, 51]),
        pytest.param(
            lambda: base(mingru.MinGRU(4, 8, rngs=nnx.Rngs(0))),
            (2, 99, 2),
            [51],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda: jaxcpc.AudioCPC(sample_rate=4000, rngs=nnx.Rngs(0)),
            (1, 700),
            [410],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_pieces_give_the_contexts_of_the_whole(build, shape, cuts):
    model, whole = build(), normal(*shape)

    @jax.jit
    def both(whole):
        parts, state = [], None
        for piece in jnp.split(whole, cuts, axis=1):
            part, state = model.stream(piece, state)
            parts.append(part)
        return jnp.concatenate(parts, axis=1), model.encode(whole)[1]

    np.testing.assert_allclose(*both(whole), atol=2e-5)


def test_frames_are_the_contexts_however_long_the_recording(monkeypatch):
    monkeypatch.setattr(embedding, "LONGEST", 32)
    model, long = jaxcpc.SequenceCPC(2, stride=2, width=4, rngs=nnx.Rngs(0)), normal(101, 2)
    frames = jaxcpc.embed(model, [long, long[:41]], frames=True).features
    contexts = nnx.jit(jaxcpc.SequenceCPC.encode)(model, long[None])[1][0]
    np.testing.assert_allclose(frames[0], contexts, atol=1e-5)
    np.testing.assert_allclose(frames[1], contexts[:20], atol=1e-5)


@pytest.mark.parametrize("scan", [mingru.parallel_scan, mingru.sequential_scan])
def test_a_scan_equals_the_recurrence_in_float64(scan):
    decays, drives, start = 1 / (1 + np.exp(normal(13, 3))), normal(13, 1) + normal(1, 3), normal(3)
    expected = [np.float64(start)]
    for decay, drive in zip(decays, drives, strict=True):
        expected.append(decay * expected[-1] + drive)
    np.testing.assert_allclose(jax.jit(scan)(decays, drives, start), expected[1:], atol=1e-5)


def test_the_parallel_context_lowers_without_a_loop(accelerator, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: accelerator.backend)
    context = mingru.MinGRU(4, 8, layers=1, rngs=nnx.Rngs(0))
    program = accelerator.lower(jax.grad(lambda z: context(z).sum()), normal(2, 16, 4))
    assert "stablehlo.while" not in program.mlir_module()


def test_haar_differences_leave_missing_values_out():
    values = normal(1, 80, 1)
    values[0, [3, 40, 41, 42, 70]] = np.nan
    filled, differences = jax.jit(signals.haar, static_argnums=1)(values, 2)

    def mean(end, count):
        return np.ma.masked_invalid(values[0, max(end - count, 0) : max(end, 0), 0]).mean()

    for scale, lag in enumerate([2, 4, 8, 16, 32]):
        for end in (43, 44, 45, 71, 80):
            expected = np.ma.filled(mean(end, lag) - mean(end - lag, lag), 0)
            assert np.asarray(differences)[0, end - 1, scale] == pytest.approx(expected, abs=1e-5)
    assert np.asarray(filled)[0, 42, 0] == pytest.approx(values[0, 39, 0])


@pytest.mark.slow
def test_missing_readings_are_never_predicted_and_leave_the_gradient_finite():
    batch = normal(2, 24, 2)
    batch[0, 10:14], batch[1, :, 1] = np.nan, np.nan

    def loss(model):
        return jaxcpc.cpc_loss(jax.random.key(0), model, batch, negatives="same_example")

    gradients, metrics = nnx.jit(nnx.grad(loss, has_aux=True))(base())
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    # Twelve latents give nine predictions three ahead, and two latents of one example are gone.
    assert metrics.counts[0] == 2 * 9 - 2
