"""Draws of a network's weights, and everything that is computed from them."""

import dataclasses
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxbayes.core.storage import PathLike
from jaxbayes.nn import metrics, predictions, saving
from jaxbayes.nn.distributions import Classes, Custom, LogLikelihood
from jaxbayes.nn.draws import function_of, module_of
from jaxbayes.nn.likelihoods import Likelihood
from jaxbayes.nn.predictions import Classification, Regression
from jaxbayes.nn.predictor import Predictor
from jaxbayes.results.problems import Problem


def _all_draws(each: Iterable[Any]) -> Any:
    groups = list(each)
    parts = zip(*map(jax.tree.leaves, groups), strict=True)
    return jax.tree.unflatten(jax.tree.structure(groups[0]), map(np.concatenate, parts))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """What `fit` returns. Its methods take raw inputs, and work through them in batches.

    It holds every draw in memory, so the default number of draws shrinks to stay near 256 MB.
    """

    _predictor: Predictor
    method: str
    """The method that made it, with its settings."""
    stats: dict[str, np.ndarray]
    """What the method measured on the way."""
    problems: list[Problem]
    """What a careful analyst would object to."""

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """Each Bayesian weight, by its path in the module, with leading axes (chains, draws)."""
        network = self._predictor.network
        arrays = network.unflatten(self._predictor.weights)
        return {leaf.name: array for leaf, array in zip(network.weights, arrays, strict=True)}

    @property
    def noise_std(self) -> np.ndarray | None:
        """Draws of the noise's standard deviation, (chains, draws, outputs), if it is constant."""
        if not self._predictor.likelihood.has_constant_noise:
            return None
        return np.exp(self._predictor.log_noise) * self._predictor.coding.target_units.scale

    @property
    def classes(self) -> list[Any] | None:
        """The label of each column of `probabilities`, unless that is its number."""
        return self._predictor.coding.classes

    def predict(self, x: Any) -> Any:
        """The average over draws: a `Regression` or a `Classification`."""
        batches = self._predictor.batches(x)
        if not self._family("mean").has_classes:
            return Regression(*self._joined(predictions.regression(draws) for _, draws in batches))
        parts = [predictions.classification(draws) for _, draws in batches]
        parts = [(self._of_ones(probabilities), *rest) for probabilities, *rest in parts]
        probabilities, labels, *entropies = self._joined(parts)
        labels = labels if self.classes is None else np.array(self.classes)[labels]
        return Classification(probabilities, labels, *entropies)

    def predict_draws(self, x: Any) -> np.ndarray:
        """Each draw's means or class probabilities, with leading axes (chains, draws, rows).

        For a likelihood of your own, they are the module's outputs.
        """
        parts = []
        for _, groups in self._predictor.batches(x):
            draws = _all_draws(groups)
            if isinstance(draws, Classes):
                parts.append(self._of_ones(np.exp(draws.log_probabilities)))
            else:
                parts.append(draws.outputs if isinstance(draws, Custom) else draws.mean)
        values = self._shaped(np.concatenate(parts, axis=1))
        return values.reshape(self._predictor.weights.shape[:2] + values.shape[1:])

    def apply(self, x: Any) -> jax.Array:
        """Each draw's outputs on a leading axis, as a pure function for `jit`, `grad` and `vmap`.

        They have the module's own shape: logits, log rates, or means in the targets' units. With
        noise="per_input" the standard deviations follow the means. All rows and draws run at once.
        """
        predictor = self._predictor
        predictor.require_unchanged()
        fixed, center = jax.tree.map(jnp.asarray, (predictor.fixed, predictor.center))
        draw = function_of(predictor, fixed, center, x)
        return predictor.fitted.over_draws(draw, predictor.pooled[0])

    def module(self, index: int) -> nnx.Module:
        """One draw as a new NNX module, so that `module(i)(x)` is `apply(x)[i]`.

        It is of your own class, unless the draw is standardised or linearised. Then it is a
        wrapper, which holds yours as `.network`.
        """
        weights = self._predictor.pooled[0]
        if not -len(weights) <= operator.index(index) < len(weights):
            raise IndexError(f"index is {index}, but the posterior has {len(weights)} draws.")
        self._predictor.require_unchanged()
        return module_of(self._predictor, weights[index])

    def interval(self, x: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the central interval that holds a new target with probability `level`."""
        if self._family("intervals").has_classes:
            raise ValueError("Classes have no intervals. Use predict(x).probabilities.")
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level}.")
        low, high = self._joined(
            [predictions.quantile(draws, 0.5 + side * level / 2) for side in (-1, 1)]
            for draws in (_all_draws(groups) for _, groups in self._predictor.batches(x))
        )
        return low, high

    def log_predictive(self, x: Any, y: Any, *, mask: Any = None) -> np.ndarray:
        """The log posterior predictive density of each row, in the targets' own units."""
        targets, counts = self._predictor.targets(x, y, mask)
        return np.concatenate(
            [
                predictions.log_predictive(groups, targets[rows], counts[rows])
                for rows, groups in self._predictor.batches(x)
            ]
        )

    def evaluate(self, x: Any, y: Any, *, mask: Any = None) -> dict[str, float]:
        """`nll` for each target, with `rmse` and the `coverage` of 90% intervals for regression and
        counts, or with `accuracy`, `ece` and `brier` for classes."""
        targets, counts = self._predictor.targets(x, y, mask)
        if self._predictor.likelihood.name == "custom":
            return {"nll": float(-self.log_predictive(x, y, mask=mask).sum() / counts.sum())}
        if not self._predictor.likelihood.has_classes:
            logs, means, needed = self._regression_scores(x, targets, counts)
            return {
                "nll": float(-logs.sum() / counts.sum()),
                "rmse": float(np.sqrt(np.mean((means - targets)[counts] ** 2))),
                "coverage": float(np.mean(needed[counts] <= 0.9)),
            }
        probabilities, labels = self._probabilities(x, counts), targets[counts]
        return {
            "nll": metrics.nll(probabilities, labels),
            "accuracy": float(np.mean(probabilities.argmax(axis=1) == labels)),
            "ece": metrics.ece(probabilities, labels),
            "brier": metrics.brier(probabilities, labels),
        }

    def plot_reliability(
        self, x: Any, y: Any, *, mask: Any = None, label: str = "", ax: Any = None
    ) -> Any:
        """Plot accuracy against confidence, or intervals' coverage against their level."""
        targets, counts = self._predictor.targets(x, y, mask)
        if self._family("reliability plot").has_classes:
            probabilities = self._probabilities(x, counts)
            return metrics.plot_reliability(probabilities, targets[counts], label=label, ax=ax)
        needed = self._regression_scores(x, targets, counts)[2][counts]
        levels = np.linspace(0.1, 0.9, 9)
        covered = [np.mean(needed <= level) for level in levels]
        error = np.sqrt(levels * (1 - levels) / len(needed))
        axes = ("Level of the interval", "Share of targets inside")
        return metrics.draw_reliability(levels, covered, error, label, axes, ax)

    def save(self, path: PathLike) -> None:
        """Write one file, atomically, that `nn.load` reads. It holds no training row."""
        saving.write(path, self._predictor, self.method, self.stats, self.problems)

    def __repr__(self) -> str:
        chains, draws, size = self._predictor.weights.shape
        summary = f"Posterior({self.method}: {chains} × {draws} draws of {size:,} weights)"
        return "\n".join([summary, *self.problems])

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return values[..., 0] if self._predictor.coding.flat_targets else values

    def _joined(self, batches: Iterable[Any]) -> list[np.ndarray]:
        return [self._shaped(np.concatenate(field)) for field in zip(*batches, strict=True)]

    def _of_ones(self, probabilities: np.ndarray) -> np.ndarray:
        """A label that is 0 or 1 is described by the probability of 1."""
        bernoulli = self._predictor.likelihood.name == "bernoulli"
        return probabilities[..., 1] if bernoulli else probabilities

    def _family(self, wanted: str) -> Likelihood:
        if self._predictor.likelihood.name == "custom":
            raise ValueError(
                f"A likelihood of your own gives no {wanted}, only log-densities. Use "
                "predict_draws(x) for the module's outputs, or log_predictive(x, y)."
            )
        return self._predictor.likelihood

    def _regression_scores(self, x: Any, targets: np.ndarray, counts: np.ndarray) -> list[Any]:
        """Each row's log-density, and each target's mean and the least level of a central interval
        that holds it."""
        parts = []
        for rows, groups in self._predictor.batches(x):
            draws, y = _all_draws(groups), targets[rows]
            tail = np.minimum(draws.at_most(y).mean(0), 1 - draws.below(y).mean(0))
            logs = predictions.log_predictive([draws], y, counts[rows])
            parts.append((logs, draws.mean.mean(0), 1 - 2 * tail))
        return [np.concatenate(column) for column in zip(*parts, strict=True)]

    def _probabilities(self, x: Any, counts: np.ndarray) -> np.ndarray:
        """A row of class probabilities for each target that counts."""
        parts = [predictions.classification(draws)[0] for _, draws in self._predictor.batches(x)]
        return np.concatenate(parts)[counts]


def load(
    path: PathLike, module: nnx.Module | None = None, *, likelihood: LogLikelihood | None = None
) -> Posterior:
    """Read what `Posterior.save` wrote.

    `MLP`, `LSTM` and `Transformer` are rebuilt from the file. For any other network pass a
    `module` of the same architecture; its own weights are not used. To score targets under a
    `likelihood` of your own, pass that again too.
    """
    return Posterior(*saving.read(path, module, likelihood))
