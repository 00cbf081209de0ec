"""Work through data a few rows at a time."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core.compile import Program
from jaxbayes.core.trees import Array, PyTree
from jaxbayes.estimation.problem import FlatDensity
from jaxbayes.target import Model


def take_rows(data: PyTree, rows: int, index: Array) -> PyTree:
    """Index the arrays that have `rows` rows, and pass the others whole."""
    return jax.tree.map(lambda x: x[index] if x.shape[:1] == (rows,) else x, data)


@dataclass(frozen=True)
class Minibatches:
    """A model's flat density, summed or estimated `size` rows at a time."""

    density: FlatDensity
    model: Model
    rows: int
    size: int

    def terms(self, vector: Array, batch: PyTree) -> Array:
        """The log-likelihood of each row of a batch."""
        values = self.model.log_likelihood(self.density.layout.unflatten(vector)[0], batch)
        return values.reshape(len(values), -1).sum(1).astype(vector.dtype)

    def _terms(self, vector: Array, data: PyTree, index: Array) -> Array:
        return self.terms(vector, take_rows(data, self.rows, index))

    def prior(self, vector: Array) -> Array:
        position, log_jacobian = self.density.layout.unflatten(vector)
        value = self.model.log_prior(position)
        return jnp.asarray(value + log_jacobian if self.density.jacobian else value, vector.dtype)

    def __call__(self, vector: Array, data: PyTree) -> Array:
        """The exact density, with one batch's intermediates in memory, for its gradient too."""

        def batch_total(first: Array) -> Array:
            index = first + jnp.arange(self.size)
            terms = self._terms(vector, data, jnp.minimum(index, self.rows - 1))
            return jnp.where(index < self.rows, terms, 0).sum()

        totals = lax.map(jax.checkpoint(batch_total), jnp.arange(0, self.rows, self.size))
        return self.prior(vector) + totals.sum()

    def ascend(self, optimizer: Any, steps: int, key: Array, start: Array, data: PyTree) -> Array:
        """Take `steps` stochastic steps, each on rows drawn with replacement."""
        import optax

        optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(0.05, max(steps, 1)))

        def loss(vector: Array, index: Array) -> Array:
            return -self.prior(vector) / self.rows - self._terms(vector, data, index).mean()

        def step(number: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
            vector, optimizer_state = state
            index = jax.random.randint(jax.random.fold_in(key, number), (self.size,), 0, self.rows)
            update, optimizer_state = optimizer.update(
                jax.grad(loss)(vector, index), optimizer_state, vector
            )
            return vector + update, optimizer_state

        return lax.fori_loop(0, steps, step, (start, optimizer.init(start)))[0]


def _both_ways(batches: Minibatches, vector: Array, data: PyTree) -> tuple[Array, Array]:
    index = jnp.arange(min(batches.rows, max(batches.size, 8)))
    whole, some = (batches._terms(vector, data, rows) for rows in (index, index[::-2]))
    return whole[::-2], some


def split_into_minibatches(
    density: FlatDensity, start: Array, data: PyTree, size: int
) -> Minibatches:
    """Check that each row's likelihood depends on that row alone, and batch the density."""
    model = density.logdensity
    if not isinstance(model, Model):
        raise TypeError("batch_size needs a jaxbayes.Model, whose likelihood has a value a row.")
    shape = Program(model.log_likelihood).eval_shape(density.layout.unflatten(start)[0], data).shape
    advice = (
        "batch_size needs a log_likelihood whose value for a row depends on that row alone, and "
        "data whose arrays have the rows on their first axis."
    )
    if not shape or not any(leaf.shape[:1] == shape[:1] for leaf in jax.tree.leaves(data)):
        raise ValueError(f"{advice} No array in data has as many rows as its result, {shape}.")
    batches = Minibatches(density, model, shape[0], min(size, shape[0]))
    # Zeros at the start could hide a dependence between rows.
    shifted = start + np.linspace(0.01, 0.02, len(start), dtype=start.dtype)
    try:
        whole, some = Program(_both_ways, batches)(shifted, data)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{advice} On a batch of rows it failed: {error}") from error
    if whole.shape != some.shape or not (
        isinstance(whole, jax.core.Tracer) or same_values(whole, some)
    ):
        raise ValueError(f"{advice} Its values changed when other rows were left out.")
    return batches


def same_values(first: Array, second: Array) -> bool:
    """Whether two log-likelihoods agree up to rounding."""
    return np.allclose(first, second, rtol=1e-4, atol=1e-4, equal_nan=True)
