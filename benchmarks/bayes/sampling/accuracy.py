"""The gate that every timing must pass: a fast wrong answer scores nothing.

A run passes when it has mixed, and when every mean is within 0.15 sd and every sd within 15% of
the answer, or within five Monte Carlo standard errors where those are wider. The answer is the
reference where there is one, and otherwise the median of the other libraries' runs that hardly
diverged, since divergences cut off a tail.
"""

from typing import Any

import numpy as np

from jaxbayes.results.diagnostics import convergence, ess_mean

Record = dict[str, Any]

MOST_RHAT = 1.05
LEAST_ESS = 100
_TOLERANCE = 0.15
_STANDARD_ERRORS = 5
_MOST_DIVERGENCES = 20  # in a run that others are held to


def summarise(named: dict[str, np.ndarray], reference: dict[str, Any] | None) -> Record:
    """What the gate and the tables need to know of (chains, draws) arrays."""
    names = sorted(reference or named)
    draws = np.stack([named[name] for name in names], -1)
    rhat, ess, _ = convergence(draws)
    means, sds = draws.mean((0, 1)), draws.std((0, 1))
    squares = ((draws - means) / sds) ** 2
    return {
        "ess": float(ess.min()),
        "rhat": float(rhat.max()),
        "moments": [means.tolist(), sds.tolist()],
        # The standard errors of the mean and of the sd, both in sds.
        "noise": [
            (ess_mean(draws) ** -0.5).tolist(),
            (squares.std((0, 1)) / 2 / np.sqrt(ess_mean(squares))).tolist(),
        ],
        "reference": reference and [[reference[n][key] for n in names] for key in ("mean", "sd")],
    }


def objection(record: Record, rivals: list[Record]) -> str | None:
    """Why the run scores nothing, or None when it passes. `rivals` ran the same posterior."""
    if unmixed := _unmixed(record):
        return unmixed
    if (known := answer(record, rivals)) is None:
        return None
    (means, sds), (true_means, true_sds) = np.array(record["moments"]), known[0]
    errors = np.abs([(means - true_means) / true_sds, sds / true_sds - 1])
    allowed = np.maximum(_TOLERANCE, _STANDARD_ERRORS * np.hypot(record["noise"], known[1]))
    if (errors <= allowed).all():
        return None
    worst = np.unravel_index(np.argmax(errors / allowed), errors.shape)
    return f"{('a mean', 'an sd')[worst[0]]} is off by {errors[worst]:.2f} sd"


def answer(record: Record, rivals: list[Record]) -> tuple[np.ndarray, Any] | None:
    """The moments to hold a run to, and their own noise; None when nothing can check it."""
    if record["reference"]:
        return np.array(record["reference"]), 0.0
    others = [r for r in rivals if r["library"] != record["library"] and not _unmixed(r)]
    others = [r for r in others if r.get("divergences", 0) <= _MOST_DIVERGENCES]
    if not others:
        return None
    moments, noise = (np.median([r[key] for r in others], 0) for key in ("moments", "noise"))
    return moments, noise * min(1, 1.25 / np.sqrt(len(others)))


def _unmixed(record: Record) -> str | None:
    if "failure" in record:
        return record["failure"]
    if not (record["rhat"] <= MOST_RHAT and record["ess"] >= LEAST_ESS):
        return f"R-hat {record['rhat']:.2f}, ESS {record['ess']:.0f}"
    return None
