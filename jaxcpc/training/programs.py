"""Compile a function of a module, and reuse a program only for the same computation.

`jax.jit` knows a module by its structure, so it would go on using the old value of a global or a
closure that a user's own part reads. Here the function is traced again, and the program is known
by the jaxpr. The jaxpr's constants are the program's arguments.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxcpc.training.devices import to_host


def compiled(function: Callable, module: nnx.Module) -> Callable:
    """`function(module, *arrays)` under `jit`. What it changes in the module is discarded."""
    graph, state = nnx.split(module)

    @functools.cache
    def trace(structure: Any, *types: jax.ShapeDtypeStruct) -> tuple[Callable, list, Any]:
        def pure(state: Any, *inputs: Any) -> Any:  # JAX has no trace of a new function.
            return function(nnx.merge(graph, state, copy=True), *inputs)

        closed, result = jax.make_jaxpr(pure, return_shape=True)(state, *structure.unflatten(types))
        # JAX reuses its float32 copy of a NumPy array, changed or not, while anything holds that.
        inputs = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
        jaxpr = closed.jaxpr.replace(constvars=[], invars=inputs)
        constants = [np.array(x) if isinstance(x, np.ndarray) else x for x in closed.consts]
        return _program(_Computation(_key(jaxpr), jaxpr)), constants, jax.tree.structure(result)

    def run(*inputs: Any) -> Any:
        arrays, structure = jax.tree.flatten(inputs)
        types = (jax.ShapeDtypeStruct(x.shape, jax.typeof(x).dtype) for x in arrays)
        program, constants, result = trace(structure, *types)
        return result.unflatten(program(*constants, *jax.tree.leaves(state), *arrays))

    return run


@dataclasses.dataclass(frozen=True)
class _Computation:
    key: Hashable
    jaxpr: Any = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=32)
def _program(computation: _Computation) -> Callable:
    return jax.jit(functools.partial(jax.core.eval_jaxpr, computation.jaxpr, []))


def _key(value: Any) -> Hashable:
    """Equal for jaxprs that compute the same. Their printed form would leave arrays out."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        arrays = getattr(value, "consts", ())
        return _equations(getattr(value, "jaxpr", value)), tuple(map(_contents, arrays))
    if isinstance(value, tuple | list):
        return tuple(map(_key, value))
    if isinstance(value, np.ndarray | jax.Array):
        return _contents(value)
    return value if isinstance(value, Hashable) else object()


def _equations(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def names(atoms: Any) -> tuple:
        def name(atom: Any) -> Hashable:
            if isinstance(atom, Literal):
                return _contents(atom.val)
            return numbers.setdefault(atom, len(numbers))

        return tuple((name(atom), atom.aval) for atom in atoms)

    lines: list[Hashable] = [names(jaxpr.constvars), names(jaxpr.invars)]
    for equation in jaxpr.eqns:
        options = equation.params
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            # Their rules are new objects in every trace, and these programs never use them.
            options = {"call_jaxpr": options["call_jaxpr"]}
        atoms = names(equation.invars), names(equation.outvars)
        lines.append((equation.primitive, _key(sorted(options.items())), atoms))
    return *lines, names(jaxpr.outvars)


def _contents(array: Any) -> Hashable:
    values = to_host(array)
    return values.dtype, values.shape, values.tobytes()
