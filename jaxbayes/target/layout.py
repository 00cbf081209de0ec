"""The map between a pytree in the user's coordinates and one unconstrained vector."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxbayes.core.trees import Array, PyTree, element_names, named_leaves, namespace
from jaxbayes.target.supports import Shape, Support, discrete, resolve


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
        xp, leading = namespace(vector), vector.shape[:-1]
        sizes = [math.prod(shape) for shape in self.free_shapes]
        # One split has one concatenation as its gradient; slices would pad and add.
        parts = xp.split(vector, np.cumsum(sizes)[:-1], -1)
        leaves, log_jacobian = [], xp.zeros(leading, vector.dtype)
        for part, shape, support in zip(parts, self.free_shapes, self.supports, strict=True):
            value, terms = support.constrain(part.reshape(leading + shape))
            leaves.append(value)
            if terms is not None:
                log_jacobian = log_jacobian + terms.sum(tuple(range(len(leading), terms.ndim)))
        return jax.tree.unflatten(self.structure, leaves), log_jacobian
