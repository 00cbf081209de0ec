"""The tile kernel for a TPU, in Pallas on Mosaic. On a CPU it runs in interpret mode."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from jaxcpc.loss.negatives import Negatives
from jaxcpc.loss.tiles import LOWEST, Other, Own, Totals, fold, pad

_LANES = 128


def stream(
    own_rows: Array,
    own: Own,
    other_rows: Array,
    other: Other,
    *,
    negatives: Negatives,
    gradient: bool,
    tile: int,
    interpret: bool = False,
) -> tuple[Totals, Array | None]:
    """Stream the other rows past the own rows; see `tiles`."""
    count, features = own_rows.shape
    tile = pl.cdiv(tile, _LANES) * _LANES
    own_rows, own = pad(own_rows, own, tile, _LANES)
    other_rows, other = pad(other_rows, other, tile, _LANES)
    width = own_rows.shape[1]
    # A bfloat16 product is exact in one pass, and Mosaic refuses to be asked for more.
    precision = "default" if own_rows.dtype == jnp.bfloat16 else "highest"

    def product(left: Array, right: Array, axis: int) -> Array:
        axes = ((1,), (axis,)), ((), ())
        return jax.lax.dot_general(left, right, axes, precision, jnp.float32)

    def read(refs: Any) -> Any:
        return type(refs)(*(ref[...] for ref in refs))

    # The output blocks stay on chip along the last grid axis, so they are the accumulators.
    def kernel(
        own_ref: Any, own: Any, other_ref: Any, other: Any, totals: Any, gradients: Any
    ) -> None:
        @pl.when(pl.program_id(1) == 0)
        def _start() -> None:
            for ref, value in zip((*totals, gradients), (LOWEST, 0, 0, 0), strict=True):
                if ref is not None:
                    ref[...] = jnp.full(ref.shape, value, jnp.float32)

        others = other_ref[...]
        products = product(own_ref[...], others, 1)
        new, odds, shrink = fold(read(totals), products, read(own), read(other), negatives)
        for ref, value in zip(totals, new, strict=True):
            ref[...] = value
        if gradient:
            gradients[...] = gradients[...] * shrink + product(odds.astype(others.dtype), others, 0)

    own_block = pl.BlockSpec((tile, width), lambda i, j: (i, 0))
    own_value = pl.BlockSpec((tile, 1), lambda i, j: (i, 0))
    other_block = pl.BlockSpec((tile, width), lambda i, j: (j, 0))
    other_value = pl.BlockSpec((1, tile), lambda i, j: (0, j))
    column = jax.ShapeDtypeStruct((len(own_rows), 1), jnp.float32)
    totals, gradients = pl.pallas_call(
        kernel,
        grid=(len(own_rows) // tile, len(other_rows) // tile),
        in_specs=(own_block, Own(*[own_value] * 3), other_block, Other(*[other_value] * 4)),
        out_specs=(Totals(*[own_value] * 3), own_block if gradient else None),
        out_shape=(
            Totals(*[column] * 3),
            jax.ShapeDtypeStruct(own_rows.shape, jnp.float32) if gradient else None,
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name="info_nce",
    )(own_rows, Own(*(v[:, None] for v in own)), other_rows, Other(*(v[None, :] for v in other)))
    return Totals(*(v[:count, 0] for v in totals)), gradients[
        :count, :features
    ] if gradient else None
