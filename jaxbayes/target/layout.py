"""The map between a pytree in the user's coordinates and one unconstrained vector."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxbayes.core.trees import Array, PyTree, element_names, named_leaves, namespace
from jaxbayes.core.vectorize import vectorized
from jaxbayes.target.spheres import Sphere, with_radius_of
from jaxbayes.target.support import Shape, Support
from jaxbayes.target.supports import discrete, resolve

_MANY = 24  # leaves. Merging their operations takes a second trace, which small models are spared.


@dataclass(frozen=True)
class Layout:
    """Where each parameter sits in the flat vector, and how it is constrained.

    `flatten` and `unflatten` take NumPy or JAX arrays, with any leading axes.
    """

    structure: Any
    leaf_names: tuple[str, ...]
    shapes: tuple[Shape, ...]
    supports: tuple[Support, ...]

    @classmethod
    def of(cls, position: PyTree, supports: PyTree = None) -> "Layout":
        """The layout of one point. Every parameter must be continuous."""
        leaves = named_leaves(position)
        resolved = resolve(position, supports)
        for (name, leaf), support in zip(leaves.items(), resolved, strict=True):
            if support == discrete or np.dtype(getattr(leaf, "dtype", float)).kind in "biu":
                raise ValueError(
                    f'"{name}" is discrete, and this method needs continuous parameters. Give it a '
                    f'block of its own, as in gibbs({{"{name}": categorical(num_values), ...}}), '
                    "or sum it out of the density. If it is continuous, start it at a float."
                )
        shapes = tuple(np.shape(leaf) for leaf in leaves.values())
        return cls(jax.tree.structure(position), tuple(leaves), shapes, resolved)

    @property
    def free_shapes(self) -> list[Shape]:
        """The shape of each leaf's unconstrained coordinates."""
        return [s.free_shape(shape) for s, shape in zip(self.supports, self.shapes, strict=True)]

    @property
    def size(self) -> int:
        """The length of the flat vector."""
        return sum(math.prod(shape) for shape in self.free_shapes)

    @property
    def names(self) -> list[str]:
        """A name for each coordinate of the flat vector."""
        pairs = zip(self.leaf_names, self.free_shapes, strict=True)
        return [element for name, shape in pairs for element in element_names(name, shape)]

    def flatten(self, position: PyTree) -> Array:
        """The unconstrained vector of `position`."""
        leaves = self.structure.flatten_up_to(position)
        xp = namespace(*leaves)
        parts = []
        for leaf, shape, free, support in zip(
            leaves, self.shapes, self.free_shapes, self.supports, strict=True
        ):
            leading = np.shape(leaf)[: np.ndim(leaf) - len(shape)]
            parts.append(support.unconstrain(xp.asarray(leaf)).reshape(*leading, math.prod(free)))
        return xp.concatenate(parts, -1)

    def unflatten(self, vector: Array) -> tuple[PyTree, Array]:
        """The position in the user's coordinates, and the log Jacobian of the map to it."""
        leading = vector.shape[:-1]
        leaves, log_jacobian = [], namespace(vector).zeros(leading, vector.dtype)
        for part, support in zip(self._parts(vector), self.supports, strict=True):
            value, terms = support.constrain(part)
            leaves.append(value)
            if terms is not None:
                log_jacobian = log_jacobian + terms.sum(tuple(range(len(leading), terms.ndim)))
        return jax.tree.unflatten(self.structure, leaves), log_jacobian

    def evaluate(self, function: Callable[[Array], Array], vector: Array) -> Array:
        """`function(vector)`, in a form that compiles quickly however many leaves there are."""
        return vectorized(function, vector) if len(self.shapes) >= _MANY else function(vector)

    def _parts(self, vector: Array) -> list[Array]:
        """Each leaf's unconstrained coordinates."""
        shapes = self.free_shapes
        # One split has one concatenation as its gradient; slices would pad and add.
        parts = namespace(vector).split(vector, np.cumsum([*map(math.prod, shapes)])[:-1], -1)
        return [x.reshape(vector.shape[:-1] + s) for x, s in zip(parts, shapes, strict=True)]

    @property
    def has_radii(self) -> bool:
        """Whether the vector holds more than the position: the radius of an angle or direction."""
        return any(isinstance(support, Sphere) for support in self.supports)

    def radius_penalty(self, vector: Array) -> Array:
        """What holds each radius at 1 in a search that leaves out the Jacobian."""
        pairs = zip(self.supports, self._parts(vector), strict=True)
        return sum(s.penalty(part).sum() for s, part in pairs if isinstance(s, Sphere))

    def with_radii_of(self, vector: Array, earlier: Array) -> Array:
        """`vector`, which `flatten` gave radii of 1, with those of an `earlier` one."""
        if not self.has_radii:
            return vector
        parts = list(map(with_radius_of, self.supports, self._parts(vector), self._parts(earlier)))
        return namespace(*parts).concatenate([part.ravel() for part in parts])

    def around(self, draws: PyTree) -> "Layout":
        """A layout without radii, for a posterior near `draws`, which have one leading axis."""
        pairs = zip(self.supports, self.structure.flatten_up_to(draws), strict=True)
        charts = (s.chart(np.asarray(x)) if isinstance(s, Sphere) else s for s, x in pairs)
        return replace(self, supports=tuple(charts))
