"""Reading jaxprs: their equations at every depth, and a key that says what they compute."""

import hashlib
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

_KEYS: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
# Each of these holds Python functions, new at every trace, that only repeat what its jaxpr says.
_KNOWN_BY_JAXPR = (*_CUSTOM_DERIVATIVES, "custom_vmap_call", "reduce", "reduce_window")


def equations(jaxpr: Any) -> Iterator[Any]:
    """The equations of a jaxpr and of all that it calls."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def live_equations(jaxpr: Any) -> list[Any]:
    """Those that the results need. An import on first use, for one, can leave others behind."""
    needed, live = {id(variable) for variable in jaxpr.outvars}, []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            live.append(equation)
    return live[::-1]


def key_of(jaxpr: Any, derivatives: bool = True) -> Hashable:
    """Equal for two jaxprs only if they compute the same, and so do their `derivatives`."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    made = [*inputs, *(variable for equation in jaxpr.eqns for variable in equation.outvars)]
    numbers = {variable: number for number, variable in enumerate(made)}

    def atoms(used: Any) -> Hashable:
        return tuple(
            (x.aval, digest(x.val)) if isinstance(x, core.Literal) else numbers[x] for x in used
        )

    steps = tuple((e.primitive, atoms(e.invars), options_of(e, derivatives)) for e in jaxpr.eqns)
    return tuple(variable.aval for variable in inputs), steps, atoms(jaxpr.outvars)


def digest(array: Any) -> bytes:
    """Equal for arrays of one type and shape only if their values are."""
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            array = jax.random.key_data(array)
    content = np.asarray(array).tobytes()
    return content if len(content) <= 32 else hashlib.blake2b(content).digest()


def options_of(equation: Any, derivatives: bool = True) -> Hashable:
    """Equal for two equations of one primitive only if they do the same to their operands."""
    name, options = equation.primitive.name, equation.params
    if name in _KNOWN_BY_JAXPR:
        options = {k: v for k, v in options.items() if _is_jaxpr(v) or isinstance(v, int | tuple)}
    key = tuple((k, _option(v, derivatives)) for k, v in options.items())
    return (key, _derivative(equation)) if derivatives and name in _CUSTOM_DERIVATIVES else key


def _is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def _option(value: Any, derivatives: bool) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(_option(part, derivatives) for part in value)
    if not _is_jaxpr(value):
        return value if isinstance(value, Hashable) else object()
    if not derivatives:
        return _closed_key(value, derivatives)
    # JAX keeps the jaxprs of jitted functions, which are most of them, so each is read only once.
    if value not in _KEYS:
        _KEYS[value] = _closed_key(value, derivatives)
    return _KEYS[value]


def _closed_key(jaxpr: Any, derivatives: bool) -> Hashable:
    if not isinstance(jaxpr, core.ClosedJaxpr):
        return key_of(jaxpr, derivatives)
    return key_of(jaxpr.jaxpr, derivatives), tuple(map(digest, jaxpr.consts))


def _derivative(equation: Any) -> Hashable:
    """A custom rule is Python code until it is used, so use it."""
    variables = [x for x in equation.invars if not isinstance(x, core.Literal)]
    distinct = list(dict.fromkeys(variables))
    # The first inputs are what the function closes over, for which its rule gives no derivative.
    closed_over = equation.invars[: equation.params["num_consts"]]
    free = [x for x in distinct if not any(x is other for other in closed_over)]
    held = [x for x in distinct if x not in free]

    def pull_back(held_values: list[Any], free_values: list[Any]) -> Any:
        def call(values: list[Any]) -> list[Any]:
            results = jax.core.eval_jaxpr(alone, [], *held_values, *values)
            return [x for x in results if jnp.issubdtype(x.dtype, jnp.inexact)]

        results, pull = jax.vjp(call, free_values)
        return pull(results)

    try:
        whole = equation.params["call_jaxpr"].jaxpr
        alone = whole.replace(
            constvars=[], invars=held + free, eqns=[equation], outvars=equation.outvars
        )
        traced = jax.make_jaxpr(pull_back)([x.aval for x in held], [x.aval for x in free])
        return _closed_key(traced, derivatives=False)
    except Exception:  # A rule that cannot run here may run later, so it equals no other.
        return object()
