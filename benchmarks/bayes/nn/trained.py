"""Image classifiers trained the ordinary way, with Optax, for benchmarks of post-hoc methods."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

from benchmarks.cpc.common import fashion
from jaxbayes import nn

BATCH = 128
Labelled = tuple[np.ndarray, np.ndarray]


class Images(NamedTuple):
    train: Labelled
    validation: Labelled
    test: Labelled
    unfamiliar: np.ndarray
    epochs: int


class MLP(nnx.Module):
    def __init__(self, side: int, rngs: nnx.Rngs) -> None:
        self.net = nn.MLP(side**2, [128, 64], 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.net(x.reshape(len(x), -1))


class CNN(nnx.Module):
    def __init__(self, side: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, 8, (3, 3), rngs=rngs)
        self.second = nnx.Conv(8, 16, (3, 3), rngs=rngs)
        self.net = nn.MLP(16 * (side // 4) ** 2, [64], 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in (self.first, self.second):
            x = nnx.avg_pool(nnx.relu(layer(x)), (2, 2), (2, 2))
        return self.net(x.reshape(len(x), -1))


def images(name: str, folder: Path) -> Images:
    """Each of the two data sets, resized, is unfamiliar to networks trained on the other."""
    from sklearn.datasets import load_digits

    pixels, digits = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(digits))
    x, y = np.float32(pixels[order].reshape(-1, 8, 8, 1) / 16), digits[order]
    clothes, test = ((np.float32(a[..., None]) / 255, b) for a, b, _ in fashion(folder))

    def resized(x: np.ndarray, side: int) -> np.ndarray:
        return np.asarray(jax.image.resize(x[:300], (300, side, side, 1), "linear"))

    if name == "digits":
        parts = zip(np.split(x, [1000, 1200]), np.split(y, [1000, 1200]), strict=True)
        return Images(*parts, resized(test[0], 8), epochs=100)
    parts = zip(*(np.split(a, [59_000]) for a in clothes), strict=True)
    return Images(*parts, (test[0][:1500], test[1][:1500]), resized(x, 28), epochs=6)


def train(module: nnx.Module, data: Labelled, epochs: int) -> float:
    """Train in place with AdamW, and return the CPU seconds of an epoch, less compilation."""
    graph, params = nnx.split(module)
    optimizer, (x, y) = optax.adamw(2e-3), data

    @jax.jit
    def step(params: Any, state: Any, x: jax.Array, y: jax.Array) -> Any:
        def loss(params: Any) -> jax.Array:
            logits = nnx.merge(graph, params)(x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    state, generator = optimizer.init(params), np.random.default_rng(0)
    jax.block_until_ready(step(params, state, x[:BATCH], y[:BATCH]))
    start = time.process_time()
    for _ in range(epochs):
        for rows in generator.permutation(len(y))[len(y) % BATCH :].reshape(-1, BATCH):
            params, state = step(params, state, x[rows], y[rows])
        jax.block_until_ready(params)
    nnx.update(module, params)
    return (time.process_time() - start) / epochs


def trained(kind: Any, data: Images, cache: Path) -> Any:
    """The network, with its weights from `cache` if they are there."""
    module = kind(data.train[0].shape[1], nnx.Rngs(0))
    structure = jax.tree.structure(nnx.state(module))
    if cache.exists():
        nnx.update(module, jax.tree.unflatten(structure, list(np.load(cache).values())))
    else:
        train(module, data.train, data.epochs)
        cache.parent.mkdir(parents=True, exist_ok=True)
        np.savez(cache, *jax.tree.leaves(nnx.state(module)))
    return module
