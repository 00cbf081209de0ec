"""Where chains run: on threads, vmapped on one device, or spread over devices and hosts.

On a CPU a few chains each run the one-chain program on a thread, which uses every core, takes real
branches, and lets no chain wait. Everywhere else chains are vmapped within a device.
"""

import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxbayes.core import native
from jaxbayes.core.backend import default_devices, float_dtype
from jaxbayes.core.compile import cached, signature
from jaxbayes.core.native import Executable
from jaxbayes.core.trees import PyTree, stack, take, to_host

_MOST_THREADED = 32  # With more chains than this, SIMD across chains beats threads.


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(_MOST_THREADED, thread_name_prefix="jaxbayes")


def in_background(function: Callable[..., Any], *args: Any) -> Any:
    """A future for `function(*args)`, run with this thread's precision and default device."""
    x64, device = float_dtype() == np.float64, jax.default_device.value

    def call() -> Any:
        with jax.enable_x64(x64), jax.default_device(device):
            return function(*args)

    return _pool(os.getpid()).submit(call)


def mesh_of(devices: Sequence[Any], axis: str) -> Mesh:
    """A mesh of one axis, on which the compiler places the work."""
    return Mesh(np.array(devices), (axis,), axis_types=(AxisType.Auto,))


def put(array: Any, sharding: NamedSharding) -> jax.Array:
    """Every host has the whole array, and gives each of its devices its part."""
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        words = put(jax.random.key_data(array), sharding)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array))
    array = np.asarray(array)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def _is_split(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not leaf.sharding.is_fully_replicated


@dataclass(frozen=True)
class Placement:
    """A choice of devices for some chains. Programs take (shared, per-chain) arguments."""

    chains: int
    mesh: Mesh
    data_is_split: bool = False

    @classmethod
    def choose(cls, chains: int, data: PyTree, devices: Sequence[Any] | None) -> "Placement":
        """Follow the data if it is sharded, and otherwise spread the chains."""
        for leaf in filter(_is_split, jax.tree.leaves(data)):
            mesh = leaf.sharding.mesh
            automatic = (AxisType.Auto,) * len(mesh.axis_names)
            return cls(chains, Mesh(mesh.devices, mesh.axis_names, axis_types=automatic), True)
        devices = list(default_devices() if devices is None else devices)
        if not devices:
            raise ValueError("devices is empty. Pass some of jax.devices(), or None for all.")
        # Every host takes part, with no more of its devices than shorten the run.
        hosts: dict[int, list[Any]] = {}
        for device in devices:
            hosts.setdefault(device.process_index, []).append(device)
        each = -(-chains // len(devices))
        devices = [x for own in hosts.values() for x in own[: -(-chains // (each * len(hosts)))]]
        return cls(chains, mesh_of(devices, "chains"))

    @property
    def on_cpu(self) -> bool:
        return bool(self.mesh.devices.flat[0].platform == "cpu")

    @property
    def batched(self) -> bool:
        """Whether chains are vmapped."""
        return self.data_is_split or not self.on_cpu or self.chains > _MOST_THREADED

    @property
    def threaded(self) -> bool:
        return not self.batched and self.mesh.size == 1

    @property
    def spans_hosts(self) -> bool:
        return any(device.process_index != jax.process_index() for device in self.mesh.devices.flat)

    def share(self, data: PyTree) -> PyTree:
        """Put `data` on the devices, once for the whole run."""
        if self.mesh.size == 1:
            return jax.device_put(data, self.mesh.devices.flat[0])

        def place(leaf: Any) -> jax.Array:
            if _is_split(leaf):
                return jax.device_put(leaf, NamedSharding(self.mesh, leaf.sharding.spec))
            return put(leaf, NamedSharding(self.mesh, PartitionSpec()))

        return jax.tree.map(place, data)

    def _spread(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The program over all chains, from the one over a device's chains."""
        if self.mesh.size == 1:
            return function
        everywhere, split = PartitionSpec(), PartitionSpec("chains")
        if not self.data_is_split:
            # Chains never talk, and gradients are taken wholly inside, so the check adds nothing.
            function = jax.shard_map(
                function,
                mesh=self.mesh,
                in_specs=(everywhere, split),
                out_specs=split,
                check_vma=False,
            )
        if self.spans_hosts or self.data_is_split:
            return jax.jit(function, out_shardings=NamedSharding(self.mesh, everywhere))
        return function

    def _arguments(self, own: PyTree) -> PyTree:
        if self.threaded:
            return take(own, 0)
        if self.mesh.size == 1:
            return own
        spec, extra = PartitionSpec(), 0
        if not self.data_is_split:  # Devices need equal shares, so some chains run twice.
            spec, extra = PartitionSpec("chains"), -self.chains % self.mesh.size
        index, sharding = (
            np.arange(self.chains + extra) % self.chains,
            NamedSharding(self.mesh, spec),
        )
        return jax.tree.map(lambda leaf: put(leaf[index] if extra else leaf, sharding), own)

    def lower(
        self, function: Callable[..., Any], shared: PyTree, own: PyTree, *fixed: Hashable
    ) -> Executable:
        """`function(*fixed, shared, own)`, which is written for one chain, for all of them.

        It is cached as `jit` would cache it, so a user's function must come in as a `Traced`.
        """

        def spread(chains: Callable[..., Any]) -> Callable[..., Any]:
            if self.batched or self.threaded:
                return self._spread(chains)
            return self._spread(lambda shared, own: lax.map(partial(chains, shared), own))

        def build() -> Executable:
            one = partial(function, *fixed)
            chains, marks = (
                jax.vmap(one, (None, 0)) if self.batched else one,
                not self.data_is_split,
            )
            return native.lower(chains, arguments, cpu=self.on_cpu, may_mark=marks, spread=spread)

        arguments = shared, self._arguments(own)
        return cached(self._key(function, fixed, arguments), build)

    def lower_once(self, function: Callable[..., Any], *arguments: Any) -> Executable:
        """The same for a program that runs only a few times, and for one chain at a time."""
        build = partial(native.lower, function, arguments, cpu=self.on_cpu, once=True)
        return cached(self._key(function, "once", arguments), build)

    def _key(self, function: Callable[..., Any], fixed: Hashable, arguments: PyTree) -> Hashable:
        shardings = tuple(
            x.sharding for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array)
        )
        internals = self.on_cpu and native.enabled()
        return self, function, fixed, signature(arguments), shardings, internals

    def call(self, program: Executable, shared: PyTree, own: PyTree, *, brief: bool) -> PyTree:
        """Run a program. The result has a leading axis of chains.

        Chains vmapped on one device leave it there, so that the next call need not wait for the
        host. A `brief` call is not worth the handing over to threads.
        """
        program.compile()
        if self.batched and self.mesh.size == 1:
            return program(shared, own)
        if not self.threaded:
            result = to_host(program(shared, self._arguments(own)))
            return jax.tree.map(lambda leaf: leaf[: self.chains], result)

        if brief:
            return stack([program(shared, take(own, chain)) for chain in range(self.chains)])

        def run(chain: int) -> PyTree:
            return to_host(program(shared, take(own, chain)))

        futures = [in_background(run, chain) for chain in range(self.chains)]
        return stack([future.result() for future in futures])
