import io

import jax
import numpy as np
import pytest
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import jaxcpc
from jaxcpc.evaluation import embedding, linear


def test_a_padded_embedding_equals_the_example_alone(monkeypatch):
    monkeypatch.setattr(embedding, "LONGEST", 32)
    model = jaxcpc.SequenceCPC(2, stride=2, width=4, rngs=nnx.Rngs(0))
    long = np.random.default_rng(0).standard_normal((80, 2), np.float32)
    examples = [long[:41], long[:1], long, 1e3 * long[:60]]
    together = jaxcpc.embed(model, examples).features
    np.testing.assert_array_equal(together[:1], jaxcpc.embed(model, examples[:1]).features)
    contexts = np.asarray(nnx.jit(jaxcpc.SequenceCPC.encode)(model, long.reshape(2, 40, 2))[1])
    halves = np.hstack([contexts.mean(1), contexts.std(1)])
    np.testing.assert_allclose(together[[0, 2]], [halves[0], halves.mean(0)], atol=1e-5)


def test_audio_is_pooled_by_loudness_and_without_its_padding():
    model = jaxcpc.AudioCPC("base", sample_rate=4000, rngs=nnx.Rngs(0))
    gains = np.repeat([[1, 1 / 16, 1, 99], [0, 0, 0, 0]], 40, axis=1)
    waves = np.float32(gains * (-1) ** np.arange(160))
    both = nnx.jit(lambda model: (model.features(waves, [120, 120]), model.encode(waves)[1]))
    features, contexts = jax.device_get(both(model))
    for row, weights in enumerate([[1, 1 / 4, 1], [1, 1, 1]]):
        real = contexts[row, :3]
        mean = np.average(real, 0, weights)
        deviation = np.average((real - mean) ** 2, 0, weights) ** 0.5
        np.testing.assert_allclose(features[row], np.r_[mean, deviation, real.max(0)], atol=1e-5)


@pytest.mark.parametrize("part", ["module", "function"])
def test_embedding_follows_a_value_that_the_users_own_part_reads(part):
    def context(latents):
        return gain * latents

    class Context(nnx.Module):
        def __call__(self, latents):
            return context(latents)

    rngs, found = nnx.Rngs(0), []
    own = Context() if part == "module" else nnx.Sequential(context)
    model = jaxcpc.CPC(nnx.Linear(1, 2, rngs=rngs), own, jaxcpc.Predictor(2, 2, steps=1, rngs=rngs))
    for gain in (1.0, 2.0):
        found.append(jaxcpc.embed(model, np.ones((1, 4, 1))).features / gain)
    np.testing.assert_allclose(*found, atol=1e-6)


@pytest.mark.parametrize(
    ("build", "data", "message"),
    [
        (jaxcpc.ImageCPC, np.full((2, 8, 8), 255.0), "Rescale them"),
        (jaxcpc.ImageCPC, np.ones((2, 3, 8, 8)), "channels last"),
        (jaxcpc.AudioCPC, np.zeros((2, 800, 2)), "must be mono"),
        (lambda rngs: jaxcpc.TextCPC(9, rngs=rngs), np.full((1, 2, 3), 9), "between 0 and 8"),
        (lambda rngs: jaxcpc.TextCPC(9, rngs=rngs), ["Some text."], "no words yet"),
    ],
)
def test_data_that_would_give_nonsense_are_refused(build, data, message):
    with pytest.raises(ValueError, match=message):
        jaxcpc.embed(build(rngs=nnx.Rngs(0)), data)


def test_labels_stay_text_in_the_plot():
    labels = ["$\\bad{$", "_under", "=1"]
    figure = jaxcpc.Embeddings(np.eye(3), ["a", "b", "c"], {}).plot(labels)
    figure.savefig(io.BytesIO())
    assert [text.get_text() for text in figure.legends[0].get_texts()] == sorted(labels)


def test_the_probes_fit_equals_scikit_learns():
    generator = np.random.default_rng(0)
    labels = np.arange(90) % 3
    features = np.float32(generator.normal(size=(90, 4)) + labels[:, None])
    weights = linear._fit(features, labels, 10.0, np.zeros((5, 3)))
    # Row weights of 0.1 are C = 0.1, in a form that every version of scikit-learn takes.
    expected = LogisticRegression(tol=1e-8).fit(features, labels, np.full(90, 0.1)).coef_.T
    np.testing.assert_allclose(weights[1:], expected, atol=5e-3)


def test_cross_validation_finds_nothing_in_noise_and_reads_a_tiny_signal():
    generator = np.random.default_rng(0)
    labels, noise = np.array(["a", "b"] * 50), generator.normal(size=(100, 200))
    # Three standard errors: a false alarm once in 400.
    assert abs(jaxcpc.probe(noise, labels).accuracy - 0.5) < 0.15
    features = np.c_[noise[:, :2], 0 * noise[:, 0], 1e-3 * (labels == "a")]
    assert jaxcpc.probe(features[:50], labels[:50], features[50:], labels[50:]).accuracy == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((3, 2)), [1, 1, 1]), "two different labels"),
        ((np.ones((3, 2)), [1, 2]), "one label an example"),
        ((np.full((2, 2), np.nan), [1, 2]), "NaN"),
        ((np.eye(2), [1, 2], np.eye(2), ["1", "2"]), "No test label"),
    ],
)
def test_a_probe_refuses_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxcpc.probe(*arguments)


@pytest.mark.slow
def test_fine_tuning_classifies_and_trains_only_its_own_copy_of_the_encoder():
    digits = load_digits()
    images, labels = digits.images[:200] / 16, digits.target[:200].astype(str)
    model = jaxcpc.ImageCPC(image_shape=(8, 8), rngs=nnx.Rngs(0))
    before = np.array(model.encoder.stem.kernel[...])
    options = {"frozen_steps": 40, "steps": 5, "batch_size": 20}
    classifier = jaxcpc.fine_tune(jax.random.key(0), model, images[:100], labels[:100], **options)
    assert np.mean(classifier.predict(images[100:]) == labels[100:]) > 0.5
    np.testing.assert_array_equal(model.encoder.stem.kernel[...], before)
    assert (np.asarray(classifier.model.encoder.stem.kernel[...]) != before).any()
