"""The generalised Gauss-Newton matrix in units of the prior: full, Kronecker-factored or diagonal.

A layer with inputs a and whitened output gradients g has the block Σ aaᵀ ⊗ ggᵀ, summed over rows
and positions. It is factored as (Σ |g|² aaᵀ) ⊗ (Σ |a|² ggᵀ) / Σ |a|²|g|². Unlike plain KFAC
(Martens and Grosse, 2015) this gives padding no weight, and it is exact whenever ggᵀ differs
between rows only by a factor: for a regression's last layer, or a dense layer with one output.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.compile import Program
from jaxbayes.nn.inputs import working
from jaxbayes.nn.methods.layers import Layer, find_layers, tapped
from jaxbayes.nn.objective import Data, LogPosterior, Rows
from jaxbayes.nn.passes import summed
from jaxbayes.nn.task import Task

_MOST_EXACT = 32  # backward passes for one row; with more outputs, random combinations stand in
_EXACT_WORK = 1e10  # multiplications beyond which Kronecker factors are estimated from a sample
_LEAST_ROWS = 8192  # in such a sample
_OVERHEAD = 64  # A narrow matrix product costs about as much as one that is this much wider.
_WIDEST_FACTOR = 4097  # beyond this a factor keeps only its diagonal


class Eigenbasis(NamedTuple):
    """Eigenvectors of a block: a matrix for each side of it, or None where that is diagonal."""

    places: np.ndarray
    inputs: np.ndarray | None
    outputs: np.ndarray | None


class Curvature(NamedTuple):
    values: np.ndarray  # eigenvalues, one in the place of each weight
    bases: list[Eigenbasis]  # a weight in none of these is an eigenvector by itself

    def rotate(self, vectors: np.ndarray) -> np.ndarray:
        """Rows of coordinates in the eigenvectors, as offsets of the weights."""
        vectors = vectors.copy()
        for places, inputs, outputs in self.bases:
            block = vectors.T[places]  # (inputs, outputs, rows)
            if inputs is not None:
                block = np.tensordot(inputs.astype(block.dtype), block, 1)
            if outputs is not None:
                block = outputs.astype(block.dtype) @ block
            vectors.T[places] = block
        return vectors


class Fit(NamedTuple):
    """How well a position fits the rows."""

    log_likelihood: Any
    counts: Any  # the targets' total weight, for each output
    squares: Any  # their squared z-scores, likewise, where the noise is learned


def fit_of(objective: LogPosterior, distribution: Any, rows: Rows) -> Fit:
    value = jnp.sum(distribution.log_density(rows.targets) * rows.counts)
    if objective.likelihood.name != "gaussian":
        return Fit(value, rows.counts.sum(), 0.0)
    squares = ((rows.targets - distribution.mean) / distribution.std) ** 2 * rows.counts
    axes = tuple(range(squares.ndim - 1))
    return Fit(value, rows.counts.sum(axes), squares.sum(axes))


class GaussNewton:
    """Measures the curvature and the fit, in one pass over the rows."""

    def __init__(self, key: jax.Array, task: Task, form: str) -> None:
        self.key, self.task, self.full = key, task, form == "full"
        objective, forward = task.objective, task.objective.forward
        self.layers = find_layers(forward) if form == "kronecker" else []
        factored = np.zeros(objective.size, bool)
        for layer in self.layers:
            factored[layer.places] = True
        self.unfactored = np.flatnonzero(~factored)
        starts = np.cumsum([0, *(leaf.size for leaf in forward.network.weights)])[:-1]
        leaves = np.flatnonzero(~factored[starts]).tolist()
        most = _MOST_EXACT
        if form == "kronecker":
            affordable = _EXACT_WORK / (objective.rows * (forward.cost + len(self.unfactored)))
            most = int(np.clip(affordable, 1, 4 * _MOST_EXACT))
        self.passes = min(most, math.prod(forward.output_shape))
        self._program = Program(_sums, objective, self.layers, leaves, self.full, most)

    def __call__(self, position: np.ndarray) -> tuple[Curvature, Fit]:
        task, objective = self.task, self.task.objective
        widths = [layer.positions * len(layer.places) for layer in self.layers]
        width = max([self.passes * max(len(self.unfactored), objective.forward.widest()), *widths])
        data, position = jax.device_put((task.data._replace(rows=None), working(position)))
        factors, rest, fit = summed(
            lambda number, rows: self._program(self.key, number, position, data, rows),
            task.epoch(),
            width,
        )
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((factors, rest))):
            raise FloatingPointError(
                "The curvature is not finite. Check that the module's gradients are finite, and "
                "if Laplace trained it, lower learning_rate."
            )
        scale, values, bases = task.data.prior_scale.astype(float), np.zeros(objective.size), []
        values[self.unfactored], vectors = _eigen(rest, scale[self.unfactored])
        if self.full:
            bases.append(Eigenbasis(self.unfactored[:, None], vectors, None))
        for layer, (inputs, outputs) in zip(self.layers, factors, strict=True):
            total = outputs.trace() if outputs.ndim == 2 else outputs.sum()
            left, right = _eigen(inputs, scale[layer.places[:, 0]]), _eigen(outputs, np.ones(1))
            values[layer.places] = np.outer(left[0], right[0]) / max(total, 1e-300)
            bases.append(Eigenbasis(layer.places, left[1], right[1]))
        return Curvature(values, bases), fit


def _eigen(matrix: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Of a symmetric matrix, or a diagonal given as a vector, with both sides scaled."""
    if matrix.ndim == 1:
        return matrix * scale**2, None
    values, vectors = np.linalg.eigh(matrix * np.outer(scale, scale))
    return np.maximum(values, 0), vectors


def _gram(rows: jax.Array, whole: bool) -> jax.Array:
    rows = rows.reshape(-1, rows.shape[-1])
    return jnp.matmul(rows.T, rows, precision="highest") if whole else jnp.sum(rows**2, axis=0)


def _factors(rows: int, layer: Layer, operands: jax.Array, gradients: jax.Array) -> list[jax.Array]:
    """A layer's two sums over a batch. Where all the data's `rows` would be costly, the same share
    of each batch stands in for it."""
    work = rows * layer.positions * sum((width + _OVERHEAD) ** 2 for width in layer.places.shape)
    used = math.ceil(len(operands) * min(1, max(_EXACT_WORK / work, _LEAST_ROWS / rows)))
    some = np.arange(used) * len(operands) // used  # spread out, since a batch may end in padding
    a = jax.vmap(layer.inputs)(operands[some]).astype(float)  # (rows, positions, inputs)
    g = jax.vmap(jax.vmap(layer.outputs))(gradients[some]).astype(float)  # and an axis of passes
    sides = (
        a * jnp.sqrt(jnp.sum(g**2, axis=(1, 3)))[:, :, None],
        g * jnp.linalg.norm(a, axis=2)[:, None, :, None],
    )
    return [
        _gram(side, side.shape[-1] <= _WIDEST_FACTOR) * (len(operands) / used) for side in sides
    ]


def _sums(
    objective: LogPosterior,
    layers: list[Layer],
    leaves: list[int],
    full: bool,
    most_passes: int,
    key: jax.Array,
    number: int,
    position: jax.Array,
    data: Data,
    rows: Rows,
) -> tuple[list[Any], jax.Array, Fit]:
    """Over a batch: each layer's two factors, the matrix of the other `leaves`, and the fit."""
    weights = objective.forward.network.unflatten(objective.weights(position, data))
    network, log_noise = tapped(objective.forward, layers), objective.log_noise(position, data)

    def one_row(row: Rows, key: jax.Array) -> Any:
        def whitened(nudges: list[Any], free: dict[int, Any]) -> tuple[jax.Array, Any]:
            arrays = [free.get(i, array) for i, array in enumerate(weights)]
            outputs, operands = network(arrays, data.fixed, row.features, nudges)
            values = objective.likelihood(outputs, log_noise).whitened(row.targets[None])[0]
            if objective.likelihood.has_constant_noise:
                values = values[..., :1]
            return (values * jnp.sqrt(row.counts)[..., None]).ravel(), (outputs[0], operands)

        results = [layer.equation.outvars[0].aval for layer in layers]
        zeros = [jnp.zeros(result.shape, result.dtype) for result in results]
        free = {i: weights[i] for i in leaves}
        values, pull, (outputs, operands) = jax.vjp(whitened, zeros, free, has_aux=True)
        probes = jnp.eye(min(values.size, most_passes), dtype=values.dtype)
        if values.size > most_passes:
            signs = jax.random.rademacher(key, (most_passes, values.size), values.dtype)
            probes = signs / math.sqrt(most_passes)
        gradients, others = jax.vmap(pull)(probes)
        others = [others[i].reshape(len(probes), -1).astype(float) for i in leaves]
        return outputs, operands, gradients, others

    keys = jax.random.split(jax.random.fold_in(key, number), len(rows.targets))
    outputs, operands, gradients, others = jax.vmap(one_row)(rows, keys)
    factors = [
        _factors(objective.rows, *each) for each in zip(layers, operands, gradients, strict=True)
    ]
    if full:
        rest = _gram(jnp.concatenate(others, axis=-1), whole=True)
    else:
        rest = jnp.concatenate([jnp.zeros(0), *(_gram(part, whole=False) for part in others)])
    return factors, rest, fit_of(objective, objective.likelihood(outputs, log_noise), rows)
