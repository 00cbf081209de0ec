import functools

import jax
import numpy as np
import pytest
from flax import nnx

from jaxbayes import nn
from tests.bayes.nn.modules import filled

SMALL = {"width": 8, "layers": 1, "heads": 2, "max_length": 9}
MODELS = {
    "lstm": lambda r: nn.LSTM(20, [4, 5], 3, tokens=True, rngs=r),
    "lstm mean": lambda r: nn.LSTM(20, [4], 3, tokens=True, pooling="mean", rngs=r),
    "encoder": lambda r: nn.Transformer(20, 3, tokens=True, **SMALL, rngs=r),
    "causal": lambda r: nn.Transformer(
        20, 3, tokens=True, causal=True, pooling="last", **SMALL, rngs=r
    ),
    "bert": lambda r: nn.BertClassifier(
        nn.Bert(20, inner_width=8, **SMALL, rngs=r), 3, pooling="first", rngs=r
    ),
}
built = functools.cache(lambda name: filled(MODELS[name]))
run = nnx.jit(lambda module, *inputs: module(*inputs))


@pytest.mark.parametrize("name", MODELS)
def test_padding_never_changes_an_output(name):
    module, text = built(name), [3, 7, 1, 9]
    mask = np.array([[1, 1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 0, 1, 1], [0] * 7])
    ids = np.full(mask.shape, -100)
    ids[mask == 1] = text * 3
    padded = np.asarray(run(module, ids, mask))
    np.testing.assert_allclose(
        padded[:3], np.tile(run(module, np.array([text])), (3, 1)), atol=1e-5
    )
    assert np.isfinite(padded[3]).all()
    assert not np.allclose(run(module, ids.clip(0), np.ones_like(mask))[1], padded[1], atol=1e-3)


@pytest.mark.parametrize("causal", [True, False])
def test_only_an_encoder_sees_the_future(causal):
    module = filled(lambda r: nn.Transformer(2, 1, causal=causal, pooling=None, **SMALL, rngs=r))
    x = np.ones((2, 6, 2), np.float32)
    x[1, 4:] = -3
    outputs = np.asarray(run(module, x))
    assert np.allclose(outputs[0, :4], outputs[1, :4], atol=1e-6) == causal


def test_lstm_follows_the_textbook_equations():
    module = filled(lambda rngs: nn.LSTM(2, [3], 1, rngs=rngs))
    x = np.random.default_rng(0).normal(size=(1, 5, 2)).astype(np.float32)
    layer, cell, state = module.layers[0], np.zeros(3), np.zeros(3)
    for step in x[0]:
        gates = step @ np.asarray(layer.input.kernel[...])
        i, f, g, o = np.split(gates + state @ np.asarray(layer.recurrent.kernel[...]), 4)
        cell = cell / (1 + np.exp(-f - 1)) + np.tanh(g) / (1 + np.exp(-i))
        state = np.tanh(cell) / (1 + np.exp(-o))
    expected = state @ np.asarray(module.head.kernel[...])
    np.testing.assert_allclose(run(module, x)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((np.ones((2, 10), int),), "10 steps, but the model allows 9"),
        ((np.array([[1, 2], [3, 20]]),), "Row 1 has the token id 20"),
        ((np.array([[1, 2], [3, -1]]),), "Row 1 has the token id -1"),
        ((np.ones((2, 3)),), "must be integers"),
        ((np.ones((2, 3), int), np.ones((2, 4))), "mask must have shape"),
        ((np.ones((2, 3), int), np.full((2, 3), 2)), "mask must be 1 at real steps"),
    ],
)
@pytest.mark.parametrize("name", ["encoder", "bert"])
def test_bad_sequences_are_refused_by_the_module_and_by_fit(name, inputs, message):
    module = built(name)
    with pytest.raises(ValueError, match=message):
        module(*inputs)
    with pytest.raises(ValueError, match=message):
        nn.fit(jax.random.key(0), module, inputs, [0, 1], "categorical")
