"""BlackJAX's algorithms as our kernels, and ours as theirs."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbayes.core.trees import Array, PyTree, children
from jaxbayes.kernels.contract import Kernel, KernelLike, as_kernel
from jaxbayes.kernels.states import as_position
from jaxbayes.target import Target, as_target
from jaxbayes.target.density import LogDensity
from jaxbayes.target.spheres import with_radius_of
from jaxbayes.target.supports import mirror

_OUR_NAMES = {
    "acceptance_rate": "acceptance",
    "is_accepted": "accepted",
    "is_divergent": "diverging",
    "num_integration_steps": "gradients",
    "num_trajectory_expansions": "depth",
    "energy": "proposal_energy",  # BlackJAX's is at the proposal, so E-BFMI must not use it.
    "logdensity": "unconstrained_logdensity",
}
_PERSISTENT = ("momentum", "slice", "random_generator_arg")


class WrappedState(NamedTuple):
    """The position, and BlackJAX's state in unconstrained coordinates."""

    position: PyTree
    inner: Any


def _constrain(supports: PyTree, free: PyTree) -> tuple[PyTree, Array]:
    leaves, structure = jax.tree.flatten(free)
    pairs = [s.constrain(x) for s, x in zip(jax.tree.leaves(supports), leaves, strict=True)]
    log_jacobian = sum(terms.sum() for _, terms in pairs if terms is not None)
    return jax.tree.unflatten(structure, [value for value, _ in pairs]), log_jacobian


@dataclass(frozen=True)
class FromBlackJAX(Kernel):
    algorithm: Callable[..., Any]
    parameters: tuple[tuple[str, Any], ...]

    def _build(self, target: Target, supports: PyTree) -> Any:
        def logdensity(free: PyTree) -> Array:
            position, log_jacobian = _constrain(supports, free)
            value = target.inside(position) + log_jacobian
            return jnp.where(value < jnp.inf, value, -jnp.inf)

        return self.algorithm(logdensity, **dict(self.parameters))

    def init(self, logdensity: LogDensity, position: PyTree) -> WrappedState:
        return self._start(logdensity, position, None)

    def _start(self, logdensity: LogDensity, position: PyTree, earlier: Any) -> WrappedState:
        target, position = as_target(logdensity), as_position(position, float)
        supports = mirror(position, target.supports)
        free = jax.tree.map(lambda support, leaf: support.unconstrain(leaf), supports, position)
        if earlier is not None:
            free = jax.tree.map(with_radius_of, supports, free, earlier.position)
        init = self._build(target, supports).init
        # Algorithms with a persistent momentum draw the first one, and any value is a fair start.
        key = (jax.random.key(0),) if len(inspect.signature(init).parameters) > 1 else ()
        return WrappedState(position, init(free, *key))

    def refresh(
        self, logdensity: LogDensity, state: WrappedState, position: PyTree
    ) -> WrappedState:
        inner = self._start(logdensity, position, state.inner).inner
        kept = {name: old for name, old in children(state.inner)[0].items() if name in _PERSISTENT}
        return WrappedState(position, inner._replace(**kept) if kept else inner)

    def step(
        self, key: Array, logdensity: LogDensity, state: WrappedState
    ) -> tuple[WrappedState, dict[str, Array]]:
        target = as_target(logdensity)
        supports = mirror(state.position, target.supports)
        inner, info = self._build(target, supports).step(key, state.inner)
        scalars = {
            _OUR_NAMES.get(name, name): jnp.asarray(value)
            for name, value in info._asdict().items()
            if isinstance(value, jax.Array | int | float) and jnp.ndim(value) == 0
        }
        return WrappedState(_constrain(supports, inner.position)[0], inner), scalars


def _require_whole_density(algorithm: Callable[..., Any]) -> None:
    """Refuse an algorithm that would take the log-density for something else."""
    if isinstance(algorithm, functools.partial):
        algorithm = algorithm.func
    names = list(inspect.signature(getattr(algorithm, "differentiable", algorithm)).parameters)
    # mgrad_gaussian calls its likelihood a logdensity_fn, so it is known by its prior.
    if names[:1] == ["loglikelihood_fn"] or "cov_svd" in names:
        raise ValueError(
            "This BlackJAX algorithm takes a likelihood and adds a Gaussian prior of its own. A "
            "kernel gets the whole posterior, so the prior would count twice. Use "
            "jaxbayes.elliptical_slice or jaxbayes.nuts."
        )
    if names and re.match("logprior|log_joint|grad_|logdensity_estimator", names[0]):
        raise ValueError(
            "from_blackjax needs an MCMC algorithm whose first argument is the log-density, such "
            f"as blackjax.mala, but this one takes {names[0]}."
        )


def from_blackjax(algorithm: Callable[..., Any], **parameters: Any) -> Kernel:
    """A BlackJAX algorithm as a kernel, with the `parameters` that it takes beside the density.

    It runs in unconstrained coordinates, and warm-up does not tune it. An algorithm that takes a
    likelihood or a gradient in place of the log-density is refused.

    >>> import blackjax
    >>> kernel = from_blackjax(blackjax.barker, step_size=0.1)
    """
    if not callable(algorithm):
        raise TypeError(
            "from_blackjax needs the algorithm before it is given a density, "
            "as in from_blackjax(blackjax.mala, step_size=0.1)."
        )
    _require_whole_density(algorithm)
    return FromBlackJAX(algorithm, tuple(parameters.items()))


def to_blackjax(kernel: KernelLike, logdensity: LogDensity) -> Any:
    """A kernel as a `blackjax.base.SamplingAlgorithm`: `init(position)` and `step(key, state)`.

    >>> from jaxbayes.kernels import nuts
    >>> algorithm = to_blackjax(nuts(), lambda x: -x**2 / 2)
    >>> float(algorithm.init(1.0).position)
    1.0
    """
    from blackjax.base import SamplingAlgorithm

    as_kernel(kernel, "to_blackjax")

    def init(position: PyTree, rng_key: Array | None = None) -> Any:
        return kernel.init(logdensity, position)

    def step(rng_key: Array, state: Any) -> tuple[Any, Any]:
        return kernel.step(rng_key, logdensity, state)

    return SamplingAlgorithm(init, step)
