"""Checks of a log-density at its start, made before any long compilation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from jaxbayes.core.trees import Array, PyTree, describe, named_leaves
from jaxbayes.target.density import LogDensity, Model, Target
from jaxbayes.target.generative import bind_problem
from jaxbayes.target.inputs import first_nan, prepare_data, prepare_position
from jaxbayes.target.supports import completed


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
    if isinstance(logdensity, Model):
        check_model(logdensity, position, data)
    return logdensity, position, supports, data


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
    # The lambdas keep JAX from answering out of its cache for a function that has since changed.
    require_scalar(jax.eval_shape(lambda p: model.log_prior(p), position), "log_prior")
    shape = jax.eval_shape(lambda *args: model.log_likelihood(*args), position, data).shape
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
    leaves = named_leaves(position)
    blamed = _blame(evaluate, position)
    if blamed:
        values = " and ".join(f'"{name}" is {describe(leaves[name])}' for name in blamed[:5])
        raise ValueError(
            f"{opening} {values}, and other values make it finite. Start elsewhere, and declare "
            f'any constraint, as in supports={{"{blamed[0]}": jaxbayes.positive}}.'
        )
    if where := first_nan(data):
        raise ValueError(f"{opening} {where}. Drop or fill in the missing values.")
    values = ", ".join(f'"{name}" is {describe(leaf)}' for name, leaf in list(leaves.items())[:10])
    raise ValueError(
        f"{opening} There, {values}. Start where the density is positive, and check the data."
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
    except (TypeError, IndexError) as error:
        if "ndex" in str(error) and "float" in str(error):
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
