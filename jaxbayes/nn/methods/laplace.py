"""The linearised Laplace approximation (MacKay, 1992; Immer et al., 2021)."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.batches import padded
from jaxbayes.core.compile import Program
from jaxbayes.nn import tracing
from jaxbayes.nn.methods.base import Runner, Solution, affordable, normal_draws
from jaxbayes.nn.methods.optimization import MAP
from jaxbayes.nn.objective import Data, LogPosterior, Rows
from jaxbayes.nn.task import Task, narrowed, working
from jaxbayes.results.problems import Problem

_MOST_DENSE = 2100  # weights: enough for a head of two classes on 1,024 features
_MOST_EXACT = 32  # outputs for one row; with more, so many random combinations stand in for them


@dataclasses.dataclass(frozen=True, kw_only=True)
class Laplace(MAP):
    """A Gaussian around the `MAP` network, whose options it shares, with Gauss-Newton curvature.

    `weights="last_layer"` has a full covariance up to 2,100 weights, and a diagonal one beyond.
    `weights="all"` is diagonal. With `tune_prior`, the prior's precision is multiplied by the
    factor that maximises the evidence. Predictions use the network linearised at its mode.
    """

    weights: str = "last_layer"
    tune_prior: bool = True
    draws: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights not in ("last_layer", "all"):
            raise ValueError(f'weights must be "last_layer" or "all", not {self.weights!r}.')

    def _solve(self, key: jax.Array, task: Task, run: Runner) -> Solution:
        if task.objective.custom_prior is not None:
            raise ValueError("Laplace needs a Gaussian prior. Pass nn.Prior(...), not a function.")
        fit_key, probe_key, draw_key = jax.random.split(key, 3)
        mode, whole = self._optimize(fit_key, task, run, 1).positions[0, 0], task
        if self.weights == "last_layer":
            task, mode = narrowed(task, task.objective.forward.last_layer(), mode)
        size = task.objective.size
        dense = self.weights == "last_layer" and size <= _MOST_DENSE
        # Features that were trained on these labels would let a refitted layer overfit them.
        refit = dense and size == whole.objective.size
        quadratic = _Quadratic(probe_key, task, mode, dense)
        settled = quadratic.settle(tune_prior=self.tune_prior, refit=refit)

        precisions = quadratic.curvatures + quadratic.precision
        draws = affordable(self.draws, 1000 if dense else 100, task)
        offsets = normal_draws(draw_key, draws, size) / working(np.sqrt(precisions))
        positions = np.tile(working(quadratic.position), (draws, 1))
        positions[:, :size] += offsets @ quadratic.directions.T if dense else offsets
        stats = {"prior_precision": quadratic.precision, "log_evidence": quadratic.log_evidence()}
        message = (
            "The search for the mode and the prior's precision did not settle, so the uncertainty "
            "may be off. Try tune_prior=False, or more steps."
        )
        problems = () if settled else (Problem("not_converged", message),)
        return Solution(task, positions[None], stats, problems, working(quadratic.position))


class _Quadratic:
    """The log likelihood to second order, in float64 on the host."""

    def __init__(self, key: jax.Array, task: Task, position: np.ndarray, dense: bool) -> None:
        self.key, self.task, self.dense = key, task, dense
        self.position, self.precision = position.astype(np.float64), 1.0
        self.size, self.data = task.objective.size, task.data._replace(rows=None)
        self.outputs = min(_MOST_EXACT, math.prod(task.objective.forward.output_shape))
        self.directions: np.ndarray = np.eye(0)
        self.curvatures: np.ndarray = np.zeros(0)
        self._fit = Program(_fit, task.objective)
        self._curvature = Program(_curvature, task.objective, dense)
        self._measure_fit()
        self._measure_curvature()

    def settle(self, *, tune_prior: bool, refit: bool) -> bool:
        """Alternate MacKay's updates with Newton steps, and say whether they converged."""
        size, learned = self.size, self.task.objective.likelihood.noise == "learned"
        work = size**2 * (10 * size + self.task.data.size * self.outputs) if self.dense else np.inf
        remeasurements = int(2e11 / work)  # after these, the curvature is only rescaled
        for _ in range(200):
            change = self._newton_step() if refit else 0.0
            effective = np.sum(self.curvatures / (self.curvatures + self.precision))
            if tune_prior:
                wanted = effective / max(np.sum(self.position[:size] ** 2), 1e-30)
                precision = float(np.clip(wanted, 1e-6, 1e6))
                # Once the data determine no weight, a still tighter prior changes nothing.
                change += abs(np.log(precision / self.precision)) * min(effective, 1)
                self.precision = precision
            if learned and self.dense:
                counts = self.task.data.rows.counts.reshape(-1, len(self.squares)).sum(axis=0)
                freedom = np.maximum(counts - effective / len(counts), 1)
                shift = 0.5 * np.log(np.maximum(self.squares / freedom, 1e-12))
                shift = np.maximum(shift, np.log(1e-4) - self.position[size:])
                self.position[size:] += shift
                self.curvatures = self.curvatures * np.exp(-2 * shift.mean())
                change += abs(shift).max()
                self._measure_fit()
            if (refit or learned) and remeasurements > 0:
                remeasurements -= 1
                self._measure_curvature()
            if change < 1e-3:
                break
        return bool(change < 0.05)

    def log_evidence(self) -> float:
        """In the targets' own units."""
        rows, scale = self.task.data.rows, self.task.coding.target_units.scale
        occam = 0.5 * np.sum(np.log1p(self.curvatures / self.precision))
        return float(self._log_joint() - occam - np.sum(rows.counts * np.log(scale)))

    def _log_joint(self) -> float:
        return self.log_likelihood - 0.5 * self.precision * np.sum(self.position[: self.size] ** 2)

    def _newton_step(self) -> float:
        """Move towards the mode, and return the distance in posterior standard deviations."""
        start, before = self.position.copy(), self._log_joint()
        slope = self.directions.T @ (self.gradient - self.precision * start[: self.size])
        step = slope / (self.curvatures + self.precision)
        for share in (*0.5 ** np.arange(10), 0.0):
            self.position[: self.size] = start[: self.size] + share * self.directions @ step
            self._measure_fit()
            if self._log_joint() >= before - 1e-6 * abs(before):
                break
        return float(share * np.sqrt(slope @ step / self.size))

    def _summed(self, program: Any, width: int) -> Any:
        size, total = tracing.rows_at_once(width, self.task.data.size), None
        for index, (rows, real) in enumerate(padded(self.task.data.rows, size)):
            rows.counts[real:] = 0
            parts = program(self.key, index, working(self.position), self.data, rows)
            parts = jax.tree.map(lambda a: np.asarray(a, np.float64), parts)
            total = parts if total is None else jax.tree.map(np.add, total, parts)
        return total

    def _measure_fit(self) -> None:
        objective = self.task.objective
        summed = self._summed(self._fit, objective.forward.widest())
        self.log_likelihood, self.gradient, self.squares = summed

    def _measure_curvature(self) -> None:
        objective = self.task.objective
        width = self.outputs * max(self.size, objective.forward.widest())
        curvature = self._summed(self._curvature, width)
        if not np.isfinite(curvature).all():
            raise FloatingPointError(
                "The curvature at the mode is not finite. Lower learning_rate."
            )
        if self.dense:
            curvature, self.directions = np.linalg.eigh(curvature)
        self.curvatures = np.maximum(curvature, 0)


def _fit(
    objective: LogPosterior, key: jax.Array, index: int, position: jax.Array, data: Data, rows: Rows
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The log likelihood, its gradient in the weights, and each output's squared z-scores."""
    value, gradient = jax.value_and_grad(objective.log_likelihood)(position, data, rows)
    # For a Gaussian, the derivative in log(noise) is the sum of z² − 1.
    outputs = position.size - objective.size
    counts = rows.counts.reshape(-1, outputs).sum(axis=0) if outputs else 0
    return value, gradient[: objective.size], gradient[objective.size :] + counts


def _curvature(
    objective: LogPosterior,
    dense: bool,
    key: jax.Array,
    index: int,
    position: jax.Array,
    data: Data,
    rows: Rows,
) -> jax.Array:
    """The generalised Gauss-Newton matrix of a batch, or its diagonal."""

    def whitened(position: jax.Array, row: Rows, key: jax.Array) -> jax.Array:
        features = jax.tree.map(lambda a: a[None], row.features)
        values = objective.distribution(position, data, features).whitened()[0]
        if objective.likelihood.noise in ("learned", "known"):
            values = values[..., :1]
        values = (values * row.counts[..., None]).ravel()
        if values.size <= _MOST_EXACT:
            return values
        signs = jax.random.rademacher(key, (_MOST_EXACT, values.size), values.dtype)
        return signs @ values / math.sqrt(_MOST_EXACT)

    keys = jax.random.split(jax.random.fold_in(key, index), len(rows.targets))
    jacobian = jax.vmap(jax.jacrev(whitened), (None, 0, 0))(position, rows, keys)
    jacobian = jacobian.reshape(-1, position.size)[:, : objective.size]
    if dense:
        return jnp.matmul(jacobian.T, jacobian, precision="highest")
    return jnp.sum(jacobian**2, axis=0)
