"""What a training run reports: its history, its problems and its learning curves."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxcpc.models.cpc import CPC
from jaxcpc.models.objective import CPCMetrics

CHANCE = 0.05
"""A bound below this many nats means that nothing is predicted."""


class TrainingWarning(UserWarning):
    """Training runs, but its model is probably of no use."""


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """The result of `train`."""

    model: CPC
    history: list[dict[str, Any]]
    """The rows of the log; `pandas.DataFrame(run.history)` reads them."""
    problems: list[str]
    """Empty when the run is sound."""
    damaged: dict[str, str]
    """The files that could not be read, and why."""
    waiting: float
    """The share of the loop's time spent waiting for data."""

    def __repr__(self) -> str:
        last = {row["split"]: row for row in self.history}
        lines = [
            f"{split}: step {row['step']}, loss {row['loss']:.3f}, accuracy {row['accuracy']:.1%}, "
            f"{row['bound']:.2f} nats better than chance"
            for split, row in last.items()
        ]
        return "\n".join([*lines, *self.problems])

    def plot(self) -> Any:
        """A Matplotlib figure of the learning curves, and of the accuracy at each step ahead."""
        figure = new_figure(11, 3.4)
        loss, accuracy, ahead = figure.subplots(1, 3)
        for split in ("train", "validation"):
            if rows := [row for row in self.history if row["split"] == split]:
                steps = [row["step"] for row in rows]
                loss.plot(steps, [row["loss"] for row in rows], label=split)
                accuracy.plot(steps, [row["accuracy"] for row in rows])
                each = {int(n[9:]): x for n, x in rows[-1].items() if n.startswith("accuracy_")}
                ahead.plot(list(each), list(each.values()), marker="o")
                ahead.set_xticks(list(each))
                if split == "train":
                    chance = [row["loss"] + row["bound"] for row in rows]
                    loss.plot(steps, chance, ":", color="grey", label="chance (log N)")
        loss.set(xlabel="training step", ylabel="InfoNCE loss (nats)")
        accuracy.set(xlabel="training step", ylabel="accuracy", ylim=(0, None))
        ahead.set(xlabel="steps ahead", ylabel="final accuracy", ylim=(0, None))
        loss.legend()
        return figure


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError('Plots need Matplotlib: pip install ".[plot]" in a clone.') from error
    return Figure((width, height), layout="constrained")


def log_row(step: int, split: str, batches: list[CPCMetrics], first_ahead: int) -> dict[str, Any]:
    """The mean over all predictions of some batches."""
    stacked = jax.tree.map(lambda *each: np.stack(each), *batches)
    counts = np.asarray(stacked.counts, np.float64)

    def mean(values: Any, weights: np.ndarray) -> float:
        return float(f"{values @ weights / weights.sum():.6g}") if weights.any() else np.nan

    row: dict[str, Any] = {"step": step, "split": split}
    for name in ("loss", "accuracy", "bound"):
        row[name] = mean(getattr(stacked, name), counts.sum(1))
    for name, values in (("loss", stacked.losses), ("accuracy", stacked.accuracies)):
        for index in range(counts.shape[1]):
            row[f"{name}_{first_ahead + index}"] = mean(values[:, index], counts[:, index])
    return row


def find_problems(history: list[dict[str, Any]]) -> list[str]:
    def recent(split: str, name: str) -> float:
        values = [row[name] for row in history if row["split"] == split and row[name] == row[name]]
        return float(np.mean(values[-3:])) if values else np.nan

    bound, loss = recent("train", "bound"), recent("train", "loss")
    if history and not bound >= CHANCE:
        return [
            f"The loss is stuck at chance: {loss:.3f} against log N = {loss + bound:.3f} after "
            f"{history[-1]['step']} steps, so the features are no better than untrained ones. "
            "Train for longer or with a lower learning_rate, and check that the data are not "
            "constant, too short or pure noise."
        ]
    if (held_out := recent("validation", "bound")) < CHANCE:
        return [
            f"The model beats chance by {bound:.2f} nats on training data and by {held_out:.2f} "
            "on validation data, so it has memorised its examples. Use more data or fewer steps."
        ]
    return []
