"""The states and infos that several kernels share, and checks of what a user's code returns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxbayes.core.trees import Array, PyTree, named_leaves
from jaxbayes.target.inputs import is_number_list


class PositionState(NamedTuple):
    """The state of a kernel that caches nothing."""

    position: PyTree


class DensityState(NamedTuple):
    """The state of a kernel that caches the density in the user's coordinates."""

    position: PyTree
    logdensity: Float[Array, ""]


class MoveInfo(NamedTuple):
    """What happened in a step that is accepted or rejected."""

    acceptance: Float[Array, ""]
    """The probability of accepting."""
    accepted: Bool[Array, ""]
    logdensity: Float[Array, ""]


def checked_state(state: Any) -> Any:
    """What a kernel's `init` returned, which must have a position."""
    if "position" not in dir(state):
        raise TypeError(
            f"A kernel's state needs a `position`, but init returned {type(state).__name__}. "
            "Return a NamedTuple with that field."
        )
    return state


def checked_step(result: Any) -> tuple[Any, Any]:
    """What a kernel's `step` returned, which must be a pair."""
    if not isinstance(result, tuple) or len(result) != 2 or "position" in dir(result):
        raise TypeError("A kernel's step must return a pair: (state, info).")
    return result


def as_position(position: PyTree, dtype: Any = None) -> PyTree:
    """Python numbers and lists as arrays, of `dtype` if one is given. Arrays keep their type."""

    def convert(leaf: Any) -> Array:
        wanted = leaf.dtype if hasattr(leaf, "dtype") else dtype or np.asarray(leaf).dtype
        return jnp.asarray(leaf, jax.dtypes.canonicalize_dtype(wanted))

    return jax.tree.map(convert, position, is_leaf=is_number_list)


def like(value: PyTree, position: PyTree, source: str) -> PyTree:
    """`value`, from the user's function `source`, checked against `position` and cast alike."""
    want, got = (
        {name: np.shape(leaf) for name, leaf in named_leaves(tree).items()}
        for tree in (position, value)
    )
    if want != got:
        raise ValueError(f"{source} returned shapes {got}, but it must return shapes {want}.")
    leaves = []
    for (name, old), new in zip(
        named_leaves(position).items(), jax.tree.leaves(value), strict=True
    ):
        if old.dtype.kind in "biu" and jnp.asarray(new).dtype.kind == "f":
            raise TypeError(f'{source} returned floats for "{name}", which holds integers.')
        leaves.append(jnp.asarray(new, old.dtype))
    return jax.tree.unflatten(jax.tree.structure(position), leaves)
