"""SGLD and SGHMC for any density that is a sum over the rows of its data.

A step is one cycle of minibatch moves. The gradient over all rows at its start serves as a control
variate (Dubey et al., 2016), so the noise does not grow with the data, and warm-up has exact
gradients from which to learn the metric. Without it, a chain needs several epochs for each draw.

There is no Metropolis test. The squared change between successive gradients measures both their
noise and the error of discretising, as heat, and warm-up sets the step size to keep that small.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.adaptation.contract import Adaptation
from jaxbayes.core.compile import Program
from jaxbayes.core.trees import Array, PyTree, varying_like
from jaxbayes.kernels.continuous import ContinuousKernel, ContinuousState, Whitened, flat_density
from jaxbayes.kernels.contract import Kernel
from jaxbayes.kernels.diffusion import Dynamics, cyclical
from jaxbayes.kernels.program import Job
from jaxbayes.target import as_target
from jaxbayes.target.density import LogDensity
from jaxbayes.target.inputs import whole_number

_TARGET = 0.8  # the "acceptance" that warm-up aims for, which stands for a heat of `_HEAT`
_HEAT = 0.04  # what may be added to the variance of the worst coordinate, as a share of it
_DIVERGENT_HEAT = 2.0
_NEED = (
    "sgld and sghmc need data= whose longest arrays have a row for each observation, and a "
    "log-density that is a prior plus a sum over those rows, such as a Model's."
)


class StochasticGradientInfo(NamedTuple):
    """What happened in one cycle."""

    heat: Array
    """The share by which noise and large steps may have inflated a coordinate's variance."""
    diverging: Array
    """The heat was so large that the chain stayed where it was."""
    gradients: Array
    """In passes over all rows, rounded up."""
    step_size: Array
    logdensity: Array


class _Reached(NamedTuple):
    position: Array
    logdensity: Array
    logdensity_grad: Array


def _row_count(data: PyTree) -> int:
    rows = max((len(leaf) for leaf in jax.tree.leaves(data) if leaf.ndim), default=0)
    if rows < 2:
        raise ValueError(f"{_NEED} Here there are no rows to choose from.")
    return rows


def _some_rows(data: PyTree, index: Array) -> PyTree:
    rows = (_row_count(data),)
    return jax.tree.map(lambda x: jnp.asarray(x)[index] if x.shape[:1] == rows else x, data)


@dataclass(frozen=True)
class StochasticGradient(ContinuousKernel):
    """Its `length` is the number of minibatches in a cycle."""

    batch_size: int = 128

    dynamics: ClassVar[Dynamics]

    def _default_step_size(self, size: int) -> float:
        return 0.1

    def step(
        self, key: Array, logdensity: LogDensity, state: ContinuousState
    ) -> tuple[ContinuousState, StochasticGradientInfo]:
        target, whitened = as_target(logdensity), Whitened(logdensity, state)
        rows, metric, peak = _row_count(target.data), state.tuning.metric, state.tuning.step_size

        def on_rows(move: Array, index: Array) -> Array:
            part = replace(target, data=_some_rows(target.data, index))
            return flat_density(part, state.position)[1](state.point + metric.spread(move))

        def estimate(move: Array, index: Array) -> Array:
            # Row 0 is in every batch, so that subtracting it parts the others from the prior.
            base = on_rows(move, index[:1])
            return base + (rows - 1) / self.batch_size * (on_rows(move, index) - base)

        def one_move(number: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            position, momentum, before, heat = carry
            batch_key, noise_key = jax.random.split(jax.random.fold_in(key, number + 1))
            index = jax.random.randint(batch_key, (self.batch_size + 1,), 1, rows).at[0].set(0)
            rate, later = peak**2 * cyclical(
                (number + np.arange(2)).astype(peak.dtype) / self.length
            )
            # A kick lies between two moves, and one as long as the first would cool the chain.
            kick = (1 + jnp.sqrt(later / rate)) / 2 if self.dynamics.with_momentum else 1

            def gradient(move: Array) -> tuple[Array, Array]:
                change = jax.grad(estimate)(position + move, index)
                force = whitened.gradient + change - jax.grad(estimate)(whitened.origin, index)
                return kick * force, force

            move, momentum, force = self.dynamics.step(noise_key, gradient, momentum, rate)
            return position + move, momentum, force, heat + (rate * (force - before) / 2) ** 2

        origin = whitened.origin
        momentum = jax.random.normal(jax.random.fold_in(key, 0), origin.shape, origin.dtype)
        start = origin, momentum * self.dynamics.with_momentum, whitened.gradient, origin
        start = varying_like(start, state, key)
        move, _, _, heat = lax.fori_loop(np.int32(0), np.int32(self.length), one_move, start)
        heat = heat.max() / (self.dynamics.friction * peak**2 * self.length / 2)

        reached = _Reached(move, *jax.value_and_grad(whitened)(move))
        finite = jnp.isfinite(reached.logdensity + reached.logdensity_grad.sum() + heat)
        heat = jnp.where(finite, heat, jnp.inf)
        kept = heat < _DIVERGENT_HEAT
        reached = reached._replace(logdensity=jnp.where(kept, reached.logdensity, state.logdensity))
        state, value = whitened.land(
            reached._replace(position=jnp.where(kept, move, 0)), kept, _TARGET ** (heat / _HEAT)
        )
        passes = jnp.int32(1 + math.ceil(2 * self.length * self.batch_size / rows))
        return state, StochasticGradientInfo(heat, ~kept, passes, peak, value)

    def _program(self, job: Job) -> None:
        """There is no faster program, but here the data are at hand to be checked."""
        target = job.target(job.data)
        layout, _ = flat_density(target, job.position)
        # Zeros at the start could hide a dependence between rows.
        offset = np.linspace(0.1, 0.2, layout.size, dtype=np.float32)
        position = layout.unflatten(layout.flatten(job.position) + offset)[0]
        index = np.linspace(0, _row_count(job.data) - 1, 7).astype(int)

        def values(position: PyTree, data: PyTree) -> Array:
            parts = index, index[[0, 5, 3, 1]], index[[6, 0, 2, 4]], index[:1]
            return jnp.stack([target.function(position, _some_rows(data, i)) for i in parts])

        try:
            whole, odd, even, first = found = np.asarray(Program(values)(position, job.data), float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{_NEED} On a batch of rows it failed: {error}") from error
        if abs(whole + first - odd - even) > 1e-5 * abs(found).max() + 1e-4:
            raise ValueError(f"{_NEED} Here a row's term changes when other rows are left out.")


@dataclass(frozen=True)
class SGLD(StochasticGradient):
    dynamics = Dynamics(with_momentum=False)


@dataclass(frozen=True)
class SGHMC(StochasticGradient):
    dynamics = Dynamics(with_momentum=True)


def _build(kind: Any, batch_size: int, cycle: int, *options: Any) -> Kernel:
    kernel = kind.of(*options, whole_number("cycle", cycle, 4), target_acceptance=_TARGET)
    return replace(kernel, batch_size=whole_number("batch_size", batch_size))


def sgld(
    *,
    batch_size: int = 128,
    cycle: int = 40,
    step_size: float | None = None,
    inverse_mass: Any = None,
    adapt: bool | Adaptation = True,
) -> Kernel:
    """Stochastic gradient Langevin dynamics (Welling and Teh, 2011), with a control variate.

    A draw costs `cycle` minibatches and one gradient over all rows. A move is
    x + ε² M⁻¹ ĝ + √2 ε M^(−1/2) ξ, where ε falls from `step_size` to zero over the cycle. The other
    options are those of `nuts`.

    >>> kernel = sgld(batch_size=256)
    """
    return _build(SGLD, batch_size, cycle, step_size, inverse_mass, adapt)


def sghmc(
    *,
    batch_size: int = 128,
    cycle: int = 40,
    step_size: float | None = None,
    inverse_mass: Any = None,
    adapt: bool | Adaptation = True,
) -> Kernel:
    """Stochastic gradient Hamiltonian Monte Carlo (Chen et al., 2014), with `sgld`'s options.

    Each cycle starts with a fresh momentum, of which every move loses a tenth to friction.

    >>> kernel = sghmc(batch_size=256)
    """
    return _build(SGHMC, batch_size, cycle, step_size, inverse_mass, adapt)
