"""Modules for tests, without the second or so that Flax's initialisers compile for each shape."""

import jax
import numpy as np
from flax import nnx


def filled(build, seed=0, trained=False):
    """`build(rngs)` with weights from NumPy. Unless `trained`, its biases are zero, as Flax's."""
    graph, state = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
    generator = np.random.default_rng(seed)

    def draw(path, leaf):
        name = jax.tree_util.keystr(path)
        if "lora_b" in name or ("bias" in name and not trained):
            return np.zeros(leaf.shape, leaf.dtype)
        values = generator.normal(size=leaf.shape) / np.sqrt(np.prod(leaf.shape[:-1]))
        return np.asarray(np.ones(leaf.shape) if "scale" in name else values, leaf.dtype)

    return nnx.merge(graph, jax.device_put(jax.tree.map_with_path(draw, state)))


def linear(inputs, outputs, **options):
    return filled(lambda rngs: nnx.Linear(inputs, outputs, rngs=rngs), **options)
