"""Refuse bad arguments before anything compiles.

Shapes and types are always known. Values are checked here when they are concrete; the loss turns
a bad traced value into NaN.
"""

from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxcpc.loss.negatives import Negatives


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


def checked(inputs: Inputs) -> Inputs:
    """Return the inputs as arrays, or raise an error that names the one at fault."""
    inputs = Inputs(*(_as_array(name, value) for name, value in inputs._asdict().items()))
    _check_shapes(inputs)
    _check_values(inputs)
    return inputs._replace(
        query_groups=_as_ids("query_groups", inputs.query_groups),
        key_groups=_as_ids("key_groups", inputs.key_groups),
    )


def check_negatives(inputs: Inputs, negatives: Any, num_negatives: Any, key: Any) -> None:
    """Check that the options which choose the negatives fit together."""
    if not isinstance(negatives, str) or negatives not in get_args(Negatives):
        raise ValueError(
            f"negatives must be one of {get_args(Negatives)}, not {negatives!r}. "
            "To sample n of them, pass num_negatives=n and key=."
        )
    if negatives != "all" and inputs.key_groups is None:
        raise ValueError(f"negatives={negatives!r} needs key_groups: one integer id for each key.")
    if num_negatives is not None:
        check_count("num_negatives", num_negatives)
        if key is None:
            raise ValueError("num_negatives draws at random: pass key=jax.random.key(seed) too.")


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
    if inputs.temperature.shape != ():
        raise ValueError(f"temperature must be a scalar, not shape {inputs.temperature.shape}.")
    if inputs.positives is None and num_queries > num_keys:
        raise ValueError(
            f"By default query i picks key i, but there are {num_queries} queries and only "
            f"{num_keys} keys. Pass positives: the row of keys for each query."
        )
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
    weights = _known(inputs.weights)
    if weights is not None:
        _require((weights >= 0) & np.isfinite(weights), "weights", weights, "finite and at least 0")
    mask = _known(inputs.key_mask)
    if mask is not None:
        _require((mask == 0) | (mask == 1), "key_mask", mask, "True (a real key) or False")
    positives = _known(inputs.positives)
    if positives is not None and (inputs.weights is None or weights is not None):
        fine = (positives >= 0) & (positives < len(inputs.keys))
        _require(
            fine if weights is None else fine | (weights == 0),
            "positives",
            positives,
            f"a row of keys, in the range 0 to {len(inputs.keys) - 1}. "
            "Give a query that has no positive a weight of 0",
        )


def _require(fine: np.ndarray, name: str, values: np.ndarray, contract: str) -> None:
    if not fine.all():
        index = np.argmin(fine)
        raise ValueError(f"{name}[{index}] is {values[index]}, but it must be {contract}.")
