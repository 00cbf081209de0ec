"""Notice when float32 is too coarse for the data or for the density."""

from typing import Any

import numpy as np

from jaxbayes.core.backend import float_dtype
from jaxbayes.core.problems import Problem, warn_early
from jaxbayes.core.trees import is_readable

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
    if np.result_type(array) not in (np.float32, np.float64):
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
