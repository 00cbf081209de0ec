"""What the kernels that move in unconstrained, whitened coordinates have in common."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt32

from jaxbayes.adaptation.contract import Adaptation
from jaxbayes.adaptation.fisher import FisherAdaptation
from jaxbayes.adaptation.metric import Metric
from jaxbayes.adaptation.tuning import Policy, Tuning
from jaxbayes.core.trees import Array, PyTree
from jaxbayes.kernels.contract import Kernel
from jaxbayes.kernels.states import as_position
from jaxbayes.target import Layout, as_target
from jaxbayes.target.density import LogDensity


class ContinuousState(NamedTuple):
    """A position, and its flat unconstrained `point` with the density and gradient there."""

    position: PyTree
    point: Float[Array, " size"]
    logdensity: Float[Array, ""]
    """Jacobian included."""
    gradient: Float[Array, " size"] | None
    tuning: Tuning
    steps: UInt32[Array, ""]
    """So far, for a kernel that follows a fixed schedule, and None for any other."""
    adaptation: Adaptation


@dataclass(frozen=True)
class ContinuousKernel(Kernel):
    """`init` and `refresh` for a kernel whose state is a `ContinuousState`."""

    step_size: Any
    inverse_mass: Any
    policy: Policy
    length: int = 1
    chosen_adaptation: Adaptation | None = field(default=None, repr=False)

    uses_gradient: ClassVar[bool] = True

    @classmethod
    def of(
        cls, step_size: Any, inverse_mass: Any, adapt: Any, length: int = 1, **policy: Any
    ) -> Kernel:
        """The kernel for a user's options, refusing those that are known and cannot work."""
        known = step_size is not None and not isinstance(step_size, jax.core.Tracer)
        if known and not (np.ndim(step_size) == 0 and 0 < step_size < np.inf):
            raise ValueError(f"step_size must be one positive number, but it is {step_size!r}.")
        if (target := policy.get("target_acceptance")) is not None and not 0 < target < 1:
            raise ValueError(f"target_acceptance must be between 0 and 1, not {target!r}.")
        if isinstance(adapt, type):
            raise TypeError(f"adapt must be an instance, such as {adapt.__name__}(), or a bool.")
        if isinstance(adapt, Adaptation):
            return cls(step_size, inverse_mass, Policy(True, **policy), length, adapt)
        return cls(step_size, inverse_mass, Policy(adapt, **policy), length)

    @property
    def adaptation(self) -> Adaptation:
        return self.chosen_adaptation or (FisherAdaptation() if self.policy.adapt else Adaptation())

    def _refresh_gradients(self) -> int:
        return int(self.uses_gradient)

    def _takes_any_coordinates(self) -> bool:
        tunes_itself = isinstance(self.adaptation, FisherAdaptation) and self.inverse_mass is None
        return self.uses_gradient and tunes_itself

    def _default_step_size(self, size: int) -> float:
        return 0.5 * size**-0.25

    def validate(self, position: PyTree, supports: PyTree) -> None:
        self.first_tuning(Layout.of(position, supports).size, np.float32)

    def first_tuning(self, size: int, dtype: Any) -> Tuning:
        """The tuning before any warm-up."""
        step_size = self._default_step_size(size) if self.step_size is None else self.step_size
        traced = isinstance(step_size, jax.core.Tracer)
        return Tuning(
            (jnp if traced else np).asarray(step_size, dtype),
            Metric.of(self.inverse_mass, size, dtype),
            np.asarray(self.length, np.int32),
            self.policy,
        )

    def init(self, logdensity: LogDensity, position: PyTree) -> ContinuousState:
        position = as_position(position, float)
        layout, density = flat_density(logdensity, position)
        point = layout.flatten(position)
        tuning = self.first_tuning(layout.size, point.dtype)
        count = np.zeros((), np.uint32) if self.policy.tune_length else None
        tuning, count = jax.tree.map(jnp.asarray, (tuning, count))
        cached = self._evaluate(density, point)
        return ContinuousState(position, point, *cached, tuning, count, self.adaptation)

    def refresh(
        self, logdensity: LogDensity, state: ContinuousState, position: PyTree
    ) -> ContinuousState:
        layout, density = flat_density(logdensity, position)
        # Near a bound the point is more precise than its position, so keep it where it can be.
        pairs = zip(jax.tree.leaves(position), jax.tree.leaves(state.position), strict=True)
        unmoved = jnp.stack([jnp.all(new == old) for new, old in pairs]).all()
        moved = layout.with_radii_of(layout.flatten(position), state.point)
        point = jnp.where(unmoved, state.point, moved)
        value, gradient = self._evaluate(density, point)
        return state._replace(position=position, point=point, logdensity=value, gradient=gradient)

    def _evaluate(self, density: Callable[[Array], Array], point: Array) -> tuple[Array, Any]:
        return jax.value_and_grad(density)(point) if self.uses_gradient else (density(point), None)


def flat_density(logdensity: LogDensity, position: PyTree) -> tuple[Layout, Callable[..., Array]]:
    """The layout of `position`, and the density of its flat unconstrained point."""
    target = as_target(logdensity)
    layout = Layout.of(position, target.supports)
    return layout, target.unconstrained(layout)


class Whitened:
    """One step's view for a BlackJAX kernel: whitened coordinates, with the chain at the origin."""

    def __init__(self, logdensity: LogDensity, state: ContinuousState) -> None:
        self.layout, self._density = flat_density(logdensity, state.position)
        self._state, self._metric = state, state.tuning.metric
        self.origin = jnp.zeros_like(state.point)

    def __call__(self, move: Array) -> Array:
        value = self._density(self._state.point + self._metric.spread(move))
        return jnp.where(value < jnp.inf, value, -jnp.inf)

    @property
    def gradient(self) -> Array:
        """The whitened gradient at the origin."""
        return self._metric.whiten(self._state.gradient)

    def land(
        self, reached: Any, accepted: Array, acceptance: Array
    ) -> tuple[ContinuousState, Array]:
        """Our state at BlackJAX's, and the density there in the user's coordinates."""
        state, metric = self._state, self._metric
        point = state.point + metric.spread(reached.position)
        position, log_jacobian = self.layout.unflatten(point)
        moved = (
            jax.tree.map(lambda new, old: new.astype(old.dtype), position, state.position),
            None if state.gradient is None else metric.unwhiten(reached.logdensity_grad),
        )
        position, gradient = jax.tree.map(
            lambda new, old: jnp.where(accepted, new, old), moved, (state.position, state.gradient)
        )
        tuning = state.adaptation.track(state.tuning, acceptance.astype(point.dtype))
        count = None if state.steps is None else state.steps + 1
        cached = point, reached.logdensity, gradient
        state = ContinuousState(position, *cached, tuning, count, state.adaptation)
        return state, reached.logdensity - log_jacobian
