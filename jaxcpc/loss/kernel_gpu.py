"""The tile kernel for a Hopper GPU, in Pallas on Mosaic GPU.

One warpgroup holds 64 own rows in shared memory while two buffers of other rows fill in turn.
Its registers hold at most 256 features of the gradient, so wider rows are shared between programs,
each of which scores the tile again.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxcpc.loss.negatives import Negatives
from jaxcpc.loss.tiles import LOWEST, Other, Own, Totals, fold, pad

_TILE = 64
_STAGES = 2
_MOST_PIECES = 4


def stream(
    own_rows: Array,
    own: Own,
    other_rows: Array,
    other: Other,
    *,
    negatives: Negatives,
    gradient: bool,
    interpret: Any = None,
) -> tuple[Totals, Array | None]:
    """Stream the other rows past the own rows; see `tiles`."""
    count, features = own_rows.shape
    parts = pl.cdiv(features, _MOST_PIECES * _TILE)
    pieces = pl.cdiv(features, parts * _TILE)
    width = parts * pieces * _TILE
    own_rows, own = pad(own_rows, own, _TILE, width)
    other_rows, other = pad(other_rows, other, _TILE, width)
    steps = len(other_rows) // _TILE
    if not gradient:
        parts, pieces = 1, 0

    def kernel(own_source: Any, other_source: Any, *refs: Any) -> None:
        *outputs, own_buffers, other_buffers, odds_tile, own_ready, other_ready = refs
        mine, part = _tile(jax.lax.axis_index("rows")), jax.lax.axis_index("parts")

        def fetch(step: Any, slot: Any) -> None:
            for source, buffer in zip(other_source, other_buffers, strict=True):
                ready = other_ready.at[slot]
                plgpu.copy_gmem_to_smem(source.at[_tile(step)], buffer.at[slot], ready)

        for source, buffer in zip(own_source, own_buffers, strict=True):
            plgpu.copy_gmem_to_smem(source.at[mine], buffer, own_ready)
        for step in range(min(_STAGES, steps)):
            fetch(step, step)
        plgpu.barrier_wait(own_ready)
        own_tile, own = own_buffers[0], Own(*(buffer[...] for buffer in own_buffers[1:]))

        def take(step: Array, carry: tuple) -> tuple:
            totals, gradients = carry
            slot = jax.lax.rem(step, jnp.int32(_STAGES))
            plgpu.barrier_wait(other_ready.at[slot])
            others = other_buffers[0].at[slot]
            values = Other(*(buffer[slot] for buffer in other_buffers[1:]))
            products = _scores(own_tile, others)
            totals, odds, shrink = fold(totals, products, own, values, negatives)
            if gradient:
                odds_tile[...] = odds.astype(odds_tile.dtype)
                plgpu.commit_smem()
                shrink = jax.lax.broadcast_in_dim(shrink, odds.shape, (0,))
                gradients = [
                    so_far * shrink + _product(odds_tile, others.at[:, _tile(part * pieces + i)])
                    for i, so_far in enumerate(gradients)
                ]
            plgpu.commit_smem()  # Every warp must have read the slot before it is filled again.
            pl.when(step + _STAGES < steps)(lambda: fetch(step + _STAGES, slot))
            return totals, gradients

        totals = Totals(*(jnp.full(_TILE, value, jnp.float32) for value in (LOWEST, 0, 0)))
        gradients = [jnp.zeros((_TILE, _TILE), jnp.float32)] * pieces
        totals, gradients = jax.lax.fori_loop(0, steps, take, (totals, gradients))
        for ref, value in zip(outputs[:3], totals, strict=True):
            ref[part, mine] = value
        for i, value in enumerate(gradients):
            outputs[3][mine, _tile(part * pieces + i)] = value

    owns, others = [own_rows, *own], [other_rows, *other]
    shapes = [(parts, len(own_rows))] * 3 + [own_rows.shape] * gradient
    outputs = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        scratch_types=[
            [plgpu.SMEM((_TILE, *array.shape[1:]), array.dtype) for array in owns],
            [plgpu.SMEM((_STAGES, _TILE, *array.shape[1:]), array.dtype) for array in others],
            plgpu.SMEM((_TILE, _TILE), own_rows.dtype),
            plgpu.Barrier(num_arrivals=len(owns)),
            plgpu.Barrier(num_arrivals=len(others), num_barriers=_STAGES),
        ],
        grid=(len(own_rows) // _TILE, parts),
        grid_names=("rows", "parts"),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=interpret,
    )(owns, others)
    totals = Totals(*(vector[0, :count] for vector in outputs[:3]))
    return totals, outputs[3][:count, :features] if gradient else None


def _tile(index: Any) -> Any:
    return pl.ds(index * _TILE, _TILE)


def _scores(own: Any, others: Any) -> Array:
    return _product(own, others.transpose((1, 0)))


def _product(left: Any, right: Any) -> Array:
    def multiply(accumulator: Any) -> Array:
        plgpu.wgmma(accumulator, left, right)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((_TILE, _TILE), jnp.float32))
