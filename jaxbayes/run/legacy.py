"""Continue runs of format version 1, which hold no measurements at their last points."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxbayes.core.storage import PathLike
from jaxbayes.core.trees import PyTree, count_of, take
from jaxbayes.kernels.continuous import ContinuousState
from jaxbayes.kernels.program import ChainProgram
from jaxbayes.run import identity
from jaxbayes.run.checkpoint import settings_of
from jaxbayes.target import prepare_position
from jaxbayes.target.density import LogDensity
from jaxbayes.target.generative import GenerativeModel

_SLACK = 0.05  # Beside a bound, a position says less than the point that its value came from.


def state_leaves(leaves: list[Any], like: PyTree) -> list[Any]:
    """The networks' NUTS stored a position, which is the first leaf, beside its point."""
    extra = like.position is None and len(leaves) == len(jax.tree.leaves(like)) + 1
    return leaves[1:] if extra else leaves


def record_leaves(leaves: list[Any], like: tuple[PyTree, dict[str, Any]]) -> list[Any]:
    """`hmc` recorded no energy. It becomes NaN, which E-BFMI passes over."""
    names = sorted(like[1])
    new = [x.endswith("energy") and x.removesuffix("energy") + "accepted" in names for x in names]
    leaves, total = list(leaves), len(jax.tree.leaves(like))
    for place in np.flatnonzero(new) if len(leaves) + sum(new) == total else ():
        leaves.insert(total - len(names) + place, np.full(leaves[-1].shape[:2], np.nan))
    return leaves


def same_density(program: ChainProgram, states: PyTree, stats: dict[str, np.ndarray]) -> bool:
    """Whether the log-densities that the run happened to store are this call's."""
    chains = identity.probed_chains(states)
    positions = program.positions(take(states, chains))
    if isinstance(states, ContinuousState):
        earlier, values = states.logdensity[chains], program.start(positions).logdensity
    elif stats["logdensity"].size:
        earlier = stats["logdensity"][chains, -1]
        values = [program.evaluate(take(positions, c)) for c in range(count_of(positions))]
    else:
        return True
    now = identity.log_densities(values, program.job.data)
    return bool(now._replace(tolerance=now.tolerance + _SLACK).differs(earlier).mean() <= 0.5)


def continued(settings: Mapping[str, Any], model: LogDensity, data: PyTree) -> LogDensity:
    """The model for a run with these settings. A NumPyro model's arguments were not data then."""
    had_no_data = data is None and settings.get("data") == identity.digest(None)
    return model._without_data() if had_no_data and isinstance(model, GenerativeModel) else model


def resumed(
    checkpoint: PathLike | None, model: LogDensity, init: PyTree, supports: PyTree, data: PyTree
) -> tuple[LogDensity, PyTree, PyTree]:
    """`continued` for a checkpoint, which also knows a NumPyro model by the start it had then."""
    if checkpoint is None or not isinstance(model, GenerativeModel):
        return model, init, supports
    settings = settings_of(checkpoint)
    if (earlier := continued(settings, model, data)) is not model:
        first = model._first_release_start(init, supports)
        if settings["init"] == identity.digest(prepare_position(*first)):
            return earlier, *first
    return earlier, init, supports
