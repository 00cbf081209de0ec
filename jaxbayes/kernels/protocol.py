"""What a kernel is, and the few things that all kernels share."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.target.density import LogDensity
from jaxbayes.target.inputs import is_number_list
from jaxbayes.target.trees import Array, PyTree, named_leaves


class Kernel(Protocol):
    """A Markov transition for one chain that leaves `logdensity` invariant.

    The state is a pytree with a `position`; the info is any pytree of small arrays. Inside a
    combinator, `init` is called again whenever another kernel may have moved. To keep part of the
    state instead, define `refresh(logdensity, state, position)`.
    """

    def init(self, logdensity: LogDensity, position: PyTree, /) -> Any:
        """The state at `position`."""

    def step(self, key: Array, logdensity: LogDensity, state: Any, /) -> tuple[Any, Any]:
        """The next state, and what happened on the way."""


class PositionState(NamedTuple):
    """The state of a kernel that caches nothing."""

    position: PyTree


class DensityState(NamedTuple):
    """The state of a kernel that caches the density in the user's coordinates."""

    position: PyTree
    logdensity: Array


class MoveInfo(NamedTuple):
    """What happened in a step that is accepted or rejected."""

    acceptance: Array
    """The probability of accepting."""
    accepted: Array
    logdensity: Array


def require_kernel(kernel: Any, where: str) -> None:
    """Refuse anything without `init` and `step`."""
    if isinstance(kernel, type) or not all(
        callable(getattr(kernel, m, 0)) for m in ("init", "step")
    ):
        hint = " Did you forget to call it?" if callable(kernel) else ""
        raise TypeError(
            f"{where} needs a kernel, an object with init and step such as nuts(), "
            f"but got {kernel!r:.80}.{hint}"
        )


def refresh(kernel: Kernel, logdensity: LogDensity, state: Any, position: PyTree) -> Any:
    """`state` at `position`, with its tuning kept and all that it caches computed anew."""
    if hasattr(kernel, "refresh"):
        return kernel.refresh(logdensity, state, position)
    # A user's kernel may wrap one of ours, whose tuning must outlive the new `init`.
    return jax.tree.map(
        lambda new, old: new._replace(tuning=old.tuning) if _has_tuning(new) else new,
        kernel.init(logdensity, position),
        state,
        is_leaf=_has_tuning,
    )


def _has_tuning(node: Any) -> bool:
    return hasattr(getattr(node, "tuning", None), "policy")


def check(kernel: Kernel, position: PyTree, supports: PyTree) -> None:
    """Let a kernel refuse a start, on the host, before the density is traced."""
    if hasattr(kernel, "_check"):
        kernel._check(position, supports)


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


def merge_infos(earlier: PyTree, later: PyTree) -> PyTree:
    """One info for two steps: the later one, but no divergence or gradient goes uncounted."""

    def merge(path: Any, first: Array, second: Array) -> Array:
        name = jax.tree_util.keystr(path[-1:], simple=True).rpartition(".")[2]
        if name in ("diverging", "reached_max_depth"):
            return jnp.maximum(first, second)
        return first + second if name == "gradients" else second

    return jax.tree.map_with_path(merge, earlier, later)
