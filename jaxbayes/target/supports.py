"""Supports, each with a smooth map from unconstrained coordinates and its Jacobian.

The maps take NumPy or JAX arrays and act on the trailing axes, so the same code runs inside a
kernel and, without compiling anything, over a whole run's draws on the host.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxbayes.core.trees import Array, PyTree, namespace, path_name, plain_path

Shape = tuple[int, ...]


@dataclass(frozen=True, repr=False)
class Support:
    """The set in which a parameter lives. This base class is the real line."""

    name = "real"
    demand = "finite"

    def __repr__(self) -> str:
        return f"jaxbayes.{self.name}"

    def free_shape(self, shape: Shape) -> Shape:
        """The shape of the unconstrained coordinates. Raises ValueError if `shape` cannot work."""
        return shape

    def constrain(self, free: Array) -> tuple[Array, Array | None]:
        """The value, and terms that sum to the log Jacobian (None where it is zero)."""
        return free, None

    def unconstrain(self, value: Array) -> Array:
        """The inverse of `constrain`."""
        return value

    def contains(self, value: Array) -> Array:
        """Booleans that are all true when `value` lies inside."""
        return namespace(value).isfinite(value)


class _Discrete(Support):
    name = "discrete"
    demand = "a whole number"

    def contains(self, value: Array) -> Array:
        return value == namespace(value).round(value)


class _Positive(Support):
    name = "positive"
    demand = "greater than 0"

    def constrain(self, free: Array) -> tuple[Array, Array]:
        return namespace(free).exp(free), free

    def unconstrain(self, value: Array) -> Array:
        return namespace(value).log(value)

    def contains(self, value: Array) -> Array:
        return value > 0


@dataclass(frozen=True, repr=False)
class _Interval(Support):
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


def _tolerance(value: Array) -> float:
    """How far from 1 a sum may be: loose enough for rounding, in float32 too."""
    return 1e-5 * math.sqrt(value.shape[-1])


class _Simplex(Support):
    """A softmax of the isometric log-ratio coordinates, which favours no component."""

    name = "simplex"
    demand = "positive, with a sum of 1 along the last axis"

    def free_shape(self, shape: Shape) -> Shape:
        if not shape or shape[-1] < 2:
            raise ValueError("a last axis of at least 2 values")
        return (*shape[:-1], shape[-1] - 1)

    def constrain(self, free: Array) -> tuple[Array, Array]:
        xp, size = namespace(free), free.shape[-1] + 1
        root = math.sqrt(size)
        last = free.sum(-1, keepdims=True) / root
        logits = xp.concatenate([free - last / (root - 1), last], -1)
        logits = logits - logits.max(-1, keepdims=True)
        logs = logits - xp.log(xp.exp(logits).sum(-1, keepdims=True))
        return xp.exp(logs), logs + math.log(root) / size

    def unconstrain(self, value: Array) -> Array:
        logs = namespace(value).log(value)
        logits = logs - logs.mean(-1, keepdims=True)
        return logits[..., :-1] + logits[..., -1:] / (math.sqrt(value.shape[-1]) - 1)

    def contains(self, value: Array) -> Array:
        return (value > 0).all(-1) & (abs(value.sum(-1) - 1) < _tolerance(value))


class _Ordered(Support):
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


class _CorrelationCholesky(Support):
    """Partial correlations through tanh. Densities are over the entries below the diagonal."""

    name = "correlation_cholesky"
    demand = "lower triangular, with a positive diagonal and rows of length 1, like the identity"

    def free_shape(self, shape: Shape) -> Shape:
        if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] < 2:
            raise ValueError("a square matrix of size 2 or more")
        return (*shape[:-2], shape[-1] * (shape[-1] - 1) // 2)

    def constrain(self, free: Array) -> tuple[Array, Array]:
        xp = namespace(free)
        size = (1 + math.isqrt(1 + 8 * free.shape[-1])) // 2
        below = np.tril_indices(size, -1)
        source = np.zeros((size, size), int)
        source[below] = np.arange(free.shape[-1])
        angles = xp.tril(free[..., source], -1)
        log_sech = math.log(2) - xp.logaddexp(angles, -angles)
        log_left = xp.cumsum(log_sech, -1) - log_sech
        identity = np.eye(size, dtype=free.dtype).reshape((1,) * (free.ndim - 1) + (size, size))
        value = (xp.tanh(angles) + identity) * xp.exp(log_left)
        return value, xp.tril(2 * log_sech + log_left, -1)

    def unconstrain(self, value: Array) -> Array:
        xp = namespace(value)
        rows, columns = np.tril_indices(value.shape[-1], -1)
        # Summing from the right avoids the cancellation in 1 - (the squares to the left).
        to_the_right = xp.cumsum(value[..., ::-1] ** 2, -1)[..., ::-1]
        return xp.arcsinh(value[..., rows, columns] / xp.sqrt(to_the_right[..., rows, columns + 1]))

    def contains(self, value: Array) -> Array:
        xp = namespace(value)
        unit = abs((value**2).sum(-1) - 1) < _tolerance(value)
        return unit & (xp.diagonal(value, 0, -2, -1) > 0) & (xp.triu(value, 1) == 0).all(-1)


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


real = Support()
discrete = _Discrete()
positive = _Positive()
unit_interval = interval(0, 1)
simplex = _Simplex()
ordered = _Ordered()
correlation_cholesky = _CorrelationCholesky()


def resolve(position: PyTree, supports: PyTree) -> tuple[Support, ...]:
    """The support of each leaf of `position`. A support given for a subtree covers its leaves."""
    paths = [path for path, _ in jax.tree.flatten_with_path(position)[0]]
    plain = [plain_path(path) for path in paths]
    resolved = [real] * len(paths)
    for path, support in jax.tree.flatten_with_path(supports)[0]:
        if not isinstance(support, Support):
            raise TypeError(
                f'The support of "{path_name(path)}" is {support!r}. Use one of jaxbayes.positive, '
                "unit_interval, interval(low, high), simplex, ordered, correlation_cholesky "
                "and discrete."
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


def encode(support: Support) -> Any:
    """A support as plain values, for a file."""
    return support._listed() if isinstance(support, _Interval) else support.name


def decode(stored: Any) -> Support:
    """The inverse of `encode`."""
    if not isinstance(stored, str):
        return interval(*stored)
    named = (real, discrete, positive, simplex, ordered, correlation_cholesky)
    return {support.name: support for support in named}[stored]
