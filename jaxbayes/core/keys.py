"""A user's random key, of either of JAX's two kinds, for compiled code and for the host."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxbayes.core.trees import Array, PyTree

ON_THE_HOST = (
    "This function runs a loop on the host, so it cannot be called under jit or vmap. There, use "
    "jaxbayes.run_chains, or jaxbayes.warm_up and a kernel's step."
)


def _is_typed(key: Any) -> bool:
    """Whether `key` is typed, as against raw words. Anything but one key is refused."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and not key.ndim:
        return True
    if dtype == np.uint32 and key.shape in ((2,), (4,)):
        return False
    raise TypeError(f"key must be one PRNG key, such as jax.random.key(0), but it is {key!r:.60}.")


def typed_key(key: Any) -> jax.Array:
    """The key as `jax.random.key` makes it."""
    return key if _is_typed(key) else jax.random.wrap_key_data(key)


def key_words(key: Any) -> list[int]:
    """The numbers in the key."""
    if isinstance(key, jax.core.Tracer):
        raise TypeError(ON_THE_HOST)
    return np.asarray(jax.random.key_data(key) if _is_typed(key) else key).tolist()


def host_generator(key: Any, purpose: int = 0) -> np.random.Generator:
    """A NumPy generator for work on the host, where each JAX call would be a compilation."""
    return np.random.default_rng([*key_words(key), purpose])


@jax.tree_util.register_dataclass
@dataclass
class _StoredKey:
    """A key as numbers that NumPy, a checkpoint and a native function can hold."""

    bits: Array
    implementation: Any = field(metadata={"static": True})


def pack_keys(tree: PyTree) -> PyTree:
    """A tree with plain arrays for all its leaves."""

    def plain(leaf: Any) -> Any:
        leaf = jax.numpy.asarray(leaf)
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return _StoredKey(jax.random.key_data(leaf), jax.random.key_impl(leaf))
        return leaf

    return jax.tree.map(plain, tree)


def unpack_keys(tree: PyTree) -> PyTree:
    """The inverse of `pack_keys`."""

    def stored(node: Any) -> bool:
        return isinstance(node, _StoredKey)

    return jax.tree.map(
        lambda x: jax.random.wrap_key_data(x.bits, impl=x.implementation) if stored(x) else x,
        tree,
        is_leaf=stored,
    )
