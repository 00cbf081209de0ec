"""Refuse bad arguments before anything compiles.

Shapes and types are always known. Values are checked here when they are concrete; the loss turns
a bad traced value into NaN.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_EXTRA_KEYS = "shared_keys", "hard_negatives"


class Inputs(NamedTuple):
    """The array arguments of `info_nce`."""

    queries: Any
    keys: Any
    positives: Any
    temperature: Any
    weights: Any
    key_mask: Any
    query_groups: Any
    key_groups: Any
    shared_keys: Any
    hard_negatives: Any
    label_smoothing: Any


def checked(inputs: Inputs, exclude_self: bool) -> Inputs:
    """Return the inputs as arrays, or raise an error that names the one at fault."""
    inputs = Inputs(*(_as_array(name, value) for name, value in inputs._asdict().items()))
    _check_shapes(inputs)
    _check_extra_keys(inputs)
    _check_values(inputs)
    _check_positives(inputs, exclude_self)
    # What changes nothing costs nothing, and a queue may start empty.
    idle = [name for name in _EXTRA_KEYS if np.size(getattr(inputs, name)) == 0]
    idle += ["label_smoothing"] if _known(inputs.label_smoothing) == 0 else []
    return inputs._replace(
        **dict.fromkeys(idle),
        query_groups=_as_ids("query_groups", inputs.query_groups),
        key_groups=_as_ids("key_groups", inputs.key_groups),
    )


def check_count(name: str, value: Any) -> None:
    """Check an option that sets a size."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(
            f"{name} must be a Python integer of at least 1 (static under jit), not {value!r}."
        )


def _as_array(name: str, value: Any) -> Any:
    if value is None and name not in ("queries", "keys", "temperature"):
        return None
    if not isinstance(value, jax.Array):
        # NumPy keeps a constant concrete inside jit, so its value can still be checked.
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        value = jnp.asarray(value) if traced else np.asarray(value)
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{name} must hold real numbers, but its dtype is {value.dtype}.")
    return value


def _as_ids(name: str, ids: Any) -> Any:
    if isinstance(ids, np.ndarray) and not jax.enable_x64.value:
        if (ids.astype(np.int32) != ids).any():
            raise ValueError(
                f"{name} holds ids beyond 32 bits, which JAX would wrap round. Renumber them, "
                "for example with numpy.unique(ids, return_inverse=True)."
            )
        return ids.astype(np.int32)
    return ids


def _check_shapes(inputs: Inputs) -> None:
    for name in ("queries", "keys"):
        shape = getattr(inputs, name).shape
        if len(shape) != 2 or 0 in shape:
            raise ValueError(
                f"{name} must have shape (rows, features) with at least one of each, not {shape}. "
                "Flatten leading axes with reshape(-1, features), or use jax.vmap."
            )
    (num_queries, width), (num_keys, key_width) = inputs.queries.shape, inputs.keys.shape
    if width != key_width:
        raise ValueError(
            f"queries {inputs.queries.shape} and keys {inputs.keys.shape} must have the same "
            "number of features in their last axis."
        )
    for name in ("temperature", "label_smoothing"):
        if shape := np.shape(getattr(inputs, name)):
            raise ValueError(f"{name} must be a scalar, not shape {shape}.")
    for name in ("positives", "weights", "query_groups", "key_mask", "key_groups"):
        value = getattr(inputs, name)
        if value is None:
            continue
        owner, size = ("key", num_keys) if name.startswith("key") else ("query", num_queries)
        if value.shape != (size,):
            raise ValueError(
                f"{name} must have shape ({size},), one value for each {owner}, not {value.shape}."
            )
        if name not in ("weights", "key_mask") and not jnp.issubdtype(value.dtype, jnp.integer):
            raise TypeError(f"{name} must hold integers, but its dtype is {value.dtype}.")


def _check_extra_keys(inputs: Inputs) -> None:
    count, width = inputs.queries.shape
    shared, hard = inputs.shared_keys, inputs.hard_negatives
    if shared is not None and shared.shape[1:] != (width,):
        raise ValueError(
            f"shared_keys must have shape (rows, {width}), like keys, not {shared.shape}. "
            "Negatives that are each query's own go in hard_negatives."
        )
    if hard is not None and (hard.ndim != 3 or hard.shape[::2] != (count, width)):
        raise ValueError(
            f"hard_negatives must have shape ({count}, negatives, {width}), some for each query, "
            f"not {hard.shape}. Negatives for all queries go in shared_keys."
        )


def _known(value: Any) -> np.ndarray | None:
    """The value on the host, unless it is absent, traced or partly on another host."""
    if value is None or isinstance(value, jax.core.Tracer):
        return None
    return np.asarray(value) if getattr(value, "is_fully_addressable", True) else None


def _check_values(inputs: Inputs) -> None:
    temperature = _known(inputs.temperature)
    if temperature is not None and not 0 < float(temperature) < np.inf:
        raise ValueError(
            f"temperature must be positive and finite, not {temperature}. "
            "To learn it, optimise its logarithm."
        )
    smoothing = _known(inputs.label_smoothing)
    if smoothing is not None and not 0 <= float(smoothing) <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {smoothing}.")
    weights = _known(inputs.weights)
    if weights is not None:
        _require((weights >= 0) & np.isfinite(weights), "weights", weights, "finite and at least 0")
    mask = _known(inputs.key_mask)
    if mask is not None:
        _require((mask == 0) | (mask == 1), "key_mask", mask, "True (a real key) or False")


def _check_positives(inputs: Inputs, exclude_self: bool) -> None:
    positives, weights = _known(inputs.positives), _known(inputs.weights)
    if positives is None or (inputs.weights is not None and weights is None):
        return
    left_out = False if weights is None else weights == 0
    _require(
        left_out | (positives >= 0) & (positives < len(inputs.keys)),
        "positives",
        positives,
        f"a row of keys, in the range 0 to {len(inputs.keys) - 1}. "
        "Give a query that has no positive a weight of 0",
    )
    if exclude_self:
        others = left_out | (positives != np.arange(len(positives)))
        _require(others, "positives", positives, "another row, since exclude_self=True")


def _require(fine: np.ndarray, name: str, values: np.ndarray, contract: str) -> None:
    if not fine.all():
        index = np.argmin(fine)
        raise ValueError(f"{name}[{index}] is {values[index]}, but it must be {contract}.")
