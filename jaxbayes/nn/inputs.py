"""Checks on x, and the change from its raw units to the network's."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core.backend import float_dtype
from jaxbayes.core.batches import BATCH_VALUES


class Block(NamedTuple):
    """Some rows of the data, as the user gave them."""

    x: Any
    y: Any
    mask: Any = None
    weight: Any = None
    row_numbers: Any = None  # each row's number in the whole data, if this is only a part
    real: int | None = None  # how many rows are not padding, if some are


class Units(NamedTuple):
    """The network sees `(raw - shift) / scale`."""

    shift: np.ndarray
    scale: np.ndarray

    @classmethod
    def identity(cls) -> "Units":
        return cls(np.zeros(()), np.ones(()))

    @classmethod
    def of(cls, values: np.ndarray, counts: np.ndarray | None = None) -> "Units":
        """Zero mean and unit variance for each column (the last axis), leaving out padding."""
        values = values.reshape(len(values), 1) if values.ndim == 1 else values
        axes = tuple(range(values.ndim - 1))
        where: Any = True if counts is None else (counts > 0) | ~counts.any(axes, keepdims=True)
        shift = values.mean(axes, np.float64, where=where)
        scale = values.std(axes, np.float64, where=where)
        return cls(shift, np.where(scale > 1e-12 * np.abs(shift), scale, 1.0))

    @property
    def is_identity(self) -> bool:
        return bool(np.all(self.shift == 0) and np.all(self.scale == 1))

    def apply(self, raw: Any) -> Any:
        shift, scale = (np.array(a, ndmin=raw.ndim) for a in self)
        return (raw - shift) / scale

    def undo(self, values: Any) -> Any:
        shift, scale = (np.array(a, ndmin=values.ndim) for a in self)
        return values * scale + shift


def working(array: Any) -> np.ndarray:
    """`array` in JAX's current precision."""
    array = np.asarray(array)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def numbers(name: str, values: Any) -> np.ndarray:
    """`values` as an array of real numbers with at least one row."""
    if isinstance(values, jax.core.Tracer):
        raise TypeError(
            f"{name} is traced, but fit, predict and evaluate work through their rows on the host. "
            "Under jit, grad or vmap, use posterior.apply(x)."
        )
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries. Fill them in or drop their rows.")
    try:
        array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        if array.dtype.kind in "OV":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        if not has_strings(values):
            raise ValueError(
                f"{name} must be a rectangular array of numbers, with no missing value ({error}). "
                "Pad sequences to one length, and pass several inputs as a tuple or a dict."
            ) from None
        array = np.asarray("")
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} must hold real numbers, not {'text' if has_strings(array) else array.dtype}. "
            'Tokenize text and encode categories first. Labels may be strings with "categorical".'
        )
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} must have at least one row, but its shape is {array.shape}.")
    return array


def has_strings(values: Any) -> bool:
    array = np.asarray(values, None if hasattr(values, "shape") else object)
    if array.dtype.kind != "O":
        return array.dtype.kind in "STU"
    return any(isinstance(value, str | bytes) for value in array.flat)


def require_finite(name: str, array: Any, index: Any = None) -> None:
    """`index` has each row's number, if the array is a part of the data."""
    if isinstance(array, np.ndarray) and array.dtype.kind == "f" and not np.isfinite(array).all():
        first = np.argwhere(~np.isfinite(array))[0].tolist()
        place = first if index is None else [int(index[first[0]]), *first[1:]]
        raise ValueError(
            f"{name} has NaN or infinite values; {'the first' if index is None else 'one'} is "
            f"{name}{place} = {array[*first]}. Drop those rows or fill them in."
        )


def map_inputs(function: Callable[[str, Any], Any], x: Any) -> Any:
    """`function(name, array)` of `x`, or of each array if it is a tuple or a dict."""
    if isinstance(x, Mapping):
        return {name: function(f"x[{name!r}]", values) for name, values in x.items()}
    if isinstance(x, tuple):
        return tuple(function(f"x[{i}]", values) for i, values in enumerate(x))
    return function("x", x)


def read_inputs(x: Any) -> Any:
    """`x` as an array, or as a tuple or dict of arrays with the same rows. Nothing is copied."""
    x = map_inputs(numbers, x)
    lengths = [len(array) for array in jax.tree.leaves(x)]
    if len(set(lengths)) != 1:
        raise ValueError(f"The arrays in x must have the same number of rows, not {lengths}.")
    return x


def blank(inputs: Any) -> Any:
    """Arrays with no rows, which record the form of `inputs` and none of their values."""
    return jax.tree.map(lambda a: np.zeros((0, *a.shape[1:]), a.dtype), inputs)


def like(inputs: Any, example: Any) -> Any:
    """`inputs`, checked against the form of those that were fitted. Sequences may be any length."""

    def describe(tree: Any) -> str:
        return str(jax.tree.map(lambda a: ["rows", *a.shape[1:]], tree)).replace("'rows'", "rows")

    if isinstance(example, np.ndarray) and example.shape == (0, 1):
        inputs = inputs[:, None] if getattr(inputs, "ndim", 0) == 1 else inputs
    structures = {jax.tree.structure(inputs), jax.tree.structure(example)}
    if len(structures) > 1 or any(
        new.ndim != old.ndim
        for new, old in zip(jax.tree.leaves(inputs), jax.tree.leaves(example), strict=True)
    ):
        raise ValueError(
            f"x has the form {describe(inputs)}, but the fit had {describe(example)}. Pass the "
            "same inputs, each with a first axis of rows: x[None] for a single one."
        )
    return inputs


def column_names(x: Any) -> list[str] | None:
    return [str(name) for name in x.columns] if hasattr(x, "columns") else None


def is_mask(array: np.ndarray, inputs: Any) -> bool:
    """Whether `array` is of zeros and ones, and comes with another input."""
    return len(jax.tree.leaves(inputs)) > 1 and bool(np.all((array == 0) | (array == 1)))


def padding_mask(inputs: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """The input that says which steps of a (rows, steps) grid are real, if there is one."""
    if isinstance(inputs, dict):
        candidates = [array for name, array in inputs.items() if "mask" in name]
    else:
        candidates = jax.tree.leaves(inputs)[1:2]
    matching = [a for a in candidates if a.shape == shape and a.ndim > 1 and is_mask(a, inputs)]
    return matching[0] if matching else None


def convert(inputs: Any, units: list[Units | None], dtype: Any, index: Any = None) -> Any:
    """Inputs as the network takes them. An array without units, such as token ids, is kept."""
    map_inputs(lambda name, array: require_finite(name, array, index), inputs)
    arrays, structure = jax.tree.flatten(inputs)
    converted = [_converted(*pair, dtype) for pair in zip(arrays, units, strict=True)]
    return jax.tree.unflatten(structure, converted)


@np.errstate(over="ignore")  # reported as outputs that are not finite
def _converted(array: Any, unit: Units | None, dtype: Any) -> Any:
    on_host = isinstance(array, np.ndarray)
    if unit is None:
        kept = working(array) if on_host else array
        if on_host and array.dtype.kind in "iu" and np.any(kept != array):
            raise ValueError("x has ids too large for 32 bits. Number them from 0.")
        return kept
    if unit.shift.size > 1 and array.shape[-1] != unit.shift.size:
        raise ValueError(
            f"x has {array.shape[-1]} features, but the fit had {unit.shift.size}. "
            "Pass the same columns, in the same order."
        )
    if unit.is_identity:
        return np.asarray(array, dtype) if on_host else array.astype(dtype)
    if not on_host:
        if np.any(np.finfo(float_dtype()).eps * abs(unit.shift) > 0.01 * unit.scale):
            raise ValueError(
                f"A column of x is so far from zero that {float_dtype()} rounds its differences "
                "away. Subtract an offset from it and fit again, or pass a NumPy array outside jit."
            )
        return unit.apply(array).astype(dtype)
    # A piece at a time, since the arithmetic is in float64.
    result, rows = np.empty(array.shape, dtype), 1 + BATCH_VALUES // 8 // math.prod(array.shape[1:])
    for first in range(0, len(array), rows):
        result[first : first + rows] = unit.apply(array[first : first + rows])
    return result
