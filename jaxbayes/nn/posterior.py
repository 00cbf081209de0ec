"""Draws of a network's weights, and everything that is computed from them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from flax import nnx

from jaxbayes.core.storage import PathLike
from jaxbayes.nn import metrics, predictions, saving
from jaxbayes.nn.likelihoods import Normal
from jaxbayes.nn.predictions import Classification, Regression
from jaxbayes.nn.predictor import Predictor
from jaxbayes.results.problems import Problem


def _all_draws(groups: Iterator[Any]) -> list[np.ndarray]:
    return [np.concatenate(parts) for parts in zip(*groups, strict=True)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """What `fit` returns. Its methods take raw inputs, and work through them in batches."""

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
        if self._predictor.likelihood.noise not in ("learned", "known"):
            return None
        return np.exp(self._predictor.log_noise) * self._predictor.coding.target_units.scale

    def predict(self, x: Any) -> Any:
        """The average over draws: a `Regression` or a `Classification`."""
        gaussian = self._predictor.likelihood.name == "gaussian"
        summarise: Any = predictions.regression if gaussian else predictions.classification
        parts = [summarise(groups) for _, groups in self._predictor.batches(x)]
        fields = [self._shaped(np.concatenate(field)) for field in zip(*parts, strict=True)]
        return Regression(*fields) if gaussian else Classification(*fields)

    def predict_draws(self, x: Any) -> np.ndarray:
        """Each draw's means or class probabilities, with leading axes (chains, draws, rows)."""
        parts = [_all_draws(groups)[0] for _, groups in self._predictor.batches(x)]
        values = self._shaped(np.concatenate(parts, axis=1))
        values = values.reshape(self._predictor.weights.shape[:2] + values.shape[1:])
        return values if self._predictor.likelihood.name == "gaussian" else np.exp(values)

    def interval(self, x: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the central interval that holds a new target with probability `level`."""
        if self._predictor.likelihood.name != "gaussian":
            raise ValueError("Classes have no intervals. Use predict(x).probabilities.")
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.9, not {level}.")
        ends = []
        for _, groups in self._predictor.batches(x):
            mean, std = _all_draws(groups)
            ends.append([predictions.quantile(mean, std, 0.5 + s * level / 2) for s in (-1, 1)])
        low, high = self._shaped(np.concatenate(ends, axis=1))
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
        """`nll` for each target, with `rmse` and the `coverage` of 90% intervals for regression,
        or with `accuracy`, `ece` and `brier` for classes."""
        targets, counts = self._predictor.targets(x, y, mask)
        if self._predictor.likelihood.name == "gaussian":
            logs, means, ranks = self._regression_scores(x, targets, counts)
            return {
                "nll": float(-logs.sum() / counts.sum()),
                "rmse": float(np.sqrt(np.mean((means - targets)[counts] ** 2))),
                "coverage": float(np.mean(abs(ranks[counts] - 0.5) <= 0.45)),
            }
        probabilities, labels = self.predict(x).probabilities[counts], targets[counts]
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
        if self._predictor.likelihood.name != "gaussian":
            probabilities = self.predict(x).probabilities[counts]
            return metrics.plot_reliability(probabilities, targets[counts], label=label, ax=ax)
        ranks = self._regression_scores(x, targets, counts)[2][counts]
        levels = np.linspace(0.1, 0.9, 9)
        covered = [np.mean(abs(ranks - 0.5) <= level / 2) for level in levels]
        error = np.sqrt(levels * (1 - levels) / len(ranks))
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

    def _regression_scores(self, x: Any, targets: np.ndarray, counts: np.ndarray) -> list[Any]:
        """Each row's log-density, and each target's mean and predictive distribution function."""
        parts = []
        for rows, groups in self._predictor.batches(x):
            mean, std = _all_draws(groups)
            logs = predictions.log_predictive([Normal(mean, std)], targets[rows], counts[rows])
            parts.append((logs, mean.mean(0), predictions.cumulative(mean, std, targets[rows])))
        return [np.concatenate(column) for column in zip(*parts, strict=True)]


def load(path: PathLike, module: nnx.Module | None = None) -> Posterior:
    """Read what `Posterior.save` wrote.

    `MLP`, `LSTM` and `Transformer` are rebuilt from the file. For any other network pass a
    `module` of the same architecture; its own weights are not used.
    """
    return Posterior(*saving.read(path, module))
