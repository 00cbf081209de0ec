"""Sums over a task's rows, a batch at a time."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.batches import padded
from jaxbayes.core.compile import Program
from jaxbayes.core.trees import count_of
from jaxbayes.nn import tracing
from jaxbayes.nn.inputs import working
from jaxbayes.nn.objective import Data, LogPosterior, Rows
from jaxbayes.nn.task import Task

SCORED_DRAWS, SCORED_ROWS = 16, 512
"""The draws, or opposite pairs of them, and the training rows by which a posterior is judged."""


def summed(function: Callable[[int, Rows], Any], blocks: Iterable[Rows], width: int) -> Any:
    """The sum in float64 of `function(number, batch)`, whose widest array has `width` a row."""
    total, number = None, 0
    for block in blocks:
        for rows, real in padded(block, tracing.rows_at_once(width, count_of(block))):
            rows.counts[real:] = 0
            parts, number = function(number, rows), number + 1
            if total is None:
                total = jax.tree.map(lambda part: np.zeros(np.shape(part)), parts)
            jax.tree.map(lambda sums, part: np.add(sums, np.asarray(part), sums), total, parts)
    return total


class PredictiveLoss:
    """The mean negative log posterior predictive density of some rows' targets."""

    def __init__(self, task: Task, rows: Rows) -> None:
        self._forward, self._rows = task.objective.forward, rows
        self._data = jax.device_put(task.data._replace(rows=None))
        self._program = Program(_log_predictive, task.objective)

    def __call__(self, positions: np.ndarray, center: np.ndarray | None = None) -> float:
        """With a `center`, the network is linearised there, and each draw has a mirror image."""
        return float(self.both(positions, center)[0])

    def both(self, positions: np.ndarray, center: np.ndarray | None) -> np.ndarray:
        """That loss, and for classes its expectation if the `center`'s probabilities were true."""
        arrays = jax.device_put(jax.tree.map(working, (positions, center)))
        program = functools.partial(self._program, *arrays, self._data)
        width = len(positions) * self._forward.widest()
        total = summed(lambda _, rows: program(rows), [self._rows], width)
        return -total / self._rows.counts.sum()


def _log_predictive(
    objective: LogPosterior, positions: jax.Array, center: jax.Array | None, data: Data, rows: Rows
) -> jax.Array:
    outputs = functools.partial(objective.outputs, data=data, features=rows.features)
    log_noise = jax.vmap(objective.log_noise, (0, None))(positions, data)
    if center is None:
        each = objective.forward.over_draws(outputs, positions)
    else:
        middle, derivative = tracing.linearized(outputs, center, objective.forward.reverse_only)
        changes = objective.forward.over_draws(derivative, positions - center[None])
        each = middle[None] + jnp.concatenate([changes, -changes])
        log_noise = jnp.concatenate([log_noise, log_noise])

    def mixture(logs: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(logs, axis=0) - math.log(len(logs))

    def log_density(outputs: jax.Array, log_noise: jax.Array) -> jax.Array:
        return objective.likelihood(outputs, log_noise).log_density(rows.targets)

    def log_probabilities(outputs: jax.Array) -> jax.Array:
        return jax.tree.leaves(objective.likelihood(outputs, log_noise[0]))[0]

    found = expected = mixture(jax.vmap(log_density)(each, log_noise))
    if center is not None and objective.likelihood.has_classes:
        terms = jnp.exp(log_probabilities(middle)) * mixture(jax.vmap(log_probabilities)(each))
        expected = terms.sum(axis=-1)
    return jnp.stack([jnp.sum(values * rows.counts) for values in (found, expected)])
