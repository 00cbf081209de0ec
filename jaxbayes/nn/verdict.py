"""Check a fit against two baselines: a constant prediction, and the network that it began from."""

from collections.abc import Iterator

import numpy as np

from jaxbayes.core.trees import take
from jaxbayes.nn.methods.base import Solution
from jaxbayes.nn.methods.laplace import with_fitted_noise
from jaxbayes.nn.objective import Rows
from jaxbayes.nn.passes import SCORED_DRAWS, SCORED_ROWS, PredictiveLoss
from jaxbayes.nn.task import Task
from jaxbayes.results.problems import Problem


def problems(given: Task, solution: Solution) -> Iterator[Problem]:
    yield from _poor_fit(solution)
    if given.trained:
        yield from _worse_than_start(given, solution)


def _poor_fit(solution: Solution) -> Iterator[Problem]:
    """Compare each chain's last draw, on some training rows, with knowing nothing of x."""
    objective, data = solution.task.objective, solution.task.data
    rows = take(data.rows, slice(SCORED_ROWS))
    if not rows.counts.any():
        rows = data.rows
    loss = PredictiveLoss(solution.task, rows)
    ends = solution.positions[:, -1] if solution.center is None else solution.center[None]
    losses = np.array([loss(end[None]) for end in ends])
    if not (np.isfinite(losses).all() and np.isfinite(solution.positions).all()):
        raise FloatingPointError(
            "The fit diverged: its predictions are not finite. Lower the method's step_size or "
            "learning_rate, and check that the module's gradients are finite."
        )
    classes = objective.likelihood.classes(objective.forward.output_shape)
    constant = objective.likelihood.constant_loss(rows.targets, rows.counts, data.log_unit, classes)
    # The margin leaves room for chance: a draw may fit a few rows badly.
    worse = losses > constant + 0.5 + 20 / np.count_nonzero(rows.counts)
    if worse.any():
        yield Problem(
            "poor_fit",
            f"{worse.sum()} of {len(worse)} chains fit the training data far worse than a constant "
            "would. Check the units of x and y, the order of any classes and the prior's scale, "
            "and lower the method's step_size or learning_rate.",
        )


def _judged_rows(task: Task) -> Rows:
    if task.validation is None:
        return take(task.data.rows, slice(SCORED_ROWS))
    return task.with_features(task.validation)


def _worse_than_start(given: Task, solution: Solution) -> Iterator[Problem]:
    start, rows, center = given.start, _judged_rows(given), solution.center
    if not rows.counts.any():
        return
    if given.objective.likelihood.noise == "learned":
        start = with_fitted_noise(given, start, take(given.data.rows, slice(SCORED_ROWS)))
    before = PredictiveLoss(given, rows)(start[None])
    draws = solution.positions.reshape(-1, solution.positions.shape[-1])
    if center is not None:  # Their second half mirrors the first.
        draws = draws[: max(1, len(draws) // 2)]
    draws = draws[:: max(1, len(draws) // SCORED_DRAWS)][:SCORED_DRAWS]
    rows = rows if solution.task is given else _judged_rows(solution.task)
    after = PredictiveLoss(solution.task, rows)(draws, center)
    # A loss of classes has a natural zero. Others depend on units, so only differences count.
    margin = 0.03 + 0.1 * before if given.objective.likelihood.has_classes else 0.2
    if after > before + margin + 2 / np.count_nonzero(rows.counts):
        held_out = given.validation is not None
        yield Problem(
            "worse_than_start",
            f"The posterior predicts {'the validation' if held_out else 'training'} rows worse "
            f"than the module as given: its NLL is higher by {after - before:.3f}. To keep the "
            "trained weights, use nn.Laplace(steps=0), and tune its prior with validation=(x, y)."
            + ("" if held_out else " An overfitted module also looks better on its training rows."),
        )
