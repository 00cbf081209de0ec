"""Spread a per-device function over every device and host."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcpc.data.batches import Batch


class Devices:
    """Data parallelism: the state is replicated, and each device takes some rows of the batch."""

    def __init__(self, devices: Sequence[Any] | None, batch_size: int) -> None:
        chosen = sorted(devices or _default_devices(), key=lambda device: device.process_index)
        self.axis_name = "devices" if len(chosen) > 1 else None
        self._mesh = Mesh(np.array(chosen), ("devices",))
        self._whole = NamedSharding(self._mesh, PartitionSpec())
        self._split = NamedSharding(self._mesh, PartitionSpec("devices"))
        # Empty rows round the batch up, so that any batch size suits any number of devices.
        each = -(-batch_size // len(chosen))
        self._size = each * len(chosen)
        mine = [n for n, device in enumerate(chosen) if device.process_index == jax.process_index()]
        if not mine:
            raise ValueError("`devices` must hold a device of every process.")
        self.rows = range(each * mine[0], each * (mine[-1] + 1))

    def compile(self, function: Callable, *, donate: bool = False) -> Callable:
        """`function(state, *batch)`, whose results are the same on every device."""
        if self.axis_name:
            whole, split = self._whole.spec, self._split.spec
            specs = whole, *[split] * len(Batch._fields)
            function = jax.shard_map(function, mesh=self._mesh, in_specs=specs, out_specs=whole)
        return jax.jit(function, donate_argnums=(0,) if donate else (), out_shardings=self._whole)

    def replicate(self, tree: Any) -> Any:
        """A copy on every device, which a step is free to overwrite."""

        def put(leaf: Any) -> Any:
            values = to_host(leaf).copy()
            array = jax.make_array_from_process_local_data(self._whole, values, values.shape)
            return like(leaf, array)

        return jax.tree.map(put, tree)

    def split(self, batch: Batch) -> Batch:
        """This host's `rows` as part of the global batch."""
        put = jax.make_array_from_process_local_data
        return Batch(*(put(self._split, part, (self._size, *part.shape[1:])) for part in batch))


def _default_devices() -> Sequence[Any]:
    device = jax.default_device.value
    return jax.devices(device) if device is None or isinstance(device, str) else [device]


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_host(leaf: Any) -> np.ndarray:
    """A replicated array or random key, as plain numbers."""
    return np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def like(leaf: Any, values: Any) -> Any:
    """The inverse of `to_host`."""
    if _is_key(leaf):
        return jax.random.wrap_key_data(values, dtype=leaf.dtype)
    return jax.numpy.asarray(values)


def is_first_host() -> bool:
    return jax.process_index() == 0


def on_any_host(flag: bool) -> bool:
    """Whether any host raised the flag. Every host must call this, and waits for the others."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.asarray(flag)).any())
