"""Metropolis-Hastings with the user's own proposal, through BlackJAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxbayes.core.trees import Array, PyTree
from jaxbayes.kernels.contract import Kernel
from jaxbayes.kernels.states import DensityState, MoveInfo, as_position, like
from jaxbayes.target import as_target
from jaxbayes.target.checks import require_scalar
from jaxbayes.target.density import LogDensity


@dataclass(frozen=True)
class MetropolisHastings(Kernel):
    propose: Callable[[Array, PyTree], PyTree]
    log_proposal: Callable[[PyTree, PyTree], Array] | None

    def init(self, logdensity: LogDensity, position: PyTree) -> DensityState:
        position = as_position(position)
        return DensityState(position, as_target(logdensity)(position))

    def step(
        self, key: Array, logdensity: LogDensity, state: DensityState
    ) -> tuple[DensityState, MoveInfo]:
        from blackjax.mcmc import random_walk

        def propose(key: Array, position: PyTree) -> PyTree:
            return like(self.propose(key, position), position, "propose")

        def log_proposal(origin: Any, to: Any) -> Array:
            assert self.log_proposal is not None
            value = self.log_proposal(to.position, origin.position)
            require_scalar(value, "log_proposal")
            return value

        reached, info = random_walk.build_rmh()(
            key,
            random_walk.RWState(*state),
            as_target(logdensity),
            propose,
            None if self.log_proposal is None else log_proposal,
        )
        info = MoveInfo(info.acceptance_rate, info.is_accepted, reached.logdensity)
        return DensityState(*reached), info


def metropolis_hastings(
    propose: Callable[[Array, PyTree], PyTree],
    log_proposal: Callable[[PyTree, PyTree], Array] | None = None,
) -> Kernel:
    """Accept `propose(key, position)` with probability min(1, p(y) q(x | y) / (p(x) q(y | x))).

    `log_proposal(to, origin)` is log q(to | origin); leave it out only if q is symmetric. Both work
    in the user's coordinates, discrete or continuous. A proposal outside a support is rejected.

    >>> import jax
    >>> kernel = metropolis_hastings(lambda key, x: x + jax.random.cauchy(key, x.shape))
    """
    if not callable(propose) or not (log_proposal is None or callable(log_proposal)):
        raise TypeError("Pass functions: propose(key, position) and log_proposal(to, origin).")
    return MetropolisHastings(propose, log_proposal)
