"""The loss on several devices: collectives over an axis name, and arrays sharded under `jit`.

Left alone, the partitioner runs the whole loop over blocks on every device. So with sharded arrays
the sweep, and nothing else, runs under a `shard_map` that splits the queries.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from jax._src.core import get_axis_env
from jax.sharding import AbstractMesh
from jaxtyping import Array

from jaxcpc.loss.blocks import padded
from jaxcpc.loss.fused import Features, Sweep
from jaxcpc.loss.negatives import Rows, Rule


def device_count(axis_name: Hashable | None) -> int:
    return 1 if axis_name is None else jax.lax.axis_size(axis_name)


def device_index(axis_name: Hashable | None) -> Any:
    return 0 if axis_name is None else jax.lax.axis_index(axis_name)


def gather(local: Any, axis_name: Hashable | None) -> Any:
    return local if axis_name is None else jax.lax.all_gather(local, axis_name, tiled=True)


def total(local: Any, axis_name: Hashable | None) -> Any:
    return local if axis_name is None else jax.lax.psum(local, axis_name)


def maximum(local: Array, axis_name: Hashable | None) -> Array:
    local = jax.lax.stop_gradient(local)
    return local if axis_name is None else jax.lax.pmax(local, axis_name)


class Layout(NamedTuple):
    """The mesh that sharded arguments lie on, and how to use it."""

    mesh: AbstractMesh
    axes: tuple[str, ...]
    """The axes over which to split the queries."""
    query_axes: Any
    """The explicit axes that the queries came on, and that their metrics return on."""

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)


def find_layout(arrays: Any, axis_name: Hashable | None) -> Layout | None:
    """The layout of a tree of arrays that starts with the queries. None if nothing is sharded."""
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(arrays)]
    meshes = [jax.sharding.get_abstract_mesh(), *(sharding.mesh for sharding in shardings)]
    mesh = next((mesh for mesh in meshes if mesh.auto_axes or mesh.explicit_axes), None)
    if mesh is None:
        return None
    # An automatic axis does not tell whether it splits an array, so all of them are used.
    used = {*mesh.auto_axes, *jax.tree.leaves([tuple(sharding.spec) for sharding in shardings])}
    # JAX has no public way to ask which axes `vmap(spmd_axis_name=...)` has taken.
    used -= set(get_axis_env().spmd_axis_names)
    axes = tuple(axis for axis in mesh.axis_names if axis in used and mesh.shape[axis] > 1)
    by_hand = axis_name is not None or mesh.manual_axes
    return Layout(mesh, () if by_hand else axes, shardings[0].spec[0])


def on_automatic_axes(function: Callable, layout: Layout | None, *arguments: Any) -> Any:
    """Call `function` with explicit axes made automatic, as its gathers and sorts need."""
    if layout is None:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(layout.mesh):
        if not layout.mesh.explicit_axes:
            return function(*arguments)
        call = jax.sharding.auto_axes(
            function, axes=layout.mesh.explicit_axes, out_sharding=jax.P()
        )
        results = call(*arguments)
        return jax.tree.map(
            lambda leaf: jax.reshard(leaf, jax.P(layout.query_axes)) if leaf.ndim else leaf, results
        )


def split_queries(sweep: Sweep, layout: Layout) -> Sweep:
    """The sweep with an equal part of the queries on each device, and all keys on every one."""

    def on_device(per_query: tuple, keys: tuple, scale: Array, rule: Rule) -> tuple:
        queries, weights, rows = per_query
        softmax, gradients = sweep(Features(queries, *keys), scale, weights, rule, rows)
        if gradients is None:
            return (softmax, None), None
        return (softmax, gradients.queries), total(gradients[1:], layout.axes)

    def pad(array: Array) -> Array:
        return padded(array, len(array) + -len(array) % layout.devices)

    def trim(rows: Rows, softmax: Any) -> Any:
        return jax.tree.map(lambda array: array[: len(rows.positives)], softmax)

    def on_mesh(features: Features, scale: Array, weights: Any, rule: Rule, rows: Any) -> tuple:
        split, whole = jax.P(layout.axes), jax.P()
        (softmax, on_queries), on_keys = jax.shard_map(
            on_device,
            mesh=jax.sharding.get_abstract_mesh(),
            in_specs=(split, whole, whole, whole),
            out_specs=(split, whole),
            axis_names=set(layout.axes),
            check_vma=False,  # The Pallas kernels do not say what varies.
        )(
            jax.tree.map(pad, (features.queries, weights, rows)),
            features[1:],
            scale,
            rule,
        )
        softmax = jax.tree.map(trim, rows, softmax, is_leaf=lambda node: isinstance(node, Rows))
        if weights is None:
            return softmax, None
        return softmax, Features(on_queries[: len(features.queries)], *on_keys)

    return on_mesh
