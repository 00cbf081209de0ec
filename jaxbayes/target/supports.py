"""The supports of the library, and how supports are matched to parameters and stored.

The maps take NumPy or JAX arrays and act on the trailing axes, so the same code runs inside a
kernel and, without compiling anything, over a whole run's draws on the host.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxbayes.core.trees import Array, PyTree, namespace, path_name, plain_path
from jaxbayes.target.matrices import CorrelationCholesky, Covariance
from jaxbayes.target.spheres import Circular, UnitVector
from jaxbayes.target.support import (
    Builtin,
    Shape,
    Support,
    Unavailable,
    restored,
    stored,
    tolerance,
)


class _Real(Builtin):
    name = "real"


class _Discrete(Builtin):
    name = "discrete"
    demand = "a whole number"

    def contains(self, value: Array) -> Array:
        return value == namespace(value).round(value)


class _Positive(Builtin):
    name = "positive"
    demand = "greater than 0"

    def constrain(self, free: Array) -> tuple[Array, Array]:
        return namespace(free).exp(free), free

    def unconstrain(self, value: Array) -> Array:
        return namespace(value).log(value)

    def contains(self, value: Array) -> Array:
        return value > 0


@dataclass(frozen=True, repr=False)
class _Interval(Builtin):
    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: Shape

    @property
    def name(self) -> str:  # type: ignore[override]
        return "interval({}, {})".format(*self._listed())

    @property
    def demand(self) -> str:  # type: ignore[override]
        return "strictly between {} and {}".format(*self._listed())

    def _listed(self) -> list[Any]:
        return [np.reshape(bound, self.shape).tolist() for bound in (self.low, self.high)]

    def _bounds(self, like: Array) -> list[Array]:
        shape = (1,) * (np.ndim(like) - len(self.shape)) + self.shape
        dtype = like.dtype if np.issubdtype(getattr(like, "dtype", int), np.floating) else float
        return [np.reshape(bound, shape).astype(dtype) for bound in (self.low, self.high)]

    def free_shape(self, shape: Shape) -> Shape:
        tail = shape[len(shape) - len(self.shape) :]
        if len(self.shape) > len(shape) or any(
            own not in (1, size) for own, size in zip(self.shape, tail, strict=True)
        ):
            raise ValueError(f"a shape that its bounds, of shape {self.shape}, broadcast to")
        return shape

    def constrain(self, free: Array) -> tuple[Array, Array]:
        xp, (low, high) = namespace(free), self._bounds(free)
        if np.isinf(high).all():
            return low + xp.exp(free), free
        if np.isinf(low).all():
            return high - xp.exp(free), free
        log_below = -xp.logaddexp(0.0, -free)
        return low + (high - low) * xp.exp(log_below), 2 * log_below - free + np.log(high - low)

    def unconstrain(self, value: Array) -> Array:
        xp, (low, high) = namespace(value), self._bounds(value)
        if np.isinf(high).all():
            return xp.log(value - low)
        if np.isinf(low).all():
            return xp.log(high - value)
        return xp.log(value - low) - xp.log(high - value)

    def contains(self, value: Array) -> Array:
        low, high = self._bounds(value)
        return (value > low) & (value < high)


class _SumToZero(Builtin):
    """An isometry from one dimension fewer, which favours no component.

    Densities are over the plane's own area, as that of NumPyro's `ZeroSumNormal` is.
    """

    name = "sum_to_zero"
    demand = "of sum 0 along the last axis"

    def free_shape(self, shape: Shape) -> Shape:
        if not shape or shape[-1] < 2:
            raise ValueError("a last axis of at least 2 values")
        return (*shape[:-1], shape[-1] - 1)

    def constrain(self, free: Array) -> tuple[Array, None]:
        root = math.sqrt(free.shape[-1] + 1)
        last = free.sum(-1, keepdims=True) / root
        return namespace(free).concatenate([free - last / (root - 1), last], -1), None

    def unconstrain(self, value: Array) -> Array:
        centred = value - value.mean(-1, keepdims=True)
        return centred[..., :-1] + centred[..., -1:] / (math.sqrt(value.shape[-1]) - 1)

    def contains(self, value: Array) -> Array:
        return abs(value.sum(-1)) <= tolerance(value) * abs(value).max(-1)


class _Simplex(Builtin):
    """A softmax of the isometric log-ratio coordinates, which favours no component."""

    name = "simplex"
    demand = "positive, with a sum of 1 along the last axis"
    _bounded = True

    def free_shape(self, shape: Shape) -> Shape:
        return sum_to_zero.free_shape(shape)

    def constrain(self, free: Array) -> tuple[Array, Array]:
        xp, size = namespace(free), free.shape[-1] + 1
        logits = sum_to_zero.constrain(free)[0]
        logits = logits - logits.max(-1, keepdims=True)
        logs = logits - xp.log(xp.exp(logits).sum(-1, keepdims=True))
        return xp.exp(logs), logs + math.log(math.sqrt(size)) / size

    def unconstrain(self, value: Array) -> Array:
        return sum_to_zero.unconstrain(namespace(value).log(value))

    def contains(self, value: Array) -> Array:
        return (value > 0).all(-1) & (abs(value.sum(-1) - 1) < tolerance(value))


class _Ordered(Builtin):
    name = "ordered"
    demand = "increasing along the last axis"

    def free_shape(self, shape: Shape) -> Shape:
        if not shape:
            raise ValueError("at least one axis")
        return shape

    def constrain(self, free: Array) -> tuple[Array, Array]:
        xp = namespace(free)
        gaps = xp.concatenate([free[..., :1], xp.exp(free[..., 1:])], -1)
        return xp.cumsum(gaps, -1), free[..., 1:]

    def unconstrain(self, value: Array) -> Array:
        xp = namespace(value)
        return xp.concatenate([value[..., :1], xp.log(value[..., 1:] - value[..., :-1])], -1)

    def contains(self, value: Array) -> Array:
        return value[..., 1:] > value[..., :-1]

    def _start(self, value: np.ndarray) -> np.ndarray:
        if not (np.diff(value) >= 0).all() or np.diff(value).all():
            return value
        # Zeros are the natural naive start, and only the ties keep them out of the support.
        gap = np.maximum(1.0, 1e-3 * abs(value).max())
        return value + gap * (np.arange(value.shape[-1]) - (value.shape[-1] - 1) / 2)


class _PositiveOrdered(_Ordered):
    name = "positive_ordered"
    demand = "positive, and increasing along the last axis"

    def constrain(self, free: Array) -> tuple[Array, Array]:
        xp = namespace(free)
        return xp.cumsum(xp.exp(free), -1), free

    def unconstrain(self, value: Array) -> Array:
        xp = namespace(value)
        return xp.log(xp.concatenate([value[..., :1], value[..., 1:] - value[..., :-1]], -1))

    def contains(self, value: Array) -> Array:
        return (value[..., 0] > 0) & super().contains(value).all(-1)

    def _start(self, value: np.ndarray) -> np.ndarray:
        if not (np.diff(value) >= 0).all() or np.diff(value).all():
            return value
        return value * np.linspace(0.5, 1.5, value.shape[-1])


def interval(low: Any, high: Any) -> Support:
    """Values strictly between `low` and `high`.

    The bounds are numbers, or arrays that broadcast to the parameter. One of them may be infinite.

    >>> interval(-1, 1)
    jaxbayes.interval(-1.0, 1.0)
    """
    if any(isinstance(bound, jax.core.Tracer) for bound in (low, high)):
        raise TypeError(
            "interval needs fixed bounds. For a bound that depends on another parameter, sample "
            "a fraction in unit_interval, scale it in the density and add the log of the width."
        )
    low, high = np.broadcast_arrays(np.asarray(low, float), np.asarray(high, float))
    if not (low < high).all():
        raise ValueError(f"interval needs low < high, but low is {low} and high is {high}.")
    if any(np.isinf(bound).any() and not np.isinf(bound).all() for bound in (low, high)):
        raise ValueError(
            "A bound of interval mixes finite and infinite values. Split the parameter."
        )
    if np.isinf(low).all() and np.isinf(high).all():
        return real
    return _Interval(tuple(low.ravel().tolist()), tuple(high.ravel().tolist()), low.shape)


real = _Real()
discrete = _Discrete()
positive = _Positive()
unit_interval = interval(0, 1)
simplex = _Simplex()
ordered = _Ordered()
positive_ordered = _PositiveOrdered()
sum_to_zero = _SumToZero()
correlation_cholesky = CorrelationCholesky()
covariance = Covariance()
unit_vector = UnitVector()
circular = Circular()
_NAMED = {name: value for name, value in globals().items() if isinstance(value, Builtin)}


def resolve(position: PyTree, supports: PyTree) -> tuple[Support, ...]:
    """The support of each leaf of `position`. A support given for a subtree covers its leaves."""
    paths = [path for path, _ in jax.tree.flatten_with_path(position)[0]]
    plain = [plain_path(path) for path in paths]
    resolved: list[Support] = [real] * len(paths)
    for path, support in jax.tree.flatten_with_path(supports)[0]:
        if not isinstance(support, Support):
            raise TypeError(
                f'The support of "{path_name(path)}" is {support!r}. Use one of jaxbayes.'
                f"{', '.join(list(_NAMED)[1:])} and interval(low, high), or an instance of your "
                "own subclass of jaxbayes.Support."
            )
        prefix = plain_path(path)
        covered = [i for i, keys in enumerate(plain) if keys[: len(prefix)] == prefix]
        if not covered:
            known = ", ".join(f'"{path_name(p)}"' for p in paths[:20])
            raise ValueError(
                f'supports names "{path_name(path)}", which is not a parameter. init has {known}.'
            )
        for i in covered:
            resolved[i] = support
    return tuple(resolved)


def mirror(position: PyTree, supports: PyTree) -> PyTree:
    """`position`'s structure, with a support at every leaf."""
    return jax.tree.unflatten(jax.tree.structure(position), resolve(position, supports))


def completed(position: PyTree, supports: PyTree, models: PyTree) -> PyTree:
    """`supports`, or else a model's own, which also replace those that a file could not hold."""
    if supports is None:
        return models
    if not any(isinstance(support, Unavailable) for support in jax.tree.leaves(supports)):
        return supports
    return jax.tree.map(
        lambda given, own: own if repr(given) == repr(own) else given,
        mirror(position, supports),
        mirror(position, models),
    )


def encode(support: Support) -> Any:
    """A support as plain values, for a file."""
    if isinstance(support, _Interval):
        return support._listed()
    return support.name if isinstance(support, Builtin) else stored(support, encode)


def decode(entry: Any) -> Support:
    """The inverse of `encode`."""
    if isinstance(entry, dict):
        return restored(entry, decode)
    return _NAMED[entry] if isinstance(entry, str) else interval(*entry)
