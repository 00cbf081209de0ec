"""The linearised Laplace approximation (MacKay, 1992; Immer et al., 2021)."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np
import scipy

from jaxbayes.core.compile import Program
from jaxbayes.core.trees import take
from jaxbayes.nn.inputs import working
from jaxbayes.nn.methods.base import Runner, Solution, affordable, normal_draws
from jaxbayes.nn.methods.curvature import Fit, GaussNewton, fit_of
from jaxbayes.nn.methods.optimization import MAP
from jaxbayes.nn.objective import Data, LogPosterior, Rows
from jaxbayes.nn.passes import SCORED_DRAWS, SCORED_ROWS, PredictiveLoss, summed
from jaxbayes.nn.preparation import Needs
from jaxbayes.nn.task import Task, narrowed
from jaxbayes.results.problems import Problem

_MOST_DENSE = 2100  # weights by default: enough for a head of two classes on 1,024 features
_MOST_FULL = 20_000  # weights on request, whose matrix takes 3 GB
_FACTORS = 3.0 ** np.arange(13)  # by which the evidence's precision may be raised


@dataclasses.dataclass(frozen=True, kw_only=True)
class Laplace(MAP):
    """A Gaussian around one network, with Gauss-Newton curvature and linearised predictions.

    With `steps=0` that network is the module as given, and no weight changes. Otherwise it is
    first trained as by `MAP`, whose options this shares.

    `weights` is "last_layer", which inherits any overfitting of the layers below, or "all".
    `curvature` is "kronecker", "full" (for up to 20,000 weights) or "diagonal". By default it is
    Kronecker-factored with `steps=0`; after training it is full for a last layer of up to 2,100
    weights, and otherwise diagonal.

    Layers to factor are found in the network's trace, so attention, LoRA and a plain `x @ w` count.
    Embeddings, normalisation layers, grouped convolutions, and weights that are used twice or
    inside a `scan`, a `remat` or a `jit` get the diagonal; `stats["factored_weights"]` counts the
    others. A factor wider than 4,096 also keeps only its diagonal. On large data, random
    combinations of a row's outputs stand in for all of them, and a costly layer's factors come
    from a sample of at least 8,192 rows.

    `tune_prior="evidence"` multiplies the prior's precision by the factor that maximises the
    evidence. True starts there too. With `fit`'s `validation` rows, it then takes the widest prior
    that predicts them almost as well as any does. Without them, and with `steps=0`, it narrows a
    classifier's prior until the training NLL is within 3% and 0.003 of the module's own. False
    keeps the prior as it is given.

    >>> around_my_weights = Laplace(steps=0, weights="all")
    """

    weights: str = "last_layer"
    tune_prior: bool | str = True
    draws: int | None = None
    curvature: str | None = None

    _may_be_zero: ClassVar[tuple[str, ...]] = ("steps",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights not in ("last_layer", "all"):
            raise ValueError(f'weights must be "last_layer" or "all", not {self.weights!r}.')
        if self.tune_prior not in (True, False, "evidence"):
            raise ValueError(f'tune_prior must be a bool or "evidence", not {self.tune_prior!r}.')
        if self.curvature not in (None, "kronecker", "full", "diagonal"):
            raise ValueError(
                f'curvature must be "kronecker", "full" or "diagonal", not {self.curvature!r}.'
            )

    @property
    def _needs(self) -> Needs:
        post_hoc = self.steps == 0
        return Needs(super()._needs.batch_size, post_hoc, post_hoc and self.weights == "last_layer")

    def _form(self, task: Task) -> str:
        forward, size = task.objective.forward, task.objective.size
        if self.weights == "last_layer":
            size = sum(forward.network.leaves[i].size for i in forward.last_layer())
        if self.curvature == "full" and size > _MOST_FULL:
            raise ValueError(
                f'{size:,} weights are too many for "full". Use curvature="kronecker".'
            )
        dense = self.weights == "last_layer" and size <= _MOST_DENSE
        return self.curvature or (
            "kronecker" if self.steps == 0 else "full" if dense else "diagonal"
        )

    def _solve(self, key: jax.Array, task: Task, run: Runner) -> Solution:
        if task.objective.custom_prior is not None:
            raise ValueError("Laplace needs a Gaussian prior. Pass nn.Prior(...), not a function.")
        fit_key, probe_key, draw_key = jax.random.split(key, 3)
        form, mode, refit = self._form(task), task.start, False
        if self.steps != 0:
            mode, whole = self._optimize(fit_key, task, run, 1).positions[0, 0], task
            if self.weights == "last_layer":
                task, mode = narrowed(task, task.objective.forward.last_layer(), mode)
                # Features that were trained on these labels would let a refitted layer overfit.
                refit = form == "full" and task.objective.size == whole.objective.size
        elif task.objective.likelihood.noise == "learned":
            mode = with_fitted_noise(task, mode, task.data.rows)
        quadratic = _Quadratic(GaussNewton(probe_key, task, form), mode)
        settled = quadratic.settle(tune_prior=bool(self.tune_prior), refit=refit)

        size = task.objective.size
        draws = affordable(self.draws, 1000 if form == "full" or size <= 500 else 100, task)
        noise = normal_draws(draw_key, draws, size)[: draws // 2]
        classifier = self.steps == 0 and task.objective.likelihood.has_classes
        if self.tune_prior not in (False, "evidence") and (classifier or task.validation):
            tuning = normal_draws(probe_key, 2 * SCORED_DRAWS, size)[:SCORED_DRAWS]
            (_validate if task.validation else _restrain)(quadratic, tuning)
        center = working(quadratic.position)
        positions, offsets = np.tile(center, (draws, 1)), quadratic.offsets(noise)
        positions[: len(noise), :size] += offsets
        positions[len(noise) : 2 * len(noise), :size] -= offsets
        stats = {"prior_precision": quadratic.precision, "log_evidence": quadratic.log_evidence()}
        if form == "kronecker":
            stats["factored_weights"] = size - len(quadratic.measure.unfactored)
        message = (
            "The search for the mode and the prior's precision did not settle, so the uncertainty "
            "may be off. Try tune_prior=False, or more steps."
        )
        problems = () if settled else (Problem("not_converged", message),)
        return Solution(task, positions[None], stats, problems, center)


def with_fitted_noise(task: Task, position: np.ndarray, rows: Rows) -> np.ndarray:
    """`position`, with each output's noise at the size of its errors on these rows."""
    fit, size = _Fitter(task, gradient=False)(position, [rows])[0], task.objective.size
    log_noise = position[size:] + 0.5 * np.log(
        np.maximum(fit.squares, 1e-30) / np.maximum(fit.counts, 1e-30)
    )
    return np.append(position[:size], np.maximum(log_noise, np.log(1e-4)))


class _Fitter:
    """Measures the fit of a position to some blocks of rows, and if asked its gradient."""

    def __init__(self, task: Task, gradient: bool) -> None:
        self._task, self._program = task, Program(_fit, task.objective, gradient)

    def __call__(self, position: np.ndarray, blocks: Any) -> tuple[Fit, Any]:
        data, position = self._task.data._replace(rows=None), working(position)
        width = self._task.objective.forward.widest()
        return summed(lambda _, rows: self._program(position, data, rows), blocks, width)


def _fit(
    objective: LogPosterior, gradient: bool, position: jax.Array, data: Data, rows: Rows
) -> tuple[Fit, Any]:
    fit = fit_of(objective, objective.distribution(position, data, rows.features), rows)
    if not gradient:
        return fit, None
    return fit, jax.grad(objective.log_likelihood)(position, data, rows)[: objective.size]


class _Quadratic:
    """The log likelihood to second order, in float64 on the host."""

    def __init__(self, measure: GaussNewton, position: np.ndarray) -> None:
        self.measure, self.task, self.size = measure, measure.task, measure.task.objective.size
        self.position, self.precision = position.astype(np.float64), 1.0
        self.curvature, self.fit = measure(self.position)
        self._fitter = _Fitter(self.task, gradient=True)

    def settle(self, *, tune_prior: bool, refit: bool) -> bool:
        """Alternate MacKay's updates with Newton steps, and say whether they converged."""
        size, objective, full = self.size, self.task.objective, self.measure.full
        learned = objective.likelihood.noise == "learned"
        work = size**2 * (10 * size + objective.rows * self.measure.passes) if full else np.inf
        remeasurements = int(2e11 / work)  # after these, the curvature is only rescaled
        # Other forms overstate how many weights the data determine, which would inflate the noise.
        exact = full or [layer.places.size for layer in self.measure.layers] == [size]
        for _ in range(200):
            change = self._newton_step() if refit else 0.0
            effective = np.sum(self.curvature.values / (self.curvature.values + self.precision))
            if tune_prior:
                wanted = effective / max(np.sum(self.position[:size] ** 2), 1e-30)
                precision = float(np.clip(wanted, 1e-6, 1e6))
                # Once the data determine no weight, a still tighter prior changes nothing.
                change += abs(np.log(precision / self.precision)) * min(effective, 1)
                self.precision = precision
            if learned:
                freedom = np.maximum(self.fit.counts - exact * effective / len(self.fit.counts), 1)
                shift = 0.5 * np.log(np.maximum(self.fit.squares / freedom, 1e-12))
                shift = np.maximum(shift, np.log(1e-4) - self.position[size:])
                self.shift_noise(shift)
                change += abs(shift).max()
            if (refit or learned) and remeasurements > 0:
                remeasurements -= 1
                self.curvature, self.fit = self.measure(self.position)
            if change < 1e-3:
                break
        return bool(change < 0.05)

    def loss_on(self, rows: Rows, noise: np.ndarray) -> Callable[..., np.ndarray]:
        """`PredictiveLoss.both` on `rows`, given the precision and a shift of the log noise."""
        score = PredictiveLoss(self.task, rows)

        def loss(precision: float, shift: float = 0.0) -> np.ndarray:
            positions = np.tile(working(self.position), (len(noise), 1))
            positions[:, : self.size] += self.offsets(noise, precision)
            positions[:, self.size :] += shift
            return score.both(positions, self.position)

        return loss

    def offsets(self, noise: np.ndarray, precision: float | None = None) -> np.ndarray:
        """Rows of standard normal `noise` as offsets from the mode."""
        spread = (self.curvature.values + (precision or self.precision)) ** -0.5
        return self.curvature.rotate(noise * working(spread))

    def log_evidence(self) -> float:
        """In the targets' own units."""
        jacobian = np.sum(self.fit.counts * np.log(self.task.coding.target_units.scale))
        occam = 0.5 * np.sum(np.log1p(self.curvature.values / self.precision))
        return float(self._log_joint() - occam - jacobian)

    def _log_joint(self) -> float:
        square = np.sum(self.position[: self.size] ** 2)
        return self.fit.log_likelihood - 0.5 * self.precision * square

    def shift_noise(self, shift: np.ndarray) -> None:
        value, counts, before = self.fit
        squares = before * np.exp(-2 * shift)
        self.fit = Fit(value + np.sum((before - squares) / 2 - counts * shift), counts, squares)
        values = self.curvature.values * np.exp(-2 * shift.mean())
        self.curvature = self.curvature._replace(values=values)
        self.position[self.size :] += shift

    def _newton_step(self) -> float:
        """Move towards the mode, and return the distance in posterior standard deviations."""
        self.fit, gradient = self._fitter(self.position, self.task.epoch())
        start, before = self.position.copy(), self._log_joint()
        directions: Any = self.curvature.bases[0].inputs
        slope = directions.T @ (gradient - self.precision * start[: self.size])
        step = slope / (self.curvature.values + self.precision)
        for share in (*0.5 ** np.arange(10), 0.0):
            self.position[: self.size] = start[: self.size] + share * directions @ step
            self.fit = self._fitter(self.position, self.task.epoch())[0]
            if self._log_joint() >= before - 1e-6 * abs(before):
                break
        return float(share * np.sqrt(slope @ step / self.size))


def _validate(quadratic: _Quadratic, noise: np.ndarray) -> None:
    """Set the noise, if it is learned, and then the prior, by the validation rows.

    The very best score often goes to a prior so narrow that no uncertainty is left, so the widest
    prior that comes close to it is taken.
    """
    task: Any = quadratic.task
    loss = quadratic.loss_on(task.with_features(task.validation), noise)
    if task.objective.likelihood.noise == "learned":
        search = {"bounds": (-1, 5), "method": "bounded", "options": {"xatol": 0.03}}
        best = scipy.optimize.minimize_scalar(lambda s: loss(quadratic.precision, s)[0], **search)
        quadratic.shift_noise(np.full(1, best.x))
    precisions, losses = quadratic.precision / 3 * _FACTORS, []
    for precision in precisions:
        losses.append(loss(precision)[0])
        slack = 0.02 * min(losses) if task.objective.likelihood.has_classes else 0.01
        if len(losses) > 2 and losses[-1] > losses[-3] - slack:
            break
    quadratic.precision = precisions[np.argmax(np.array(losses) <= min(losses) + slack)]


def _restrain(quadratic: _Quadratic, noise: np.ndarray) -> None:
    """Narrow the prior until the posterior scores training rows almost as the module does.

    Rows that a classifier is sure of add no curvature. So the evidence leaves their logits widely
    uncertain, and the average over draws is far less confident than it should be. A few
    surprising labels could hide that, so the loss expected under the module's own probabilities
    is held down too.
    """
    rows = take(quadratic.task.data.rows, slice(SCORED_ROWS))
    loss = quadratic.loss_on(rows, noise)
    allowed, precisions = 1.03 * loss(np.inf) + 0.003, quadratic.precision * _FACTORS
    quadratic.precision = next((p for p in precisions if all(loss(p) <= allowed)), precisions[-1])
