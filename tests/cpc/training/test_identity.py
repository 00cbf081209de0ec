"""A changed model never gets the old one's program, checkpoint or weights."""

import shutil
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxcpc
from jaxcpc.training import identity, programs

WALKS = np.random.default_rng(0).normal(size=(12, 10, 2)).cumsum(1)
pytestmark = [
    pytest.mark.long,
    pytest.mark.filterwarnings("ignore:The loss is stuck"),
    pytest.mark.usefixtures("quick_compiles"),
]


def build(seed=0, activation=jnp.tanh, skip=0, rate=0.1):
    rngs = nnx.Rngs(seed)
    encoder = nnx.Sequential(nnx.Linear(2, 4, rngs=rngs), activation, nnx.Dropout(rate, rngs=rngs))
    predictor = jaxcpc.Predictor(4, 4, steps=1, skip=skip, rngs=rngs)
    return jaxcpc.CPC(encoder, nnx.Linear(4, 4, rngs=rngs), predictor)


def train(model, folder):
    options = {"steps": 3, "validation": None, "devices": jax.devices()[:1]}
    return jaxcpc.train(jax.random.key(0), model, WALKS, checkpoint=folder, **options)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, train(build(), folder).model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "began with other weights"),
        ({"activation": jax.nn.relu}, "computes something else"),
        ({"skip": 1}, "computes something else"),
        ({"rate": 0.5}, "computes something else"),
    ],
)
def test_a_changed_model_does_not_resume(finished, change, message):
    with pytest.raises(ValueError, match=message):
        train(build(**change), finished[0])


def test_a_finished_run_opens_for_its_first_or_last_weights_and_is_only_read(finished, tmp_path):
    folder = shutil.copytree(finished[0], tmp_path / "run", ignore=shutil.ignore_patterns(".lock"))

    def changed():
        return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}

    before = changed()
    for model in (build(activation=lambda x: jnp.tanh(x)), nnx.clone(finished[1])):
        trained = train(model, folder).model
        chex.assert_trees_all_equal(*(nnx.state(m, nnx.Param) for m in (trained, finished[1])))
    assert changed() == before


def test_load_takes_any_weights_and_mode_but_no_other_computation(finished):
    model = build(seed=1)
    model.eval()
    assert jaxcpc.load(finished[0], model) is model
    chex.assert_trees_all_equal(*(nnx.state(m, nnx.Param) for m in (model, finished[1])))
    other = build(activation=jax.nn.relu)
    with pytest.raises(ValueError, match="computes something else"):
        jaxcpc.load(finished[0], other)
    chex.assert_trees_all_equal(*(nnx.state(m, nnx.Param) for m in (other, build())))


def test_rounding_does_not_make_weights_differ():
    weights = nnx.state(build(), nnx.Param)
    summaries = [
        identity.summarise(jax.tree.map(change, weights))
        for change in (lambda x: x, lambda x: x * (1 + 3e-7), lambda x: x[::-1])
    ]
    assert not identity.other_weights(summaries[0], summaries[1])
    assert identity.other_weights(summaries[0], summaries[2])


@pytest.mark.parametrize("place", ["plain", "scalar", "jit", "custom_jvp", "cond"])
def test_a_program_follows_an_array_that_changed_in_place(place):
    gains = np.ones(3, np.float32)

    def function(_, x):
        def scale(x):
            return x * (float(gains[0]) if place == "scalar" else gains)

        if place == "cond":
            return jax.lax.cond(x[0] > 0, scale, lambda x: x, x)
        if place == "custom_jvp":
            scale = jax.custom_jvp(scale)
            scale.defjvps(lambda tangent, *_: tangent)
        return jax.jit(scale)(x) if place == "jit" else scale(x)

    for gain in (1, 2):
        gains[:] = gain
        np.testing.assert_array_equal(programs.compiled(function, nnx.Module())(jnp.ones(3)), gain)


@pytest.mark.parametrize(
    ("build", "batch"),
    [
        (jaxcpc.AudioCPC, np.ones((1, 320))),
        (jaxcpc.ImageCPC, np.ones((1, 8, 8))),
        (partial(jaxcpc.SequenceCPC, 2), np.ones((1, 4, 2))),
        (partial(jaxcpc.TextCPC, 9), np.ones((1, 2, 3), int)),
    ],
)
def test_models_that_compute_the_same_share_a_program(build, batch, monkeypatch):
    asked = set()
    monkeypatch.setattr(programs, "_program", lambda each: asked.add(each) or (lambda *_: [0]))
    for seed in range(2):
        model = build(rngs=nnx.Rngs(seed))
        programs.compiled(type(model).features, model)(batch)
    assert len(asked) == 1
