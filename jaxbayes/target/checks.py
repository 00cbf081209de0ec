"""Checks of a log-density at its start, made before any long compilation."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from jaxbayes.core.backend import float_dtype
from jaxbayes.core.compile import fresh_jaxpr
from jaxbayes.core.trees import Array, PyTree, describe, named_leaves
from jaxbayes.target.density import LogDensity, Model, Target
from jaxbayes.target.generative import bind_problem
from jaxbayes.target.indices import Reader, Value
from jaxbayes.target.inputs import first_nan, labelled, prepare_data, prepare_position
from jaxbayes.target.precision import USE_FLOAT64, check_narrowing
from jaxbayes.target.supports import completed

_UNREADABLE: tuple[type[Exception], ...] = (TypeError, ValueError, LookupError, RecursionError)
"""A jaxpr in a form that the reader does not know goes unchecked, since it may well be right."""
_ROUNDING = f" If it factorises a matrix, float32 loses a jitter below about 1e-6: {USE_FLOAT64}."


def prepare_problem(
    logdensity: LogDensity, init: PyTree, supports: PyTree, data: PyTree
) -> tuple[LogDensity, PyTree, PyTree, PyTree]:
    """The same four, checked, with arrays for leaves and with the supports that a model brings."""
    if not callable(logdensity):
        raise TypeError(f"logdensity must be a function or a Model, not {logdensity!r:.60}.")
    logdensity, init, supports, data = bind_problem(logdensity, init, supports, data)
    if isinstance(logdensity, Model | Target):
        supports = completed(init, supports, logdensity.supports)
    if isinstance(logdensity, Target):
        logdensity = logdensity.function
    position = prepare_position(init, supports)
    data = prepare_data(data, allow_nan=not isinstance(logdensity, Model))
    check_density(logdensity, position, data)
    return logdensity, position, supports, data


def check_inputs(function: Callable[..., PyTree], params: PyTree, data: PyTree) -> PyTree:
    """The check that every user's function passes. It returns the shapes of the results.

    It traces `function(params, data)` and compiles nothing. An index out of range is refused, and
    numbers that float32 cannot tell apart are warned of. Traced arrays count as unknown.
    """
    results, fault = _read(function, params, data)
    # While a traceback held the jaxpr, JAX would not see the user's correction of a NumPy array.
    if fault:
        raise ValueError(fault)
    return results


def _read(
    function: Callable[..., PyTree], params: PyTree, data: PyTree
) -> tuple[PyTree, str | None]:
    def unplaced(leaf: Any) -> Any:
        is_placed = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_placed else leaf

    with hints():
        jaxpr, results = fresh_jaxpr(function, *jax.tree.map(unplaced, (params, data)))
    parameters = {f'"{name}"': leaf for name, leaf in named_leaves(params).items()}
    arrays = labelled(data)
    inputs = [
        Value(varies=True, sources=frozenset([name]))
        if jax.dtypes.issubdtype(getattr(leaf, "dtype", type(leaf)), np.inexact)
        else Value.of(leaf, name)
        for name, leaf in parameters.items()
    ]
    reader = Reader(parameters | arrays)
    inputs += [Value.of(leaf, name) for name, leaf in arrays.items()]
    try:
        with np.errstate(all="ignore"):
            fault = reader.fault(reader.run(jaxpr, inputs))
            floats = reader.long_integers()
    except _UNREADABLE:
        return results, None
    for name in list(reader.inputs)[len(inputs) :]:
        check_narrowing(reader.inputs[name], name.strip())
    for name, values in floats.items():
        check_narrowing(values, name.strip())
    return results, fault


def check_density(logdensity: LogDensity, position: PyTree, data: PyTree) -> None:
    """`check_inputs` for a model or a plain log-density, with the checks of what it returns."""
    if isinstance(logdensity, Model):
        check_model(logdensity, position, data)
    else:
        check_inputs(lambda p, d: scalar_value(Target(logdensity, d).inside, p), position, data)


def require_scalar(value: Any, what: str = "logdensity") -> None:
    """Refuse anything but one real number. `value` may be traced."""
    shape = () if isinstance(value, int | float) else getattr(value, "shape", None)
    if shape is None:
        raise TypeError(f"{what} must return a scalar, but it returned {type(value).__name__}.")
    if shape != ():
        raise ValueError(
            f"{what} must return a scalar, but it returned shape {shape}. Sum its terms."
        )


def scalar_value(logdensity: LogDensity, *args: PyTree) -> Array:
    """A user's density, checked and in JAX's precision."""
    require_scalar(value := logdensity(*args))
    return jax.numpy.asarray(value, float)


def check_model(model: Model, position: PyTree, data: PyTree) -> tuple[int, ...]:
    """Check a model's shapes, compiling nothing, and return the shape of its likelihood."""
    shapes = {name: np.shape(leaf) for name, leaf in named_leaves(data).items()}
    if any(shape and not shape[0] for shape in shapes.values()):
        raise ValueError(
            f"data has no rows: its shapes are {shapes}. Pass at least one observation."
        )

    def parts(params: PyTree, data: PyTree) -> tuple[Array, Array]:
        require_scalar(prior := model.log_prior(params), "log_prior")
        return prior, model.log_likelihood(params, data)

    shape = check_inputs(parts, position, data)[1].shape
    if shape == () and any(np.prod(s) > 1 for s in shapes.values()):
        raise ValueError(
            "log_likelihood returned a scalar, but it must return one value an observation. "
            "Remove the sum."
        )
    square = len(shape) >= 2 and shape[0] == shape[1] > 1
    if square and not any(s[:2] == shape[:2] for s in shapes.values()):
        raise ValueError(
            f"log_likelihood returned shape {shape}, which no array in data has ({shapes}). An "
            f"array of shape ({shape[0]},) was probably broadcast against one of shape "
            f"({shape[0]}, 1). Flatten the column with .ravel()."
        )
    return shape


def check_value(evaluate: Callable[[PyTree], float], position: PyTree, data: PyTree) -> None:
    """Refuse a start where the density is not finite, naming the parameters that are to blame."""
    value = float(evaluate(position))
    if np.isfinite(value):
        return
    opening = f"logdensity is {value} at init."
    closing = _ROUNDING if np.isnan(value) and float_dtype() == np.float32 else ""
    leaves = named_leaves(position)
    blamed = _blame(evaluate, position)
    if blamed:
        values = " and ".join(f'"{name}" is {describe(leaves[name])}' for name in blamed[:5])
        raise ValueError(
            f"{opening} {values}, and other values make it finite. Start elsewhere, and declare "
            f'any constraint, as in supports={{"{blamed[0]}": jaxbayes.positive}}.{closing}'
        )
    if where := first_nan(data):
        raise ValueError(f"{opening} {where}. Drop or fill in the missing values.")
    values = ", ".join(f'"{name}" is {describe(leaf)}' for name, leaf in list(leaves.items())[:10])
    raise ValueError(
        f"{opening} There, {values}. Start where the density is positive, and check the data."
        + closing
    )


def _blame(evaluate: Callable[[PyTree], float], position: PyTree) -> list[str]:
    """A small set of parameters that make the density finite when set to some plain value."""
    named, structure = named_leaves(position), jax.tree.structure(position)

    def works(names: list[str], guess: float) -> bool:
        leaves = [np.full_like(x, guess) if name in names else x for name, x in named.items()]
        return bool(np.isfinite(evaluate(jax.tree.unflatten(structure, leaves))))

    guesses = (0.5, 2.0, 0.0, -0.5, 100.0, -100.0)
    for guess in guesses:
        for name in list(named)[:50]:
            if works([name], guess):
                return [name]
    for guess in guesses:
        if works(needed := list(named), guess):
            for name in list(named)[:50]:
                if works(rest := [other for other in needed if other != name], guess):
                    needed = rest
            return needed
    return []


def check_gradient(gradient: PyTree, position: PyTree) -> None:
    """Refuse a start where a gradient is not finite. Both trees have the same leaves."""
    for (name, leaf), slope in zip(
        named_leaves(position).items(), jax.tree.leaves(gradient), strict=True
    ):
        if not np.isfinite(slope).all():
            raise ValueError(
                f'The gradient of logdensity for "{name}" is {describe(slope)} at init, where '
                f'"{name}" is {describe(leaf)}. Start away from points such as sqrt(0) or the norm '
                "of zeros, and keep NaN out of both branches of every jnp.where."
            )


@contextmanager
def hints() -> Iterator[None]:
    """Add the likely remedy to an error that tracing the user's density raises."""
    try:
        yield
    except (TypeError, IndexError, AttributeError, KeyError) as error:
        if re.search(r"'dict'|slice\(None|unhashable type: 'slice", str(error)):
            error.add_note(
                "A data frame in data becomes a dict of its columns. To use one as a matrix, pass "
                "frame.to_numpy()."
            )
        elif "ndex" in str(error) and "float" in str(error):
            error.add_note('To index with a parameter, pass supports={"name": jaxbayes.discrete}.')
        elif "racer" in type(error).__name__ + str(error):
            error.add_note(
                "logdensity is compiled, so write it with jax.numpy. Everything in data is traced: "
                "take sizes from an array's shape, or close over them."
            )
        elif "positional argument" in str(error):
            error.add_note(
                "It is logdensity(params, data) when data= is given, else logdensity(params)."
            )
        raise
