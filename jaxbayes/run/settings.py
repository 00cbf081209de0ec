"""What makes a run the same run, so that a checkpoint or a fit is never continued as another."""

import dataclasses
import functools
import types
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxbayes.target.identity import checksum, names_in
from jaxbayes.target.trees import PyTree, named_leaves


def digest(tree: PyTree) -> str:
    """A checksum of a tree of arrays: names, shapes, types and values."""
    sums = [
        (name, checksum(leaf) if getattr(leaf, "is_fully_addressable", True) else leaf.shape)
        for name, leaf in named_leaves(tree).items()
    ]
    return f"checksum {zlib.crc32(repr(sums).encode()):08x}"


def describe(value: Any, depth: int = 0) -> str:
    """A kernel or a function in words that are the same in the next process."""
    if isinstance(value, bool | int | float | str | None):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        is_key = isinstance(value, jax.Array) and "key" in str(value.dtype)
        return digest(jax.tree.map(jax.random.key_data, value) if is_key else value)
    if depth > 24:
        return "..."
    inner = functools.partial(describe, depth=depth + 1)
    if isinstance(value, types.FunctionType):
        # Numbers in the code, the closure and globals are settings too: a proposal's scale, say.
        held = [*value.__code__.co_consts, *(value.__defaults__ or ())]
        held += [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        held += [value.__globals__.get(name) for name in names_in(value.__code__)[1]]
        numbers = [
            x for x in held if isinstance(x, int | float | np.ndarray | np.generic | jax.Array)
        ]
        return f"{value.__name__}{inner(numbers)}"
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, Mapping):
        return f"({', '.join(f'{name}={inner(item)}' for name, item in value.items())})"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(inner, value))})"
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        fields = getattr(value, "__dict__", {}) if hasattr(value, "step") else {}
    return type(value).__name__ + inner(fields)


def require_same(saved: Mapping[str, Any], now: Mapping[str, Any], what: str, remedy: str) -> None:
    """Refuse, naming the first setting that differs. Densities may differ by rounding."""
    for name, value in now.items():
        old: Any = saved.get(name)
        if name == "logdensity":
            same = np.allclose(old, value, rtol=8 * np.finfo(now["precision"]).eps, atol=0)
        else:
            same = old == value
        if not same:
            raise ValueError(
                f"{what} was made with another {name}: it has {old!s:.200}, and this call has "
                f"{value!s:.200}. {remedy}"
            )
