"""Many NUTS transitions of one chain, on flat points and from noise that is made beforehand."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Bool, Float, Int

from jaxbayes.adaptation.contract import Adaptation
from jaxbayes.adaptation.tuning import Tuning
from jaxbayes.core.trees import Array, namespace, row, select, set_row, varying_like
from jaxbayes.kernels import trajectory
from jaxbayes.kernels.trajectory import Draw, Noise, Tree, ValueAndGradient

_MAX_DEPTH, _U_TURN, _DIVERGENCE = np.arange(3, dtype=np.int32)
_SCALARS = 6


class NUTSInfo(NamedTuple):
    """What happened in one trajectory."""

    acceptance: Float[Array, ""]
    """The mean over the trajectory of min(1, exp(−energy error))."""
    diverging: Bool[Array, ""]
    """The energy error passed 1,000, which ended the trajectory."""
    gradients: Int[Array, ""]
    """The leapfrog steps, each of which takes one gradient."""
    depth: Int[Array, ""]
    """How often the trajectory was doubled."""
    reached_max_depth: Bool[Array, ""]
    """The trajectory was cut off before it made a U-turn."""
    energy: Float[Array, ""]
    """The Hamiltonian at the draw."""
    step_size: Float[Array, ""]
    """Before this trajectory's jitter."""
    logdensity: Float[Array, ""]
    """At the draw, in the user's coordinates."""


class Transitions(NamedTuple):
    """What is written down of each draw. It all shares a row, which is one write."""

    values: Float[Array, "*steps width"]
    """The point and the gradient; then the log-density, the energy, the summed acceptance, the
    step size, the steps and the ending."""

    @classmethod
    def filled(cls, leading: tuple[int, ...], point: Array, full: Callable[..., Array]) -> Any:
        return cls(full((*leading, 2 * point.shape[-1] + _SCALARS), 1, point.dtype))

    @classmethod
    def of(cls, tree: Tree, tuning: Tuning) -> "Transitions":
        draw, dtype = tree.proposal, tree.acceptance.dtype
        ending = lax.select(tree.stopped, _U_TURN, _MAX_DEPTH)
        ending = lax.select(tree.diverging, _DIVERGENCE, ending)
        scalars = [*draw[2:], tree.acceptance, tuning.step_size, tree.size, ending]
        scalars = [lax.expand_dims(lax.convert_element_type(x, dtype), [0]) for x in scalars]
        return cls(lax.concatenate([draw.point, draw.gradient, *scalars], 0))

    def written(self, index: Array, tree: Tree, tuning: Tuning) -> "Transitions":
        return Transitions(set_row(self.values, index, self.of(tree, tuning).values))

    @property
    def point(self) -> Array:
        return self.values[..., : (self.values.shape[-1] - _SCALARS) // 2]

    @property
    def gradient(self) -> Array:
        return self.values[..., (self.values.shape[-1] - _SCALARS) // 2 : -_SCALARS]

    @property
    def logdensity(self) -> Array:
        """Jacobian included."""
        return self.values[..., -_SCALARS]

    def info(self, log_jacobian: Array) -> NUTSInfo:
        """In NumPy or in JAX."""
        xp, scalars = namespace(self.values), self.values[..., -_SCALARS:]
        value, energy, acceptance, step_size, steps, ending = xp.moveaxis(scalars, -1, 0)
        return NUTSInfo(
            acceptance=acceptance / steps,
            diverging=ending == _DIVERGENCE,
            gradients=steps.astype(np.int32),
            depth=np.frexp(steps)[1] if xp is np else 32 - lax.clz(steps.astype(np.int32)),
            reached_max_depth=ending == _MAX_DEPTH,
            energy=energy.copy(),
            step_size=step_size.copy(),
            logdensity=(value - log_jacobian).astype(value.dtype),
        )


class Chain(NamedTuple):
    """A chain, and the noise for its next transitions. Only its step size adapts on the way."""

    draw: Draw
    tuning: Tuning
    adaptation: Adaptation
    noise: Noise

    def begin(self, draw: Draw, tuning: Tuning, index: Array, checkpoints: Any) -> Tree:
        noise = jax.tree.map(lambda leaf: row(leaf, index), self.noise)
        return trajectory.begin(draw, noise, tuning, checkpoints)

    def adapted(self, tuning: Tuning, tree: Tree) -> Array:
        return self.adaptation.track(tuning, tree.acceptance / tree.size).step_size

    def nested(self, density: ValueAndGradient, first: Array, last: Array) -> tuple[Array, Any]:
        """The step size after transitions `first` to `last`, and their rows."""

        def transition(index: Array, carry: tuple) -> tuple:
            draw, checkpoints, step_size, rows = carry
            now = self.tuning._replace(step_size=step_size)
            tree = trajectory.run(self.begin(draw, now, index, checkpoints), now, density)
            rows = rows.written(index, tree, now)
            return tree.proposal, tree.checkpoints, self.adapted(now, tree), rows

        checkpoints = trajectory.no_checkpoints(self.draw.point, self.tuning)
        rows = Transitions.filled((len(self.noise.seed),), self.draw.point, lax.full)
        start = varying_like((self.draw, checkpoints, self.tuning.step_size, rows), self)
        return lax.fori_loop(first, last, transition, start)[2:]

    def ticking(self, density: ValueAndGradient, first: Array, last: Array) -> tuple[Array, Any]:
        """The same, one gradient at a time, so that under `vmap` no chain waits for another."""

        def tick(carry: tuple) -> tuple:
            tree, ended, step_size, index, rows = carry
            now = self.tuning._replace(step_size=step_size)
            begun = self.begin(tree.proposal, now, index, tree.checkpoints)
            tree, ended = trajectory.tick(select(ended, begun, tree), now, density)
            counts = ended & (index < last)
            step_size = jnp.where(counts, self.adapted(now, tree), step_size)
            return tree, ended, step_size, index + counts, rows.written(index, tree, now)

        checkpoints = trajectory.no_checkpoints(self.draw.point, self.tuning)
        tree = self.begin(self.draw, self.tuning, first, checkpoints)
        # The spare last row takes the writes of a chain that has finished.
        rows = Transitions.filled((len(self.noise.seed) + 1,), self.draw.point, lax.full)
        start = varying_like((tree, np.False_, self.tuning.step_size, first, rows), tree)
        _, _, step_size, _, rows = lax.while_loop(lambda c: _in_any_chain(c[3] < last), tick, start)
        return step_size, rows


@custom_vmap
def _in_any_chain(condition: Bool[Array, "..."]) -> Bool[Array, ""]:
    """Whether it holds anywhere under any `vmap`.

    Given a condition for each chain, `vmap` would make a loop copy every buffer at every turn.
    """
    return condition.any()


_in_any_chain.def_vmap(lambda size, batched, condition: (_in_any_chain(condition), False))
