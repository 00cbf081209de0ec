"""Continue runs of format version 1, which hold no measurements at their last points."""

from typing import Any

import jax
import numpy as np

from jaxbayes.core.trees import PyTree, count_of, take
from jaxbayes.kernels.continuous import ContinuousState
from jaxbayes.kernels.program import ChainProgram
from jaxbayes.run import identity

_SLACK = 0.05  # Beside a bound, a position says less than the point that its value came from.


def state_leaves(leaves: list[Any], like: PyTree) -> list[Any]:
    """The networks' NUTS stored a position, which is the first leaf, beside its point."""
    extra = like.position is None and len(leaves) == len(jax.tree.leaves(like)) + 1
    return leaves[1:] if extra else leaves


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
