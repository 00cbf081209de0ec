"""A log-density together with what kernels need to know about it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxbayes.core.trees import Array, PyTree
from jaxbayes.target.layout import Layout
from jaxbayes.target.supports import discrete, real, resolve

LogDensity = Callable[..., Array]


@dataclass(frozen=True)
class Model:
    """A prior and a likelihood, written once for every kind of estimate.

    `log_prior(params)` is a scalar, and `log_likelihood(params, data)` has one value an
    observation. Calling the model gives their sum, the log of the unnormalised posterior.

    >>> model = Model(lambda p: -p**2 / 2, lambda p, y: -(y - p) ** 2 / 2)
    >>> float(model(1.0, jnp.array([1.0, 3.0])))
    -2.5
    """

    log_prior: LogDensity
    log_likelihood: LogDensity
    supports: PyTree = field(default=None, hash=False)
    derived: Callable[[PyTree, PyTree], PyTree] | None = None
    """`derived(params, data)`: named quantities to compute for each draw, as `fit.derived`."""
    dims: Mapping[str, Sequence[str | None]] | None = field(default=None, compare=False)
    """The names of the axes of parameters and derived quantities, as in `{"a": ["county"]}`."""
    coords: Mapping[str, Any] | None = field(default=None, compare=False)
    """The labels along those axes, as in `{"county": ["Aitkin", "Anoka"]}`."""

    def __call__(self, params: PyTree, data: PyTree = None) -> Array:
        return self.log_prior(params) + jnp.sum(self.log_likelihood(params, data))


@dataclass(frozen=True, eq=False)
class Target:
    """What a kernel gets as `logdensity`: a function of the position, in the user's coordinates.

    Supports travel with the density, not with the kernel, so each kernel can choose its own
    coordinates: gradient kernels unconstrain, while a user's proposal sees the user's values.
    """

    function: LogDensity
    """`function(position)`, or `function(position, data)` when there is data."""
    data: PyTree = None
    """What was passed as `data=`, for a kernel that draws from conditionals of its own."""
    supports: PyTree = None
    complete: Callable[[PyTree], PyTree] = lambda position: position
    """From a Gibbs block's value to the whole position."""
    block: tuple[str, ...] | None = None
    """The names in that block, or None outside `gibbs`."""

    def inside(self, position: PyTree) -> Array:
        """The log-density at a position known to lie in the supports."""
        if self.data is None:
            return self.function(position)
        return self.function(position, self.data)

    def __call__(self, position: PyTree) -> Array:
        """The log-density, or -inf outside the supports and wherever it is NaN or +inf."""
        value = self.inside(position)
        valid = value < jnp.inf
        leaves = jax.tree.leaves(position)
        for leaf, support in zip(leaves, resolve(position, self.supports), strict=True):
            if support not in (real, discrete):
                valid &= jnp.all(support.contains(leaf))
        return jnp.where(valid, value, -jnp.inf)

    def unconstrained(self, layout: Layout) -> Callable[[Array], Array]:
        """The log-density of the flat unconstrained vector, Jacobian included."""

        def logdensity(vector: Array) -> Array:
            position, log_jacobian = layout.unflatten(vector)
            return (self.inside(position) + log_jacobian).astype(vector.dtype)

        return lambda vector: layout.evaluate(logdensity, vector)


def as_target(logdensity: LogDensity) -> Target:
    """A `Target` as it is, and a plain function as one with no constraints."""
    if isinstance(logdensity, Target):
        return logdensity
    return Target(
        logdensity, supports=logdensity.supports if isinstance(logdensity, Model) else None
    )


def with_supports(logdensity: LogDensity, supports: PyTree) -> LogDensity:
    """Attach supports to `logdensity(params)`, for a kernel that runs outside `sample`.

    >>> from jaxbayes import positive
    >>> exponential = with_supports(lambda p: -p["rate"], {"rate": positive})
    >>> float(exponential({"rate": -1.0}))
    -inf
    """
    return replace(as_target(logdensity), supports=supports)
