"""Encode a batch that is too large for the encoder's activations, and keep its exact gradient.

A contrastive loss couples every example, so gradients of small batches cannot be accumulated.
Instead each chunk is encoded without keeping its activations, the loss sees all the features, and
the backward pass encodes each chunk again. This is gradient caching (Gao et al. 2021), which in
JAX is a `scan` over a `checkpoint`.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcpc.loss.checks import check_count


def encode_in_chunks(encode: Callable[[Any], Any], batch: Any, *, chunk_size: int) -> Any:
    """`encode(batch)`, holding the activations of only `chunk_size` examples at a time.

    The value and its gradients, in the batch and in whatever `encode` closes over, are those of
    the whole batch. The price is one more forward pass.

    Args:
        encode: Maps examples to their features, on the leading axis of an array or of a pytree
            of arrays. It must treat each example alone, so batch normalisation has to use its
            stored statistics. For dropout, put one random key an example into `batch`.
        batch: An array, or a pytree of arrays, with the examples on the leading axis.
        chunk_size: The most examples encoded at once. It need not divide the batch. Sharded
            arrays give every device an equal part of each chunk, and at least one example.

    >>> batch, matrix = jnp.ones((10, 3)), jnp.ones((3, 2))
    >>> encode_in_chunks(lambda chunk: chunk @ matrix, batch, chunk_size=4).shape
    (10, 2)
    """
    return scan_chunks(lambda _, chunk: (None, encode(chunk)), None, batch, chunk_size)[1]


def scan_chunks(
    step: Callable[[Any, Any], tuple[Any, Any]], state: Any, batch: Any, chunk_size: int
) -> tuple[Any, Any]:
    """`encode_in_chunks` for `step(state, chunk) -> (state, features)`, as in `jax.lax.scan`.

    All chunks have one size, so that the encoder is compiled once. The last may therefore overlap
    the one before it, which unlike padding copies nothing and invents no example.
    """
    check_count("chunk_size", chunk_size)
    count = _count_examples(batch)
    if count <= chunk_size:
        return step(state, batch)
    batch = jax.tree.map(jnp.asarray, batch)
    devices = math.gcd(count, max(map(_devices, jax.tree.leaves(batch))))
    each = count // devices
    chunks = -(-each // max(chunk_size // devices, 1))
    rows = -(-each // chunks)

    def take(array: Array, start: Array) -> Array:
        by_device = array.reshape(devices, each, *array.shape[1:])
        chunk = jax.lax.dynamic_slice_in_dim(by_device, start, rows, axis=1)
        return chunk.reshape(devices * rows, *array.shape[1:])

    def encode(state: Any, start: Array) -> tuple[Any, Any]:
        return step(state, jax.tree.map(lambda array: take(array, start), batch))

    def join(features: Array) -> Array:
        if features.shape[1:2] != (devices * rows,):
            raise ValueError(
                f"encode must return one row for each example, but a chunk of {devices * rows} "
                f"gave shape {features.shape[1:]}. Take means over the batch outside it."
            )
        rest = features.shape[2:]
        features = features.reshape(chunks, devices, rows, *rest).swapaxes(0, 1)
        features = features.reshape(devices, chunks * rows, *rest)
        if overlap := chunks * rows - each:
            last = (chunks - 1) * rows
            features = jnp.concatenate([features[:, :last], features[:, last + overlap :]], axis=1)
        return features.reshape(count, *rest)

    starts = jnp.minimum(jnp.arange(chunks) * rows, each - rows)
    state, features = jax.lax.scan(jax.checkpoint(encode, prevent_cse=False), state, starts)
    return state, jax.tree.map(join, features)


def _count_examples(batch: Any) -> int:
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(batch)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(
            f"Every array in batch must have the examples on its leading axis, but the shapes "
            f"are {shapes}. Let encode close over anything that the examples share."
        )
    return shapes[0][0]


def _devices(array: Array) -> int:
    """Into how many parts the leading axis may be split. Automatic axes do not tell."""
    sharding = jax.typeof(array).sharding
    axes = [*jax.tree.leaves(sharding.spec[0]), *sharding.mesh.auto_axes]
    return math.prod(sharding.mesh.shape[axis] for axis in axes)
