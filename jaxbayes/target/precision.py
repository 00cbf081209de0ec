"""Notice when float32 is too coarse for the data or for the density."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core.backend import float_dtype
from jaxbayes.core.problems import Problem, warn_early
from jaxbayes.core.trees import PyTree, is_readable, take

USE_FLOAT64 = 'call jax.config.update("jax_enable_x64", True) first'
_EXAMINED = 2**16
"""Values of one array, in evenly spaced rows."""


def check_narrowing(array: Any, name: str) -> None:
    """Warn of a column whose differences float32 erases, or has already erased.

    Rounding matters if it is over 1% of the column's sd. Far from zero it also matters if it is
    over a quarter of the usual step from row to row, as it is for the times of frequent events.
    """
    if float_dtype() != np.float32 or not is_readable(array) or np.size(array) < 2:
        return
    if getattr(array, "dtype", None) not in (np.float32, np.float64):
        return
    columns = np.asarray(array).squeeze()
    columns = columns.reshape(len(columns), -1)
    rows = slice(None, None, 1 + len(columns) // max(16, _EXAMINED // columns.shape[1]))
    values = columns[rows].astype(float)
    with np.errstate(all="ignore"):
        finite = np.isfinite(values)
        if not finite.all():  # A missing value takes the place of another in its column.
            values = np.where(finite, values, values[finite.argmax(0), np.arange(finite.shape[1])])
        centre, spread = values.mean(0), values.std(0)
        # A constant with rounding noise is no column of differences.
        for column in np.flatnonzero((abs(centre) > 30 * spread) & (spread > 1e-14 * abs(centre))):
            spacing = float(np.spacing(np.float32(abs(centre[column]))))
            if columns.dtype == np.float64:
                error = np.std(values[:, column].astype(np.float32) - values[:, column])
                steps = abs(np.diff(columns[:1024, column]))
                step = np.median(steps[steps > 0]) if (steps > 0).any() else np.inf
            else:  # What was lost is unknown. Small values this close are a constant and its noise.
                error, step = spacing / 12**0.5 * (abs(centre[column]) > 1e4), np.inf
            if error > 0.01 * spread[column] or error > 0.25 * step:
                where = name if columns.shape[1] == 1 else f"column {column} of {name}"
                message = (
                    f"The values of {where} are near {centre[column]:.7g}, where float32 rounds "
                    f"to steps of {spacing:.3g}. That erases their differences, so estimates may "
                    f"be wrong. Subtract an offset in NumPy, or {USE_FLOAT64}."
                )
                warn_early(Problem("precision", message))
                return


class _Rounding(NamedTuple):
    """The log-density over the floats nearest to a point."""

    value: float
    noise: float
    """The root mean square of its second differences."""

    @classmethod
    def at(cls, evaluate: Callable[[PyTree], Any], position: PyTree) -> "_Rounding":
        def nudged(ulps: int, leaf: np.ndarray) -> np.ndarray:
            return np.asarray(leaf + ulps * np.spacing(leaf)) if leaf.dtype.kind == "f" else leaf

        points = [jax.tree.map(functools.partial(nudged, n), position) for n in range(-6, 7, 2)]
        values = np.array([float(evaluate(point)) for point in points])
        if np.count_nonzero(np.diff(np.isnan(values))) > 1:  # No edge of a support comes and goes.
            return cls(0.0, np.inf)
        finite = values[np.isfinite(values)]
        return cls(values[3], np.sqrt(np.sum(np.diff(finite, 2) ** 2) / 5))

    def is_from_size(self) -> bool:
        """Whether the noise is just that of a large sum."""
        return bool(self.noise < 100 * np.spacing(np.float32(abs(self.value))))


def check_rounding(evaluate: Callable[[PyTree], Any], positions: PyTree, struggling: bool) -> bool:
    """Warn if rounding swamps the density at the first and the last position, and say if it does.

    The cause may be a parameter far from zero, terms that cancel, or a nearly singular matrix. Less
    noise is enough to blame where the chains are `struggling`.
    """
    found = []
    for chain in (0, -1):
        with np.errstate(all="ignore"):
            found.append(here := _Rounding.at(evaluate, take(positions, chain)))
        if not here.noise > (0.1 if struggling and not here.is_from_size() else 1):
            return False
    noise = min(x.noise for x in found)
    # Far from the posterior any density is huge, but there the chains differ.
    if all(x.is_from_size() for x in found) and abs(found[0].value - found[1].value) > 100 * noise:
        return False
    effect = "is NaN at some and finite at others" if noise == np.inf else f"jumps by {noise:.2g}"
    message = (
        f"From one float32 value of the parameters to the next, the log-density {effect}, so "
        "sampling is slow and may be wrong. A parameter far from zero, large counts or a nearly "
        f"singular matrix can do that. Rescale the model, or {USE_FLOAT64}."
    )
    warn_early(Problem("precision", message))
    return True
