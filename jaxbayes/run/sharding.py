"""Data that is split over devices."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxbayes.core.backend import default_devices
from jaxbayes.core.placement import mesh_of, put
from jaxbayes.core.trees import PyTree, named_leaves
from jaxbayes.target import prepare_data


def shard(data: PyTree, *, devices: Sequence[Any] | None = None) -> PyTree:
    """Split the rows of `data` over devices, for a likelihood too large for one.

    The arrays with the most rows are split, and the others are copied to every device. Pass the
    result as `data=`. Arrays that you have sharded yourself work in the same way.
    """
    data, mesh = prepare_data(data, allow_nan=True), mesh_of(devices or default_devices(), "rows")
    rows = max((len(leaf) for leaf in named_leaves(data).values() if leaf.ndim), default=0)
    if not rows or rows % mesh.size:
        raise ValueError(
            f"data has {rows} rows, which do not divide among {mesh.size} devices. Add "
            f"{-rows % mesh.size or mesh.size} rows, and a column of weights that is zero for them."
        )

    def place(leaf: Any) -> jax.Array:
        spec = PartitionSpec("rows") if leaf.shape[:1] == (rows,) else PartitionSpec()
        return put(leaf, NamedSharding(mesh, spec))

    return jax.tree.map(place, data)
