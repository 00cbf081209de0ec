"""A CPC model's loss on a batch, for each choice of negatives."""

import functools
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxcpc.loss import InfoNCEMetrics, info_nce_with_metrics
from jaxcpc.loss.chunks import scan_chunks
from jaxcpc.models.cpc import CPC, Pairs

_RULES: dict[str, Any] = {
    "batch": "all",
    "same_example": "same_group",
    "other_examples": "other_groups",
    "same_group": "same_group",
}


class CPCMetrics(NamedTuple):
    """Means over every device. `losses` and `accuracies` have one entry a prediction step."""

    loss: Array
    accuracy: Array
    bound: Array
    """log N − loss in nats. It is 0 at chance."""
    losses: Array
    accuracies: Array
    counts: Array
    """How many predictions each step made. Where it is 0, so are the two above."""


def check_negatives(negatives: Any) -> None:
    is_count = isinstance(negatives, int | np.integer) and not isinstance(negatives, bool)
    if not (negatives > 0 if is_count else isinstance(negatives, str) and negatives in _RULES):
        raise ValueError(
            f"negatives must be one of {', '.join(_RULES)}, or how many to sample, "
            f"not {negatives!r}."
        )


def cpc_loss(
    key: Array,
    model: CPC,
    batch: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    negatives: str | int = "batch",
    axis_name: Hashable | None = None,
    chunk_size: int | None = None,
) -> tuple[Array, CPCMetrics]:
    """The InfoNCE loss of all the model's predictions on a batch, and its `CPCMetrics`.

    Args:
        key: For augmentation and sampled negatives; the same one on every device.
        model: Any `CPC`.
        batch: This device's examples.
        lengths: How much of each example's time axis is real. What follows is padding, and is
            never a positive or a negative. A length of 0 leaves an example out.
        groups: One integer an example, such as its speaker, for "same_group".
        negatives: The latents of the whole "batch", of the "same_example", of the
            "other_examples" or of the "same_group"; or how many to sample from the batch.
        axis_name: A `pmap` or `shard_map` axis over which the batch is split.
        chunk_size: Keep the activations of only this many examples at a time, and compute them
            again for the gradient, which stays that of the whole batch.

    >>> from flax import nnx
    >>> from jaxcpc import SequenceCPC
    >>> model = SequenceCPC(3, steps=4, rngs=nnx.Rngs(0))
    >>> loss, metrics = nnx.jit(cpc_loss)(jax.random.key(0), model, np.ones((2, 20, 3)))
    >>> metrics.accuracies.shape
    (4,)
    """
    check_negatives(negatives)
    if negatives == "same_group" and groups is None:
        raise ValueError('negatives="same_group" needs `groups`: one integer an example.')

    def total(local: Array) -> Array:
        return local if axis_name is None else jax.lax.psum(local, axis_name)

    # Numbering examples over all devices makes the draws independent of how many there are.
    size = np.shape(batch)[0]
    examples = jnp.arange(size) + (0 if axis_name is None else size * jax.lax.axis_index(axis_name))
    augment_key, sample_key = jax.random.split(key)
    keys = jax.vmap(functools.partial(jax.random.fold_in, augment_key))(examples)
    if chunk_size is None:
        pairs = model.pairs(batch, lengths, keys)
    else:
        pairs = _pairs_in_chunks(model, (batch, lengths, keys), chunk_size)

    if negatives == "same_example":
        loss, metrics = _within_examples(pairs)
        loss = total(loss) / jnp.maximum(total(metrics.weights.sum()), 1)
    else:
        ids = jnp.asarray(groups) if negatives == "same_group" else examples
        loss, metrics = _across_examples(sample_key, pairs, ids, negatives, axis_name)

    steps = (pairs.ahead[:, None] == np.unique(pairs.ahead)[None, :]).astype(np.float32)
    chance = jnp.log(jnp.maximum(metrics.candidates, 1))
    columns = jnp.stack([metrics.weights, metrics.losses, metrics.hits, chance]).astype(loss.dtype)
    sums = total(jnp.matmul(columns.reshape(4, size, -1).sum(1), steps, precision="highest"))
    counts, losses, hits, chances = sums
    each, overall = jnp.maximum(counts, 1), jnp.maximum(counts.sum(), 1)
    mean = jax.lax.stop_gradient(loss)
    bound = chances.sum() / overall - mean
    return loss, CPCMetrics(mean, hits.sum() / overall, bound, losses / each, hits / each, counts)


def _pairs_in_chunks(model: CPC, examples: tuple, chunk_size: int) -> Pairs:
    """Dropout's counters pass from chunk to chunk, so that each has masks of its own."""
    graph, (counters, rest) = nnx.graphdef(model), nnx.state(model, nnx.RngCount, ...)
    places: list[np.ndarray] = []

    def step(counters: Any, chunk: tuple) -> tuple[Any, tuple]:
        copy = nnx.merge(graph, counters, rest, copy=True)
        pairs = copy.pairs(*chunk)
        counters, after = nnx.state(copy, nnx.RngCount, ...)
        if any(map(operator.is_not, jax.tree.leaves(rest), jax.tree.leaves(after))):
            raise ValueError(
                "chunk_size needs a model that treats each example alone, and this one updates "
                "its own variables, as batch norm does. Use layer norm, or no chunks."
            )
        places[:] = pairs.positives, pairs.ahead
        return counters, pairs[:3]

    counters, (queries, keys, mask) = scan_chunks(step, counters, examples, chunk_size)
    nnx.update(model, counters)
    return Pairs(queries, keys, mask, *places)


def _within_examples(pairs: Pairs) -> tuple[Array, InfoNCEMetrics]:
    """The summed loss. One small problem an example skips the scores that a mask would hide."""

    def one(queries: Array, keys: Array, mask: Array) -> tuple[Array, InfoNCEMetrics]:
        positives, weights = np.maximum(pairs.positives, 0), pairs.positives >= 0
        return info_nce_with_metrics(queries, keys, positives, weights=weights, key_mask=mask)

    losses, metrics = jax.vmap(one)(pairs.queries, pairs.keys, pairs.key_mask)
    return losses @ metrics.weights.sum(1), metrics


def _across_examples(
    key: Array, pairs: Pairs, ids: Array, negatives: str | int, axis_name: Hashable | None
) -> tuple[Array, InfoNCEMetrics]:
    size, latents, features = pairs.keys.shape
    options: dict[str, Any] = {}
    if not isinstance(negatives, str):
        options = {"num_negatives": int(negatives), "key": key}
    elif negatives != "batch":
        options = {"negatives": _RULES[negatives], "key_groups": jnp.repeat(ids, latents)}
    positives = latents * np.arange(size)[:, None] + np.maximum(pairs.positives, 0)[None, :]
    return info_nce_with_metrics(
        pairs.queries.reshape(-1, features),
        pairs.keys.reshape(-1, features),
        positives.reshape(-1),
        axis_name=axis_name,
        weights=np.tile(pairs.positives >= 0, size),
        key_mask=pairs.key_mask.reshape(-1),
        **options,
    )
