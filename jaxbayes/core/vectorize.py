"""Many small operations of one kind as a single one, as if the user had written vectors.

A Python loop over 500 scalar parameters leaves 500 copies of each operation in the gradient, and
XLA compiles every copy apart. Equal operations at the same depth of the graph cannot depend on one
another, so they can run together under `vmap`.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxbayes.core import jaxprs
from jaxbayes.core.primitives import ELEMENTWISE, MOVES, REDUCTIONS
from jaxbayes.core.trees import Array, namespace

_FEWEST = 8  # operations in a group
_LARGEST = 256  # values in a stacked operand, beyond which copying it costs more than it saves
_LONG_CALL = 128  # equations. Shorter calls, such as that of `jnp.where`, count as one operation.
# No branch or loop is here: under `vmap` every copy would take every path.
_BATCHED = {*ELEMENTWISE, *MOVES, *REDUCTIONS} - {"device_put"} | set(
    """
    add_any atan atan2 cos custom_jvp_call digamma dot_general erf erfc expm1 integer_pow jit lgamma
    log1p logistic pow rsqrt sin sqrt square tan tanh
    """.split()  # noqa: SIM905
)


class _Value:
    """A variable. One that a group made is a row of a stack, which is split only if it must be."""

    def __init__(self, array: Any = None, depth: int = 0) -> None:
        self._array, self.depth = array, depth
        self.stack: _Stack | None = None
        self.row = 0

    def set(self, array: Array) -> None:
        self._array = array

    def get(self) -> Any:
        return self.stack.rows[self.row] if self.stack else self._array


class _Stack:
    def __init__(self, array: Array, values: list[_Value]) -> None:
        self.array = array
        for row, value in enumerate(values):
            value.stack, value.row = self, row

    @functools.cached_property
    def rows(self) -> tuple[Array, ...]:
        return jnp.unstack(self.array)


class _Operation(NamedTuple):
    equation: Any
    inputs: list[_Value]
    outputs: list[_Value]


def _kind(equation: Any) -> Hashable:
    """Equal for two equations only if one can stand for both under `vmap`."""
    inner = [e for j in core.jaxprs_in_params(equation.params) for e in jaxprs.equations(j)]
    if any(e.primitive.name not in _BATCHED for e in (equation, *inner)):
        return object()
    types = tuple(x.aval for x in equation.invars)
    if any(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in types):
        return object()
    return equation.primitive, types, jaxprs.options_of(equation)


def _schedule(closed: Any, inputs: list[_Value], groups: list[dict]) -> list[_Value]:
    """File each operation under its depth and its kind, and return the results to come."""
    jaxpr = closed.jaxpr
    known = [*map(_Value, closed.consts), *inputs]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], known, strict=True))

    def read(atoms: Any) -> list[_Value]:
        return [_Value(x.val) if isinstance(x, core.Literal) else values[x] for x in atoms]

    for equation in jaxprs.live_equations(jaxpr):  # A dead row would put 0 × NaN in the gradient.
        operands = read(equation.invars)
        called = equation.params["jaxpr"] if equation.primitive.name == "jit" else None
        if called and sum(1 for _ in jaxprs.equations(called.jaxpr)) >= _LONG_CALL:
            results = _schedule(called, operands, groups)
        else:
            depth = max((x.depth for x in operands), default=0)
            results = [_Value(depth=depth + 1) for _ in equation.outvars]
            if depth == len(groups):
                groups.append(defaultdict(list))
            groups[depth][_kind(equation)].append(_Operation(equation, operands, results))
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _take(array: Array, places: np.ndarray) -> Array:
    """`array[places]`, as a slice if it is one: the gradient of a gather is a scatter."""
    flat = places.ravel()
    if (np.diff(flat) == 1).all():
        return array[flat[0] : flat[-1] + 1].reshape(places.shape + array.shape[1:])
    return array[places]


def _stacked(values: list[_Value], dtype: np.dtype) -> Array:
    """The values along a new axis, without splitting the stacks that they are rows of."""
    parts, starts = [], dict[_Stack | _Value, int]()
    if loose := list(dict.fromkeys(x for x in values if not x.stack)):
        arrays = [x.get() for x in loose]
        parts.append(namespace(*arrays).stack(arrays).astype(dtype))
        starts |= {x: row for row, x in enumerate(loose)}
    for stack in dict.fromkeys(x.stack for x in values if x.stack):
        starts[stack] = sum(map(len, parts))
        parts.append(stack.array)
    rows = np.array([starts[x.stack or x] + x.row for x in values])
    return _take(namespace(*parts).concatenate(parts), rows)


def _is_shared(values: list[_Value]) -> bool:
    """Whether an operand is the same throughout a group, and so needs no stack."""
    if any(x.stack for x in values):
        return len(set(values)) == 1
    if any(isinstance(x.get(), jax.Array) for x in values):
        return len({id(x.get()) for x in values}) == 1
    return len({jaxprs.digest(x.get()) for x in values}) == 1


def _apply(equation: Any, *operands: Any) -> list[Array]:
    options = equation.primitive.get_bind_params(equation.params)
    with equation.ctx.manager:
        results = equation.primitive.bind(*operands, **options)
    return results if equation.primitive.multiple_results else [results]


def _run_alone(equation: Any, inputs: list[_Value], outputs: list[_Value]) -> None:
    """One operation. Those that split a vector or join many values keep their pieces stacked."""
    name, axis = equation.primitive.name, equation.params.get("axis")
    alike = len({x.aval for x in equation.invars}) == 1
    if name == "split" and axis == 0 and len(outputs) >= _FEWEST and all(equation.params["sizes"]):
        sizes = np.array(equation.params["sizes"], int)
        for size in np.unique(sizes):
            pieces = np.flatnonzero(sizes == size)
            places = (sizes.cumsum() - sizes)[pieces, None] + np.arange(size)
            _Stack(_take(inputs[0].get(), places), [outputs[n] for n in pieces])
    elif name in ("stack", "concatenate") and alike and any(x.stack for x in inputs):
        like, axis = equation.outvars[0].aval, equation.params.get("dimension", axis)
        outputs[0].set(jnp.moveaxis(_stacked(inputs, like.dtype), 0, axis).reshape(like.shape))
    else:
        results = _apply(equation, *(x.get() for x in inputs))
        for value, array in zip(outputs, results, strict=True):
            value.set(array)


def _run(group: list[_Operation]) -> None:
    equation = group[0].equation
    columns = [list(column) for column in zip(*(x.inputs for x in group), strict=True)]
    axes = [None if len(group) < _FEWEST or _is_shared(column) else 0 for column in columns]
    described = list(zip(columns, axes, (x.aval for x in equation.invars), strict=True))
    if len(group) < _FEWEST or any(a == 0 and like.size > _LARGEST for _, a, like in described):
        for operation in group:
            _run_alone(*operation)
        return
    operands = [x[0].get() if a is None else _stacked(x, like.dtype) for x, a, like in described]
    apply = functools.partial(_apply, equation)
    results = jax.vmap(apply, axes)(*operands) if 0 in axes else apply(*operands)
    for place, array in enumerate(results):
        values = [x.outputs[place] for x in group]
        if 0 in axes:
            _Stack(array, values)
        else:
            for value in values:
                value.set(array)


def vectorized(function: Callable[[Array], Array], argument: Array) -> Array:
    """`function(argument)`, with equal small operations merged."""
    closed, groups = jax.make_jaxpr(function)(argument), list[dict]()
    if closed.effects:  # Their order must not change.
        return function(argument)
    (result,) = _schedule(closed, [_Value(argument)], groups)
    for level in groups:
        for group in level.values():
            _run(group)
    return result.get()
