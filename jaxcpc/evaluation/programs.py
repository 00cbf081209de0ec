"""Compile a module's method, and reuse the program only where it cannot go stale.

`jax.jit` knows a module by its structure, so it would go on using the old value of a global or a
closure that a user's own part reads. Models with such parts are traced again at every call.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

_LIBRARIES = ("builtins", "flax", "jax", "jaxcpc", "jaxlib", "numpy")


def compiled(module: nnx.Module, method: str) -> Callable[..., jax.Array]:
    """`module.method` under `jit`, with the module's present weights."""
    graph, state = nnx.split(module)
    # A new partial is a function that `jit` has not met.
    program = _shared if _is_fixed(module, set()) else _jit(functools.partial(_call))
    return functools.partial(program, method, graph, state)


def _is_fixed(value: Any, seen: set[int]) -> bool:
    """Whether `value` consists only of libraries' code and of values that `jit` compares."""
    if id(value) in seen or isinstance(value, nnx.Variable | jax.Array | np.generic):
        return True
    seen.add(id(value))
    if isinstance(value, tuple):
        return _is_library(type(value)) and all(_is_fixed(part, seen) for part in value)
    if isinstance(value, nnx.Pytree):
        parts = [part for name, part in vars(value).items() if not name.startswith("_pytree__")]
        return _is_library(type(value)) and all(_is_fixed(part, seen) for part in parts)
    if callable(value):
        cells = getattr(value, "__closure__", None) or ()
        return _is_library(value) and all(_is_fixed(cell.cell_contents, seen) for cell in cells)
    return isinstance(value, int | float | str | np.dtype | None)


def _is_library(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] in _LIBRARIES


def _call(method: str, graph: Any, state: Any, *inputs: Any) -> jax.Array:
    return getattr(nnx.merge(graph, state), method)(*inputs)


_jit = functools.partial(jax.jit, static_argnums=0)
_shared = _jit(_call)
