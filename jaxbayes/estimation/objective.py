"""What the optimiser minimises, and where the optimiser's own arithmetic runs.

The optimiser is written once, for NumPy or JAX. Under the user's `jit` or `vmap` all of it is
traced. In a plain call only the derivatives are compiled and the loops run on the host, which
takes about a third of the time, since compiling the loops was most of it, and answers Ctrl-C.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core.batches import batch_size, even_size, map_batches
from jaxbayes.core.compile import Program
from jaxbayes.core.trees import Array, PyTree
from jaxbayes.target import Layout

Density = Callable[[Array, PyTree], Array]
State = TypeVar("State")


def _loss(density: Density, position: Array, data: PyTree) -> Array:
    # Accelerators multiply float32 matrices with fewer digits unless told otherwise.
    with jax.default_matmul_precision("highest"):
        return -density(position, data)


def _value_and_gradient(loss: Density, position: Array, data: PyTree) -> tuple[Array, Array]:
    return jax.value_and_grad(loss)(position, data)


def _product(loss: Density, position: Array, tangent: Array, data: PyTree) -> Array:
    return jax.jvp(lambda x: jax.grad(loss)(x, data), (position,), (tangent,))[1]


def _products(loss: Density, position: Array, tangents: Array, data: PyTree) -> Array:
    return jax.vmap(lambda tangent: _product(loss, position, tangent, data))(tangents)


def _solve(loss: Density, position: Array, vector: Array, data: PyTree) -> Array:
    product = functools.partial(_product, loss, position, data=data)
    return jax.scipy.sparse.linalg.cg(product, vector, tol=1e-3, maxiter=500)[0]


def _jacobian_slope(layout: Layout, position: Array) -> Array:
    return jax.grad(lambda x: layout.unflatten(x)[1])(position)


class Objective:
    """The negative of a flat log-density, for an optimiser that is being traced."""

    xp: Any = jnp

    def __init__(self, density: Density, layout: Layout, start: Array, data: PyTree) -> None:
        self._loss, self._slope = Program(_loss, density), Program(_jacobian_slope, layout)
        self._products, self._solve = Program(_products, self._loss), Program(_solve, self._loss)
        self._gradient, self.data = Program(_value_and_gradient, self._loss), data
        self._batch = batch_size(self._loss, start, data)

    def fetch(self, arrays: PyTree) -> PyTree:
        """The results of a compiled call, as the optimiser's kind of array."""
        return arrays

    def loop(
        self, going: Callable[[State], Any], body: Callable[[State], State], state: State
    ) -> State:
        """`lax.while_loop`."""
        return lax.while_loop(going, body, state)

    def map(self, function: Callable[[Array], PyTree], rows: Array, batch: int = 1) -> PyTree:
        """Stack `function` of each row, tracing it once, with at most `batch` rows in memory."""
        count, size = len(rows), even_size(len(rows), batch)
        if size == 1:
            return lax.map(function, rows)
        if size == count:
            return jax.vmap(function)(rows)
        padded = jnp.resize(rows, (-(-count // size), size, rows.shape[1]))
        results = lax.map(jax.vmap(function), padded)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)

    def value_and_gradient(self, position: Array) -> tuple[Array, Array]:
        return self.fetch(self._gradient(position, self.data))

    def at_rows(self, positions: Array) -> tuple[Array, Array]:
        """The value and the gradient at each row."""
        return self.map(self.value_and_gradient, positions, self._batch)

    def hessian_products(self, position: Array, tangents: Array) -> Array:
        """The Hessian times each row."""
        return self.map(
            lambda t: _product(self._loss, position, t, self.data), tangents, self._batch
        )

    def hessian_solve(self, position: Array, vector: Array) -> Array:
        """The inverse Hessian times `vector`, roughly, by conjugate gradients."""
        return self.fetch(self._solve(position, vector, self.data))

    def jacobian_slope(self, position: Array) -> Array:
        """The gradient of the supports' log Jacobian, which points away from their edges."""
        return self.fetch(self._slope(position))


class HostObjective(Objective):
    """The same, for an optimiser that runs in NumPy."""

    xp = np

    def fetch(self, arrays: PyTree) -> PyTree:
        return jax.tree.map(np.asarray, arrays)

    def loop(
        self, going: Callable[[State], Any], body: Callable[[State], State], state: State
    ) -> State:
        while going(state):
            state = body(state)
        return state

    def map(self, function: Callable[[Array], PyTree], rows: Array, batch: int = 1) -> PyTree:
        return jax.tree.map(lambda *parts: np.stack(parts), *map(function, rows))

    def hessian_products(self, position: Array, tangents: Array) -> Array:
        size = even_size(len(tangents), self._batch)
        return map_batches(lambda rows: self._products(position, rows, self.data), tangents, size)

    def is_traced(self, start: Array, key: Array) -> bool:
        """Whether a transformation is tracing the call, so that the host cannot run it."""
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((start, key, self.data))):
            return True
        # A model may close over a tracer, which only shows in a result.
        value, _ = self._gradient(start, self.data)
        return isinstance(value, jax.core.Tracer)
