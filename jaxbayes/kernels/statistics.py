"""A kernel's info as named statistics, and how those of several steps make one."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.trees import Array, PyTree, plain_path

# No divergence or gradient of a skipped step goes uncounted. Other statistics are the last step's.
_TOTALS = {"diverging": "maximum", "reached_max_depth": "maximum", "gradients": "add"}


def statistic(info: Any, name: str, default: Any = None) -> Any:
    """A field of any kernel's info."""
    return info.get(name, default) if isinstance(info, Mapping) else getattr(info, name, default)


def by_name(info: PyTree) -> dict[str, Array]:
    """An info's leaves by name, such as `beta.acceptance`."""
    named = {}
    for path, leaf in jax.tree.flatten_with_path(info)[0]:
        keys = [k for k in path if k != jax.tree_util.GetAttrKey("parts")]
        named[".".join(map(str, plain_path(keys))) or "info"] = jnp.asarray(leaf)
    return named


def merge_infos(earlier: PyTree, later: PyTree) -> PyTree:
    """One info for two steps."""

    def merge(path: Any, first: Array, second: Array) -> Array:
        total = _TOTALS.get(jax.tree_util.keystr(path[-1:], simple=True).rpartition(".")[2])
        return getattr(jnp, total)(first, second) if total else second

    return jax.tree.map_with_path(merge, earlier, later)


def thinned(stats: dict[str, np.ndarray], thin: int) -> dict[str, np.ndarray]:
    """The same on the host, for each `thin` steps along the second axis."""

    def merge(name: str, steps: np.ndarray) -> np.ndarray:
        total = _TOTALS.get(name)
        return getattr(np, total).reduce(steps, -1, steps.dtype) if total else steps[..., -1]

    return {name: merge(name, value.reshape(len(value), -1, thin)) for name, value in stats.items()}
