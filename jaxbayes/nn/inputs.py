"""Checks on x and y, and the change from their raw units to the network's. All NumPy."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np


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

    def apply(self, raw: Any) -> Any:
        shift, scale = (np.broadcast_to(a, raw.shape) for a in self)
        return (raw - shift) / scale


def numbers(name: str, values: Any) -> np.ndarray:
    """`values` as an array of real numbers with at least one row."""
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries. Fill them in or drop their rows.")
    try:
        array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        if array.dtype.kind in "OV":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a rectangular array of numbers, with no missing value ({error}). "
            "Pad sequences to one length, and pass several inputs as a tuple or a dict."
        ) from None
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} must hold real numbers, not {array.dtype}. Tokenize text first, and number "
            "labels with np.unique(labels, return_inverse=True)."
        )
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} must have at least one row, but its shape is {array.shape}.")
    return array


def require_finite(name: str, array: np.ndarray) -> None:
    bad = ~np.isfinite(array)
    if bad.any():
        first = tuple(int(i) for i in np.argwhere(bad)[0])
        raise ValueError(
            f"{name} has {bad.sum()} NaN or infinite values; the first is {name}{list(first)} = "
            f"{array[first]}. Drop those rows or fill them in."
        )


def read_inputs(x: Any) -> Any:
    """`x` as an array, or as a tuple or dict of arrays, all finite and with the same rows."""

    def read(name: str, values: Any) -> np.ndarray:
        array = numbers(name, values)
        require_finite(name, array)
        return array

    if isinstance(x, Mapping):
        x = {name: read(f"x[{name!r}]", values) for name, values in x.items()}
    elif isinstance(x, tuple):
        x = tuple(read(f"x[{i}]", values) for i, values in enumerate(x))
    else:
        x = read("x", x)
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


def target_mask_input(inputs: Any, shape: tuple[int, ...], categorical: bool) -> int | None:
    """Which input is the padding mask of targets that come at every step, if one is."""
    arrays = jax.tree.leaves(inputs)
    per_step = len(shape) > (0 if categorical else 1)
    mask = padding_mask(inputs, (len(arrays[0]), shape[0])) if per_step else None
    return next((i for i, array in enumerate(arrays) if array is mask), None)


def convert(inputs: Any, units: list[Units | None], dtype: Any) -> Any:
    """Inputs as the network takes them. An array without units, such as token ids, is kept."""
    arrays, structure = jax.tree.flatten(inputs)
    converted = []
    for array, unit in zip(arrays, units, strict=True):
        if unit is None:
            kept = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
            if array.dtype.kind in "iu" and np.any(kept != array):
                raise ValueError("x has ids too large for 32 bits. Number them from 0.")
            converted.append(kept)
        elif unit.shift.size > 1 and array.shape[-1] != unit.shift.size:
            raise ValueError(
                f"x has {array.shape[-1]} features, but the fit had {unit.shift.size}. "
                "Pass the same columns, in the same order."
            )
        else:
            with np.errstate(over="ignore"):  # reported as outputs that are not finite
                converted.append(unit.apply(array).astype(dtype))
    return jax.tree.unflatten(structure, converted)


def read_targets(
    y: Any, mask: Any, inputs: Any, shape: tuple[int, ...], classes: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Targets of shape (rows, *shape), zero where they do not count, and which of them count."""
    y, rows = numbers("y", y), len(jax.tree.leaves(inputs)[0])
    if len(y) != rows:
        raise ValueError(f"x has {rows} rows but y has {len(y)}. Give one target for each row.")
    if [n for n in y.shape[1:] if n != 1] != [n for n in shape if n != 1]:
        advice = (
            "Give class numbers, not one-hot rows."
            if classes
            else 'Give it one output for each target, or pass likelihood="categorical" for classes.'
        )
        raise ValueError(
            f"y has shape {y.shape}, but the module predicts targets of shape {(rows, *shape)}. "
            + advice
        )
    y = y.reshape(rows, *shape)
    if mask is None and (index := target_mask_input(inputs, shape, bool(classes))) is not None:
        mask = jax.tree.leaves(inputs)[index]
    counts = np.ones(y.shape, bool)
    if mask is not None:
        mask = numbers("mask", mask)
        if mask.shape != y.shape[: mask.ndim] or not np.all((mask == 0) | (mask == 1)):
            raise ValueError(
                f"mask must be zeros and ones over the leading axes of y, {y.shape}, "
                f"but its shape is {mask.shape} and its values run to {mask.max()}."
            )
        counts &= mask.astype(bool).reshape(mask.shape + (1,) * (y.ndim - mask.ndim))
        if not counts.any():
            raise ValueError("The mask is 0 everywhere. Use 1 for real targets and 0 for padding.")
    y = np.where(counts, y, 0)
    require_finite("y", y)
    return (y.astype(np.float64) if classes is None else read_labels(y, classes)), counts


def read_labels(labels: np.ndarray, classes: int) -> np.ndarray:
    bad = (labels < 0) | (labels >= classes) | (labels != np.round(labels))
    if bad.any():
        first = tuple(np.argwhere(bad)[0])
        raise ValueError(
            f"Row {first[0]} has the label {labels[first]}, but there are {classes} classes, so "
            f"labels must be whole numbers from 0 to {classes - 1}. Renumber the labels, or give "
            "the module one output for each class."
        )
    return labels.astype(np.int32)
