"""The tuning of the kernels that move in unconstrained, whitened coordinates."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxbayes.adaptation.contract import map_tuned, tuned_parts
from jaxbayes.adaptation.metric import Dense, LowRank, Metric
from jaxbayes.core.trees import Array, PyTree, count_of, take

MOST_OWN_METRICS = 32
"""Up to this many chains, one that lags gets a metric of its own. More chains always share one."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Policy:
    """What a kernel asks of its adaptation."""

    adapt: bool = True
    target_acceptance: float | None = None
    """None if the kernel has no step size to tune."""
    cautious: bool = False
    """Raise the target where the posterior is far from Gaussian."""
    max_depth: int | None = None
    """Set if `length` is a tree depth."""
    tune_length: bool = False
    """Set if `length` is a number of leapfrog steps for warm-up to choose."""


class Tuning(NamedTuple):
    """The values that warm-up sets."""

    step_size: Float[Array, ""]
    metric: Metric
    length: Int[Array, ""]
    policy: Policy
    target_acceptance: Float[Array, ""] = None
    gain: Float[Array, ""] = None
    """How fast the step size adapts: zero once frozen, and None if it never has."""

    def stored(self) -> dict[str, Any]:
        """One chain's step size and metric, as plain values that `options` reads."""
        scale, correction = self.metric
        return {"step_size": float(self.step_size), "metric": [scale, *(correction or ())]}

    @staticmethod
    def options(stored: dict[str, Any]) -> dict[str, Any]:
        """The same as a kernel's options."""
        scale, *correction = stored["metric"]
        kind = {0: lambda: None, 2: Dense, 3: LowRank}[len(correction)]
        inverse_mass = Metric(scale, kind(*correction)).inverse_mass()  # type: ignore[operator]
        return {"step_size": stored["step_size"], "inverse_mass": inverse_mass}


def shared_metrics(states: PyTree, *, always: bool = False) -> list[Metric | None]:
    """For each tuned part, the metric that its many chains share, or else None.

    Passed beside the states, it is one matrix product for all the chains.
    """
    many = always or count_of(states) > MOST_OWN_METRICS
    return [
        take(part.tuning.metric, 0) if many and isinstance(part.tuning, Tuning) else None
        for part in tuned_parts(states)
    ]


def with_metrics(state: PyTree, metrics: list[Metric | None]) -> PyTree:
    """`state` with each of these metrics that is not None."""

    def put(part: Any, metric: Metric | None) -> Any:
        return part if metric is None else part._replace(tuning=part.tuning._replace(metric=metric))

    return map_tuned(put, state, metrics)


def without_metrics(state: PyTree, metrics: list[Metric | None]) -> PyTree:
    """`state` without the metrics that are passed beside it."""
    return with_metrics(state, [metric and () for metric in metrics])  # type: ignore[misc]


def for_each(tree: PyTree, chains: int) -> PyTree:
    """A view of `tree` for each of so many chains."""
    return jax.tree.map(lambda x: np.broadcast_to(x, (chains, *np.shape(x))), tree)
