"""Starts and data as users have them, turned into checked NumPy arrays on the host."""

import numbers
import re
from typing import Any

import jax
import numpy as np

from jaxbayes.core.backend import float_dtype
from jaxbayes.core.trees import Array, PyTree, describe, element_name, is_readable, named_leaves
from jaxbayes.target.precision import check_narrowing
from jaxbayes.target.supports import Support, discrete, resolve


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, or an error that names the argument."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but it is {value!r}.")
    return int(value)


def is_number_list(node: Any) -> bool:
    """Whether `node` is a list, perhaps nested, that stands for one array."""
    return (
        isinstance(node, list)
        and bool(node)
        and all(
            isinstance(item, numbers.Number | np.bool_) or is_number_list(item) for item in node
        )
    )


def _as_arrays(tree: PyTree, what: str) -> PyTree:
    """Lists of numbers and pandas columns become arrays, and a data frame a dict of them."""
    tree = jax.tree.map(
        lambda x: {c: x[c] for c in x.columns} if hasattr(x, "columns") else x,
        tree,
        is_leaf=is_number_list,
    )
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_number_list)
    names = named_leaves(jax.tree.unflatten(structure, range(len(leaves))))
    arrays: list[Array] = []
    for name, leaf in zip(names, leaves, strict=True):
        label = what if name == "params" else f'"{name}" in {what}'
        if isinstance(leaf, jax.Array):
            arrays.append(leaf)
            if what == "data":
                check_narrowing(leaf, label)
            continue
        try:
            if np.ma.is_masked(leaf):
                leaf = leaf.astype(float).filled(np.nan)
            array = np.asarray(leaf)
            if array.dtype.kind == "O":  # pandas' nullable types
                array = np.asarray(leaf.astype(float))
        except (AttributeError, TypeError, ValueError):
            array = np.asarray("")
        if array.dtype.kind not in "biufV":
            raise TypeError(
                f"{label} must be a rectangular array of real numbers, but it is {leaf!r:.60}. "
                "Encode categories as integers, and pad rows of unequal length."
            )
        arrays.append(_in_jax_precision(array, label))
        if what == "data":
            check_narrowing(array, label)
    return jax.tree.unflatten(structure, arrays)


def _in_jax_precision(array: np.ndarray, label: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if narrow.dtype != array.dtype:
        lost = np.isinf(narrow) != np.isinf(array) if array.dtype.kind == "f" else narrow != array
        if lost.any():
            raise ValueError(
                f"{label} holds {array[lost].flat[0]}, which does not fit in {narrow.dtype}. "
                'Rescale it, or call jax.config.update("jax_enable_x64", True) first.'
            )
    return narrow


def labelled(data: PyTree) -> dict[str, Any]:
    """The leaves of `data` in flattening order, each under the name that a message gives it."""
    leaves = named_leaves(data)
    if jax.tree_util.all_leaves([data]):
        return {"data": data}
    return {re.sub(r'"params\.(\d+)"', r"\1", f'data["{name}"]'): x for name, x in leaves.items()}


def first_nan(data: PyTree) -> str | None:
    """Where `data` first holds a NaN, in words, or None."""
    for name, leaf in labelled(data).items():
        if is_readable(leaf) and jax.dtypes.issubdtype(leaf.dtype, np.floating):
            missing = np.isnan(np.asarray(leaf))
            if missing.any():
                where = element_name(name, np.argwhere(missing)[0].tolist())
                return f"{where} is NaN ({missing.sum()} of its {missing.size} values are)"
    return None


def prepare_data(data: PyTree, *, allow_nan: bool = False) -> PyTree:
    """`data` with arrays for leaves. JAX arrays stay where they are, so a sharding survives."""
    data = _as_arrays(data, "data")
    if not allow_nan and (where := first_nan(data)):
        raise ValueError(f"{where}. Drop or fill in the missing values.")
    return data


def prepare_position(init: PyTree, supports: PyTree = None) -> PyTree:
    """`init` as NumPy arrays inside their supports: floats, or integers where it is discrete.

    Under `jit` or `vmap`, traced leaves are only cast.
    """
    position = _as_arrays(init, "init")
    leaves = named_leaves(position)
    if not sum(leaf.size for leaf in leaves.values()):
        raise ValueError('init holds no parameter. Pass a starting point, such as {"mu": 0.0}.')
    pairs = zip(leaves.items(), resolve(position, supports), strict=True)
    checked = [_checked_leaf(name, leaf, support) for (name, leaf), support in pairs]
    return jax.tree.unflatten(jax.tree.structure(position), checked)


def _checked_leaf(name: str, leaf: Array, support: Support) -> Array:
    try:
        support.free_shape(leaf.shape)
    except ValueError as need:
        raise ValueError(
            f'"{name}" has shape {leaf.shape} in init, but {support} needs {need}.'
        ) from None
    dtype = jax.dtypes.canonicalize_dtype(np.int64) if support == discrete else float_dtype()
    if isinstance(leaf, jax.core.Tracer):
        return leaf.astype(dtype)
    value = np.asarray(leaf).astype(np.float64 if support == discrete else dtype)
    value = support._start(value).astype(value.dtype)
    if not np.isfinite(value).all():
        raise ValueError(f'"{name}" is {describe(value)} in init. Start it at finite values.')
    if not np.all(support.contains(value)):
        raise ValueError(
            f'"{name}" is {describe(value)} in init, outside its support {support}. '
            f"Start it at a value that is {support.demand}."
        )
    support._check(name, value)
    return value.astype(dtype)
