"""Pytrees of arrays: names for their leaves, as tables and errors show them, and their rows."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax import lax

T = TypeVar("T")
_ON_THE_HOST = np.ndarray, np.generic, type(None)
PyTree: TypeAlias = Any
Array: TypeAlias = Any
"""A JAX or a NumPy array, since the host and the compiled program share much of their code.
Shapes are given as `Float[Array, "chains size"]`."""


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any argument is a JAX array, and otherwise NumPy, which compiles nothing."""
    for array in arrays:  # The first test is for speed: jax.Array's is slow.
        if not isinstance(array, _ON_THE_HOST) and isinstance(array, jax.Array):
            return jax.numpy
    return np


def plain_path(path: Sequence[Any]) -> tuple[Any, ...]:
    """A key path as plain keys, so that a dict of supports can mirror any kind of container."""
    return tuple(
        next((getattr(k, a) for a in ("key", "name", "idx") if hasattr(k, a)), str(k)) for k in path
    )


def printable(text: str) -> str:
    """Text with a user's names in it, which cannot move a terminal's cursor."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class _Unprintable(str):
    """A name with control characters. It stays the user's key, but an f-string escapes it."""

    def __format__(self, spec: str) -> str:
        return format(printable(self), spec)


def as_name(text: str) -> str:
    """A user's name for something, safe to put in a message."""
    return text if text.isprintable() else _Unprintable(text)


def path_name(path: Sequence[Any]) -> str:
    """`layer.weights` for `params["layer"]["weights"]`, and `params` for a bare array."""
    keys = plain_path(path)
    if not keys or not isinstance(keys[0], str):
        keys = ("params", *keys)
    return as_name(".".join(str(key) for key in keys))


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """The leaves in flattening order, each under a name of its own."""
    named: dict[str, Any] = {}
    for path, leaf in jax.tree.flatten_with_path(tree)[0]:
        name = path_name(path)
        while name in named:  # {"a.b": ..., "a": {"b": ...}}
            name = as_name(name + "'")
        named[name] = leaf
    return named


def element_name(name: str, index: Sequence[int]) -> str:
    """`beta[0, 2]`, or the bare name for a scalar."""
    return as_name(name + f"[{', '.join(str(i) for i in index)}]" if len(index) else name)


def element_names(name: str, shape: Sequence[int]) -> list[str]:
    """The name of every element of one leaf, in row-major order."""
    return [element_name(name, index) for index in np.ndindex(*shape)]


def describe(value: Array) -> str:
    """A value short enough for an error message."""
    return np.array2string(np.asarray(value), threshold=8, precision=6, separator=", ")


def children(tree: PyTree) -> tuple[dict[Any, PyTree], Any]:
    """The top level of a dict, named tuple or dataclass, by name."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    return {plain_path(path)[0] if path else None: child for path, child in pairs}, structure


def row(array: Array, index: Array | int, axis: int = 0) -> Array:
    """`array[index]`, without the arithmetic that negative indices need."""
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


def set_row(array: Array, index: Array | int, value: Array, axis: int = 0) -> Array:
    """`array.at[index].set(value)`, as a slice update and not a scatter."""
    return lax.dynamic_update_index_in_dim(array, value, index, axis, allow_negative_indices=False)


def select(condition: Array, yes: T, no: T) -> T:
    """`yes` or `no`, leaf by leaf. Both have the same types."""
    return jax.tree.map(lambda a, b: a if a is b else lax.select(condition, a, b), yes, no)


def count_of(items: PyTree) -> int:
    """The length of the leading axis."""
    return len(jax.tree.leaves(items)[0])


def take(items: PyTree, index: Any) -> PyTree:
    """Index the leading axis of every leaf, or with a tuple its leading axes."""
    index = index if isinstance(index, tuple) else (index,)
    return jax.tree.map(lambda leaf: leaf[*index, ...], items)


def stack(trees: Sequence[PyTree]) -> PyTree:
    """Trees of one structure as one tree of NumPy arrays, along a new leading axis."""
    return jax.tree.map(lambda *leaves: np.array([np.asarray(leaf) for leaf in leaves]), *trees)


def is_readable(array: Any) -> bool:
    """Whether NumPy can have its values: it is not traced, a key, or partly on another host."""
    if isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    is_key = jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.extended)
    return not is_key and getattr(array, "is_fully_addressable", True)


def _gathered(leaf: Any) -> np.ndarray:
    if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        from jax.experimental import multihost_utils

        leaf = multihost_utils.process_allgather(leaf, tiled=True)
    return np.asarray(leaf)


def to_host(tree: PyTree) -> PyTree:
    """NumPy arrays. If one is split over hosts, all of them must make the call."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and leaf.is_fully_addressable:
            leaf.copy_to_host_async()
    return jax.tree.map(_gathered, tree)


def to_device(tree: PyTree) -> PyTree:
    """JAX arrays. Those that are already stay where they are, which may be on several hosts."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), tree)


def size_of(tree: PyTree) -> int:
    """The bytes in a tree of arrays, or of their shapes and types. At least 1."""
    return max(1, sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree)))


def zeros(shapes: PyTree, *leading: int) -> PyTree:
    """JAX arrays of these shapes and types, with further leading axes."""
    return jax.tree.map(lambda x: jax.numpy.zeros((*leading, *x.shape), x.dtype), shapes)


def varying_axes(tree: PyTree) -> frozenset[Any]:
    """The axes of a `shard_map` along which any leaf is typed as differing between devices."""
    traced = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in traced))


def varying_like(tree: T, *others: PyTree) -> T:
    """`tree`, typed as varying wherever `others` do.

    Inside `shard_map`, a loop's carry and the branches of a choice must agree in this.
    """

    def cast(leaf: Any) -> Any:
        missing = tuple(wanted - varying_axes(leaf))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    wanted = varying_axes(others)
    return jax.tree.map(cast, tree) if wanted else tree
