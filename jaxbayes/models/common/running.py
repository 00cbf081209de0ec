"""What every model's `fit` does around its sweep: plan the draws, run, and save."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxbayes.core import storage
from jaxbayes.core.trees import stack
from jaxbayes.results.problems import Problem
from jaxbayes.run.driver import Result, run_kernel
from jaxbayes.run.identity import digest
from jaxbayes.target.inputs import whole_number

DRAW_BYTES = 2**29
"""By default a fit stores fewer draws rather than take more than this."""
Saved = TypeVar("Saved")


def plan(
    sweeps: int, warmup: int | None, draws: int | None, *, share: float, most: int, draw_bytes: int
) -> dict[str, int]:
    """Spread the draws evenly over the sweeps after warm-up, ending at the last sweep.

    By default warm-up is a `share` of the sweeps, and at `most` so many draws are stored.
    """
    sweeps = whole_number("sweeps", sweeps)
    warmup = int(share * sweeps) if warmup is None else whole_number("warmup", warmup, 0)
    if warmup >= sweeps:
        raise ValueError(f"warmup is {warmup}, which leaves none of the {sweeps} sweeps to keep.")
    left = sweeps - warmup
    if draws is None:
        thin = -(-left // min(most, max(8, DRAW_BYTES // draw_bytes)))
        draws = left // thin
    elif not (thin := left // whole_number("draws", draws)):
        raise ValueError(f"draws is {draws}, but only {left} sweeps follow warm-up. Raise sweeps.")
    return {"warmup": sweeps - draws * thin, "draws": draws, "thin": thin}


def run_sweeps(
    key: jax.Array, kernel: Any, starts: list[Any], keep: Callable[[Any], Any], **options: Any
) -> tuple[Result, list[Problem]]:
    """Run one chain from each start, and say so if the run was cut short."""
    positions = stack(starts)
    settings = options.pop("settings", {}) | {"start": digest(positions)}
    run = run_kernel(key, kernel, positions, keep=keep, settings=settings, **options)
    if not run.interrupted:
        return run, []
    taken = jax.tree.leaves(run.draws)[0].shape[1]
    text = (
        f"The run was interrupted after {taken} of {options['draws']} draws, so the fit rests on "
        "those alone. With checkpoint=, repeating the call finishes it."
    )
    return run, [Problem("interrupted", text)]


def positive_number(name: str, value: Any, least: float, most: float) -> np.ndarray:
    """`value` as floats in a range, or an error that names the argument."""
    try:
        array = np.asarray(value, float)
    except (TypeError, ValueError):
        array = np.asarray(np.nan)
    if not ((array >= least) & (array <= most)).all():
        raise ValueError(f"{name} must be from {least:g} to {most:g}, but it is {value!r:.60}.")
    return array


def save(fit: Any, path: storage.PathLike, kind: str, version: int) -> None:
    """Write a fit's fields."""
    fields = {field.name: getattr(fit, field.name) for field in dataclasses.fields(fit)}
    fields["problems"] = [[problem.kind, str(problem)] for problem in fit.problems]
    storage.write(path, kind, version, fields)


def load(
    make: Callable[..., Saved],
    check: Callable[[Saved], None],
    path: storage.PathLike,
    kind: str,
    version: int,
) -> Saved:
    """Read what `save` wrote. `check` raises if the fit's parts do not belong together."""
    fields = storage.read(path, kind, version)[1]
    with storage.interpreting(path):
        fit = make(**fields | {"problems": [Problem(*pair) for pair in fields["problems"]]})
        check(fit)
    return fit


def require_ids(ids: np.ndarray, count: int, rows: np.ndarray | None = None) -> None:
    """Check that a stored fit has `count` ids, and that `rows` points among them."""
    if ids.shape != (count,):
        raise ValueError(f"it has ids of shape {ids.shape} for {count} rows")
    if rows is not None and (rows.dtype.kind not in "iu" or ((rows < 0) | (rows >= count)).any()):
        raise ValueError("it refers to ids that it lacks")
