"""A model, a start and data, checked and turned into a density of one flat vector."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.trees import Array, PyTree, named_leaves
from jaxbayes.estimation.objective import HostObjective
from jaxbayes.estimation.optimum import minimise_without_hessian
from jaxbayes.target import Layout, Model, Target, prepare_data, prepare_position
from jaxbayes.target.checks import check_density, check_gradient, check_value, require_scalar
from jaxbayes.target.density import LogDensity
from jaxbayes.target.generative import bind_problem
from jaxbayes.target.spheres import Sphere
from jaxbayes.target.supports import discrete, resolve


def no_prior(params: PyTree) -> float:
    """The prior of a likelihood on its own."""
    return 0.0


def require_model(model: Any, caller: str) -> None:
    """Refuse a density that does not keep its prior and its likelihood apart."""
    if not isinstance(model, Model):
        raise TypeError(
            f"{caller} needs jaxbayes.Model(log_prior, log_likelihood), but it got {model!r:.60}."
        )


def continuous_layout(position: PyTree, supports: PyTree, caller: str) -> Layout:
    """The layout of `position`, or an error that names a discrete parameter."""
    for name, support in zip(named_leaves(position), resolve(position, supports), strict=True):
        if support == discrete:
            raise ValueError(
                f'{caller} needs continuous parameters, but "{name}" is discrete. '
                "Sum it out of the model."
            )
    return Layout.of(position, supports)


@dataclass(frozen=True)
class FlatDensity:
    """A log-density in unconstrained coordinates."""

    logdensity: LogDensity
    layout: Layout
    jacobian: bool
    """True for the density of the flat vector; False to keep the mode of the user's density."""

    def __call__(self, vector: Array, data: PyTree) -> Array:
        return self.layout.evaluate(lambda x: self._value(x, data), vector)

    def _value(self, vector: Array, data: PyTree) -> Array:
        position, log_jacobian = self.layout.unflatten(vector)
        value = Target(self.logdensity, data).inside(position)
        require_scalar(value)
        if self.jacobian:
            return jnp.asarray(value + log_jacobian, vector.dtype)
        return jnp.asarray(value - self.layout.radius_penalty(vector), vector.dtype)

    def refuse_start(self, start: Array, data: PyTree) -> None:
        """Raise the error that says why the density or its gradient is not finite at `start`."""
        position, _ = self.layout.unflatten(start)
        inside = Target(self.logdensity, data).inside
        check_value(jax.jit(inside), position, data)
        check_gradient(jax.jit(jax.grad(inside))(position), position)


def flatten_problem(
    model: LogDensity, init: PyTree, data: PyTree, supports: PyTree, *, jacobian: bool, caller: str
) -> tuple[FlatDensity, Array, PyTree]:
    """The flat density, the flat start and the data. Any of the arrays may be traced."""
    if not callable(model):
        raise TypeError(f"{caller} needs a Model or a log-density, but it got {model!r:.60}.")
    model, init, supports, data = bind_problem(model, init, supports, data)
    if isinstance(model, Model) and supports is None:
        supports = model.supports
    position, data = prepare_position(init, supports), prepare_data(data)
    layout = continuous_layout(position, supports, caller)
    check_density(model, position, data)
    start = layout.flatten(position).astype(jax.tree.leaves(position)[0].dtype)
    if jacobian and layout.has_radii:
        # A Gaussian fits a posterior of directions best in a flat map that is centred on it.
        objective = HostObjective(FlatDensity(model, layout, False), layout, start, data)
        with np.errstate(all="ignore"):
            found = minimise_without_hessian(objective, start, max_steps=200, tolerance=1.0)
        reached = found.point.position if np.isfinite(found.point.value) else start
        centre = layout.unflatten(reached[None])[0]
        pairs = zip(layout.supports, *map(jax.tree.leaves, (centre, position)), strict=True)
        leaves = [new[0] if isinstance(s, Sphere) else old for s, new, old in pairs]
        layout = layout.around(centre)
        start = layout.flatten(jax.tree.unflatten(layout.structure, leaves)).astype(start.dtype)
    return FlatDensity(model, layout, jacobian), start, data
