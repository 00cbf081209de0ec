"""The sweep that runs the Pallas kernels: one pass for the queries, and one for the keys.

A tile on chip cannot wait for its row's normaliser, so the keys' gradient scores the tiles again:
four matrix products where the XLA sweep takes three, but no score ever reaches main memory.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcpc.loss.fused import Features, Softmax, Weights, with_positives
from jaxcpc.loss.negatives import Rows, Rule
from jaxcpc.loss.tiles import Other, Own, Totals


def fits_gpu(dtype: Any, features: int) -> bool:
    """Tensor cores would round float32, and shared memory holds three tiles of 512 features."""
    return dtype == jnp.bfloat16 and features <= 512


def most_on_tpu(dtype: Any) -> int:
    """How many features the smallest tile can hold in the 16 MB that a TPU lends a kernel."""
    return 4096 if dtype == jnp.bfloat16 else 2048


def tpu_tile(dtype: Any, features: int) -> int:
    """The rows of a tile. Larger ones get half the features' room, as their scores take more."""
    fitting = (rows for rows in (512, 256) if rows * features <= 64 * most_on_tpu(dtype))
    return next(fitting, 128)


def sweep_tiles(
    features: Features,
    scale: Array,
    weights: Weights | None,
    rule: Rule,
    rows: Rows,
    *,
    block_size: int,
) -> tuple[Softmax, Features | None]:
    """Score every query against every key, a tile at a time."""
    queries, keys, _ = features
    stream = partial(
        _stream, negatives=rule.negatives, gradient=weights is not None, tile=block_size
    )
    query_ids = _ids(rows.positives, rows.groups)
    key_ids = _ids(jnp.arange(len(keys), dtype=jnp.int32), rule.groups)
    real = jnp.ones(len(keys), bool) if rule.mask is None else rule.mask

    totals, on_queries = stream(
        queries,
        Own(*query_ids, jnp.full(len(queries), scale)),
        keys,
        Other(*key_ids, jnp.where(real, jnp.float32(0), jnp.inf), real.astype(jnp.float32)),
    )
    peak = jnp.maximum(totals.largest, totals.positive)
    shrink = jnp.exp((totals.largest - peak) * scale)
    hits = totals.positive > totals.largest
    softmax = Softmax((peak - totals.positive) * scale, totals.mass * shrink, hits)
    if weights is None:
        return softmax, None

    share = weights.per_odds(softmax)
    totals, on_keys = stream(
        keys, Own(*key_ids, jnp.full(len(keys), scale)), queries, Other(*query_ids, peak, share)
    )
    # No product exceeds its query's peak, except by the rounding of this second pass.
    regrow = jnp.where(real, jnp.exp(jnp.minimum(totals.largest, 0) * scale), 0)
    gradients = Features((share * shrink)[:, None] * on_queries, regrow[:, None] * on_keys)
    return softmax, with_positives(gradients, features, rows.positives, -share * softmax.mass)


def _ids(index: Array, groups: Array | None) -> tuple[Array, Array]:
    return index, jnp.zeros_like(index) if groups is None else groups


def _stream(*arguments: Any, tile: int, **options: Any) -> tuple[Totals, Any]:
    # Pallas takes a third of a second to import.
    from jaxcpc.loss import kernel_gpu, kernel_tpu

    on_tpu = partial(kernel_tpu.stream, tile=tile, **options)
    branches = {"tpu": on_tpu, "cpu": partial(on_tpu, interpret=True)}
    if fits_gpu(arguments[0].dtype, arguments[0].shape[1]):
        branches["cuda"] = partial(kernel_gpu.stream, **options)
    return jax.lax.platform_dependent(*arguments, **branches)
