"""What the sequence models share: checks, masks, attention and pooling.

Padding may be anywhere and hold anything: it is replaced before use, and positions count only
real steps.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float


def check_sequences(
    x: Any, mask: Any, *, tokens: int | None, features: int = 0, max_length: int | None = None
) -> None:
    """Check shapes, and values too unless they are traced."""
    if tokens is not None and (x.ndim != 2 or not jnp.issubdtype(x.dtype, jnp.integer)):
        raise ValueError(
            f"Token ids must be integers of shape (rows, steps), not {x.dtype}{list(x.shape)}."
        )
    if tokens is None and (x.ndim != 3 or x.shape[-1] != features):
        raise ValueError(
            f"Sequences must have shape (rows, steps, {features}), not {x.shape}. Use x[..., None] "
            "for one series, or build the model with tokens=True for token ids."
        )
    if max_length is not None and x.shape[1] > max_length:
        raise ValueError(
            f"The sequences have {x.shape[1]} steps, but the model allows {max_length}. "
            "Cut them, or use a model with a larger max_length."
        )
    if mask is not None and mask.shape != x.shape[:2]:
        raise ValueError(f"The mask must have shape {x.shape[:2]}, not {mask.shape}.")
    if isinstance(x, jax.core.Tracer) or isinstance(mask, jax.core.Tracer):
        return
    x, mask = np.asarray(x), np.ones(x.shape[:2]) if mask is None else np.asarray(mask)
    if not np.all((mask == 0) | (mask == 1)):
        raise ValueError("The mask must be 1 at real steps and 0 at padding, and nothing else.")
    if tokens is not None and (outside := ((x < 0) | (x >= tokens)) & (mask == 1)).any():
        raise ValueError(
            f"Row {np.argwhere(outside)[0, 0]} has the token id {x[outside][0]}, but the "
            f"vocabulary runs from 0 to {tokens - 1}. Use the model's own tokenizer, and mask "
            "the padding."
        )


def check_pooling(pooling: str | None, allowed: tuple[str | None, ...]) -> str | None:
    if pooling not in allowed:
        raise ValueError(f"pooling must be one of {allowed}, not {pooling!r}.")
    return pooling


def without_padding(x: Any, mask: Any) -> tuple[jax.Array, jax.Array]:
    """`x` with zeros for padding, and the mask as booleans."""
    mask = jnp.ones(x.shape[:2], bool) if mask is None else jnp.asarray(mask) != 0
    return jnp.where(mask if x.ndim == 2 else mask[..., None], x, 0), mask


def positions(mask: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.cumsum(mask, axis=1) - 1, 0)


def attend(
    queries: Float[Array, "rows steps width"],
    keys: Float[Array, "rows steps width"],
    values: Float[Array, "rows steps width"],
    mask: Bool[Array, "rows steps"],
    *,
    heads: int,
    causal: bool = False,
) -> Float[Array, "rows steps width"]:
    rows, steps, width = queries.shape
    q, k, v = (a.reshape(rows, steps, heads, -1).swapaxes(1, 2) for a in (queries, keys, values))
    visible = mask[:, None, None, :]
    if causal:
        visible &= jnp.tri(steps, dtype=bool)[None, None]
    scores = (q * (width // heads) ** -0.5) @ k.swapaxes(2, 3)
    shares = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(scores.dtype).min))
    return (shares @ v).swapaxes(1, 2).reshape(rows, steps, width)


def pool(states: jax.Array, mask: jax.Array, pooling: str | None) -> jax.Array:
    """One vector for each row, from its real steps; or, for None, every step's."""
    states = jnp.where(mask[..., None], states, 0)
    if pooling is None:
        return states
    if pooling == "mean":
        return states.sum(axis=1) / jnp.maximum(mask.sum(axis=1, keepdims=True), 1)
    first = jnp.argmax(mask, axis=1)
    last = mask.shape[1] - 1 - jnp.argmax(mask[:, ::-1], axis=1)
    index = first if pooling == "first" else last
    return jnp.take_along_axis(states, index[:, None, None], axis=1)[:, 0]
