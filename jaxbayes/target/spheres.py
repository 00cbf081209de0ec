"""Supports for directions and angles.

No smooth one-to-one map covers a sphere, and any seam is a wall that chains do not cross. So
kernels move in the space around it, where the direction is the parameter and the radius is an
independent log-normal variable that nobody sees. Methods that need a one-to-one map, to fit a
Gaussian or to integrate, ask for a chart whose seam lies opposite the posterior.
"""

import math

import numpy as np

from jaxbayes.core.trees import Array, namespace
from jaxbayes.target.support import Builtin, Shape, Support, tolerance

_RADIUS_SD = 0.2
"""Of the log radius, times √size. A thinner shell takes more steps, and a thicker is a funnel."""


class Sphere(Builtin):
    """The unconstrained coordinates are a vector along the last axis, whose length is spare."""

    _bounded = True

    def radius(self, free: Array) -> Array:
        """The length of each vector, on an axis of its own."""
        return namespace(free).sqrt((free**2).sum(-1, keepdims=True))

    def penalty(self, free: Array) -> Array:
        """Minus the log-density of the log radius, which is least, and zero, at a radius of 1."""
        return namespace(free).log(self.radius(free)) ** 2 * (free.shape[-1] / 2 / _RADIUS_SD**2)

    def _log_jacobian(self, free: Array) -> Array:
        """With the normalised density of the radius, so that integrals keep their values."""
        size = free.shape[-1]
        constant = math.log(2 * math.pi * _RADIUS_SD**2 / size) / 2
        return -self.penalty(free) - constant - size * namespace(free).log(self.radius(free))

    def chart(self, draws: np.ndarray) -> Support:
        """The same set under a one-to-one map, whose origin is the mean direction of `draws`."""
        raise NotImplementedError


class UnitVector(Sphere):
    """Densities are over the sphere's surface."""

    name = "unit_vector"
    demand = "of length 1 along the last axis"

    def free_shape(self, shape: Shape) -> Shape:
        if not shape or shape[-1] < 2:
            raise ValueError("a last axis of at least 2 values")
        return shape

    def constrain(self, free: Array) -> tuple[Array, Array]:
        return free / self.radius(free), self._log_jacobian(free)

    def contains(self, value: Array) -> Array:
        return abs((value**2).sum(-1) - 1) < tolerance(value)

    def chart(self, draws: np.ndarray) -> Support:
        total = draws.sum(0, dtype=float) + 1e-6 * draws[0]  # The draws may cancel.
        return _Stereographic(total / self.radius(total))


class Circular(Sphere):
    """An angle in radians."""

    name = "circular"
    demand = "an angle between -π and π"

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape, 2)

    def constrain(self, free: Array) -> tuple[Array, Array]:
        return namespace(free).arctan2(free[..., 1], free[..., 0]), self._log_jacobian(free)

    def unconstrain(self, value: Array) -> Array:
        xp = namespace(value)
        return xp.stack([xp.cos(value), xp.sin(value)], -1)

    def contains(self, value: Array) -> Array:
        return abs(value) < math.pi + 1e-6  # float32 rounds π up.

    def chart(self, draws: np.ndarray) -> Support:
        return _Arc(_mean_angle(draws))


def with_radius_of(support: Support, free: Array, earlier: Array) -> Array:
    """`free`, as `unconstrain` made it, with any spare radius that `earlier` coordinates had."""
    return free * support.radius(earlier) if isinstance(support, Sphere) else free


def unwrapped(draws: np.ndarray) -> np.ndarray:
    """Angles, with leading axes (chains, draws), each within π of their circular mean."""
    draws = np.asarray(draws)
    centre = _mean_angle(draws.reshape(-1, *draws.shape[2:]))
    return (centre + _wrapped(draws - centre)).astype(draws.dtype)


def _mean_angle(angles: np.ndarray) -> np.ndarray:
    return np.asarray(np.arctan2(np.sin(angles).sum(0, float), np.cos(angles).sum(0, float)))


def _wrapped(angles: Array) -> Array:
    return (angles + math.pi) % (2 * math.pi) - math.pi


def _like(constant: np.ndarray, array: Array) -> np.ndarray:
    """With the array's number of axes and its precision."""
    return constant.reshape((1,) * (array.ndim - constant.ndim) + constant.shape).astype(
        array.dtype
    )


class _Arc(Builtin):
    """Angles within π of a centre."""

    name, demand = Circular.name, Circular.demand

    def __init__(self, centre: np.ndarray) -> None:
        self.centre = centre

    def constrain(self, free: Array) -> tuple[Array, Array]:
        xp = namespace(free)
        value = _wrapped(_like(self.centre, free) + math.pi * xp.tanh(free))
        return value, math.log(4 * math.pi) - 2 * xp.logaddexp(free, -free)

    def unconstrain(self, value: Array) -> Array:
        return namespace(value).arctanh(_wrapped(value - _like(self.centre, value)) / math.pi)

    def contains(self, value: Array) -> Array:
        return Circular().contains(value)


class _Stereographic(Builtin):
    """Unit vectors, projected from the point opposite a centre."""

    name, demand = UnitVector.name, UnitVector.demand
    _bounded = True

    def __init__(self, centre: np.ndarray) -> None:
        # A reflection swaps the centre with the further end of the last axis.
        self.pole = np.where(centre[..., -1:] > 0, -1.0, 1.0)
        normal = np.concatenate([centre[..., :-1], centre[..., -1:] - self.pole], -1)
        self.normal = normal / np.linalg.norm(normal, axis=-1, keepdims=True)

    def _reflected(self, vectors: Array) -> Array:
        normal = _like(self.normal, vectors)
        return vectors - 2 * normal * (normal * vectors).sum(-1, keepdims=True)

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - 1)

    def constrain(self, free: Array) -> tuple[Array, Array]:
        xp, stretch = namespace(free), 2 / (1 + (free**2).sum(-1, keepdims=True))
        upright = xp.concatenate([stretch * free, _like(self.pole, free) * (stretch - 1)], -1)
        return self._reflected(upright), free.shape[-1] * xp.log(stretch)

    def unconstrain(self, value: Array) -> Array:
        upright = self._reflected(value)
        return upright[..., :-1] / (1 + _like(self.pole, value) * upright[..., -1:])

    def contains(self, value: Array) -> Array:
        return UnitVector().contains(value)
