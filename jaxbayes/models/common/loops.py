"""Sequential loops at native speed on a CPU.

XLA's CPU runtime dispatches each operation of a loop body separately, which costs about a
microsecond for a body that does 50 ns of work. XLA avoids that for tiny loops by compiling the
whole loop into one function, and marks them with an attribute. `native` sets the same attribute
on loops of our choice. An XLA that ignores it gives the same results, more slowly.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.experimental.xla_metadata import set_xla_metadata

from jaxbayes.target.inputs import on_cpu
from jaxbayes.target.trees import row


def native(loop: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `loop` as one CPU function.

    It must not scatter, sort or call LAPACK, nor sum or multiply thousands of values in one
    operation, which XLA would hand to a library: use `dot`.

    Every traced value has to be an argument. Batching would turn slice updates into scatters,
    so under `vmap` the chains take turns.
    """
    if not on_cpu():
        return loop

    @sequential_vmap
    def marked(*args: Any) -> Any:
        # XLA aborts if such a function has an unused argument, and its own simplifications can
        # make one. So one barrier hides constants from it, and every argument is also a result,
        # which another barrier keeps alive.
        args = lax.optimization_barrier(args)
        results = jax.jit(lambda *args: (loop(*args), args))(*args)
        results = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
        return lax.optimization_barrier(results)[0]

    return marked


def window(array: Array, start: Array, size: int) -> Array:
    """`array[start : start + size]`."""
    return lax.dynamic_slice_in_dim(array, start, size, allow_negative_indices=False)


def dot(left: Array, right: Array, first: Array | int = 0) -> Array:
    """`(left * right)[first:].sum(0)`, as a loop that `native` takes at any size."""

    def add(index: Array, total: Array) -> Array:
        return total + row(left, index) * row(right, index)

    return lax.fori_loop(first, len(left), add, jnp.zeros_like(left[0]))
