"""The No-U-Turn sampler as a kernel. `trajectory` holds the algorithm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.adaptation.contract import Adaptation
from jaxbayes.adaptation.fisher import FisherAdaptation
from jaxbayes.core import native
from jaxbayes.core.trees import Array, PyTree, select, take
from jaxbayes.kernels import trajectory
from jaxbayes.kernels.continuous import ContinuousKernel, ContinuousState, flat_density
from jaxbayes.kernels.contract import Kernel
from jaxbayes.kernels.nuts_chain import Chain, NUTSInfo, Transitions
from jaxbayes.kernels.nuts_program import NutsProgram
from jaxbayes.kernels.program import ChainProgram, Job
from jaxbayes.target import Layout
from jaxbayes.target.density import LogDensity
from jaxbayes.target.inputs import whole_number


def _beginning(key: Array, state: ContinuousState, *rows: int) -> tuple[Any, trajectory.Noise]:
    momentum_key, seed_key = jax.random.split(key)
    noise = trajectory.Noise(
        jax.random.normal(momentum_key, (*rows, len(state.point)), state.point.dtype),
        jax.random.bits(seed_key, (*rows, 2), jnp.uint32),
    )
    return trajectory.Draw(state.point, state.gradient, state.logdensity, state.logdensity), noise


def _landed(
    layout: Layout, state: ContinuousState, draw: Transitions
) -> tuple[ContinuousState, NUTSInfo]:
    position, log_jacobian = layout.unflatten(draw.point)
    # A chain that stays must keep its position bit for bit, not a round trip of it.
    stayed = jnp.all(draw.point == state.point)
    position = jax.tree.map(
        lambda new, old: jnp.where(stayed, old, new.astype(old.dtype)), position, state.position
    )
    info = draw.info(log_jacobian)
    tuning = state.adaptation.track(
        state.tuning._replace(step_size=info.step_size), info.acceptance
    )
    cached = draw.point, draw.logdensity, draw.gradient
    return ContinuousState(position, *cached, tuning, None, state.adaptation), info


@dataclass(frozen=True)
class NUTS(ContinuousKernel):
    def step(
        self, key: Array, logdensity: LogDensity, state: ContinuousState
    ) -> tuple[ContinuousState, NUTSInfo]:
        layout, density = flat_density(logdensity, state.position)
        checkpoints = trajectory.no_checkpoints(state.point, state.tuning)
        tree = trajectory.begin(*_beginning(key, state), state.tuning, checkpoints)
        tree = trajectory.run(tree, state.tuning, jax.value_and_grad(density))
        return _landed(layout, state, Transitions.of(tree, state.tuning))

    @property
    def _runs_on_flat_points(self) -> bool:
        """Another adaptation may observe the position, or track more than the step size."""
        return self.chosen_adaptation is None or isinstance(self.adaptation, FisherAdaptation)

    def _run(
        self,
        key: Array,
        logdensity: LogDensity,
        state: ContinuousState,
        steps: Any,
        capacity: int,
        record: Callable[[Any, Any], PyTree],
    ) -> tuple[ContinuousState, PyTree]:
        if not self._runs_on_flat_points:
            return super()._run(key, logdensity, state, steps, capacity, record)
        layout, density = flat_density(logdensity, state.position)
        draw, noise = _beginning(key, state, capacity)
        chain = Chain(draw, state.tuning, state.adaptation, noise)
        arguments = jax.value_and_grad(density), np.int32(0)
        rows = native.call_if_small(
            lambda chain, last: chain.nested(*arguments, last)[1], chain, steps
        )
        rows = rows or chain.ticking(*arguments, steps)[1]
        last = _landed(layout, state, take(rows, steps - 1))[0]
        records = jax.vmap(lambda row: record(*_landed(layout, state, row)))(
            take(rows, slice(capacity))
        )
        return select(jnp.asarray(steps > 0), last, state), records

    def _program(self, job: Job) -> ChainProgram | None:
        suits = self._runs_on_flat_points and job.keep_state is None
        return NutsProgram(self, job) if suits else None


def nuts(
    *,
    target_acceptance: float | None = None,
    max_depth: int = 10,
    step_size: float | None = None,
    inverse_mass: Any = None,
    adapt: bool | Adaptation = True,
) -> Kernel:
    """The No-U-Turn sampler (Hoffman and Gelman 2014), the default kernel.

    Args:
        target_acceptance: what warm-up tunes the step size for. By default it is 0.8 for a
            posterior that is nearly Gaussian, and higher for one that is not.
        max_depth: a trajectory takes fewer than 2 ** max_depth gradients.
        step_size: where tuning starts. Each draw varies it by up to 20%.
        inverse_mass: where tuning starts: a vector or a matrix, in unconstrained coordinates.
        adapt: False keeps `step_size` and `inverse_mass` as given. An `Adaptation`, such as a
            `FisherAdaptation` with other options, replaces the default one.

    >>> kernel = nuts(step_size=0.5)
    >>> logdensity = lambda x: -jnp.sum(x**2) / 2
    >>> state = kernel.init(logdensity, jnp.zeros(3))
    >>> state, info = kernel.step(jax.random.key(0), logdensity, state)
    >>> state.position.shape, bool(info.diverging)
    ((3,), False)
    """
    if whole_number("max_depth", max_depth) > 24:
        raise ValueError(f"max_depth must be at most 24, but it is {max_depth}.")
    return NUTS.of(
        step_size,
        inverse_mass,
        adapt,
        max_depth,
        target_acceptance=0.8 if target_acceptance is None else target_acceptance,
        cautious=target_acceptance is None,
        max_depth=max_depth,
    )
