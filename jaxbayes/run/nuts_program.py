"""The compiled program for NUTS on its own, which is kept as small as it can be.

It works on flat points only. Random numbers come from NumPy in blocks, and positions and
statistics are unpacked on the host, so that neither is compiled. A block of noise depends only on
the chain's seed and the block's number, so the draws do not depend on how a run is cut into chunks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.adaptation.tuner import History
from jaxbayes.kernels import trajectory
from jaxbayes.kernels.continuous import ContinuousState, Tuning
from jaxbayes.kernels.trajectory import Draw, Noise, Tree
from jaxbayes.run.memory import Keeper
from jaxbayes.run.native import Program
from jaxbayes.run.placement import Placement, chain_of, to_host
from jaxbayes.run.stepping import Records, buffer_bytes, join, take_metric
from jaxbayes.target import Layout
from jaxbayes.target.trees import Array, PyTree, row, select, set_row


class _Rows(NamedTuple):
    """What is written down of each draw."""

    point: Array
    gradient: Array
    scalars: Array
    """The log-density, the energy, the summed acceptance, the step size, the steps, the ending."""

    @classmethod
    def filled(cls, leading: tuple[int, ...], point: Array, full: Callable[..., Array]) -> "_Rows":
        size = point.shape[-1]
        return cls(*(full((*leading, width), 1, point.dtype) for width in (size, size, 6)))

    def written(self, index: Array, tree: Tree, tuning: Tuning) -> "_Rows":
        draw, dtype = tree.chosen, tree.acceptance.dtype
        ending = lax.select(tree.turned | tree.failed, np.int32(1), np.int32(0))
        ending = lax.select(tree.diverging, np.int32(2), ending)
        scalars = [*draw[2:], tree.acceptance, tuning.step_size, tree.size, ending]
        scalars = [lax.expand_dims(lax.convert_element_type(x, dtype), [0]) for x in scalars]
        new = (draw.point, draw.gradient, lax.concatenate(scalars, 0))
        return _Rows(*(set_row(rows, index, value) for rows, value in zip(self, new, strict=True)))


def _at(tree: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda leaf: row(leaf, index), tree)


class _Ticking(NamedTuple):
    tree: Tree
    step_size: Array
    row: Array
    fresh: Array
    """The last tree has ended, and the next tick begins a new one."""


class NutsProgram:
    """Runs chains of NUTS. States have no `position`; `value_and_gradient` takes (data, point)."""

    def __init__(
        self,
        value_and_gradient: Callable[[PyTree, Array], tuple[Array, Array]],
        layout: Layout,
        keep: Callable[[PyTree], PyTree] | None,
        placement: Placement,
    ) -> None:
        self._value_and_gradient, self._layout, self.placement = (
            value_and_gradient,
            layout,
            placement,
        )
        self._keep = keep and Keeper(keep)
        room = buffer_bytes(placement.chains)
        self.capacity = int(np.clip(room // (4 * (3 * layout.size + 6)), 4, 512))
        self._program: Any = None

    def chunk(self, shared: PyTree, own: PyTree) -> tuple[Array, _Rows]:
        """One chain's program: draws `first` to `last` of a block of noise."""
        (data, _, first, last), (draw, tuning, noise) = shared, own

        def transition(index: Array, carry: tuple) -> tuple:
            draw, starts, step_size, rows = carry
            now = tuning._replace(step_size=step_size)
            tree = trajectory.begin(draw, _at(noise, index), now, starts)
            tree = trajectory.run(tree, now, lambda point: self._value_and_gradient(data, point))
            step_size = now.after(tree.acceptance / tree.size).step_size
            return tree.chosen, tree.starts, step_size, rows.written(index, tree, now)

        starts = trajectory.no_starts(draw.point, tuning)
        rows = _Rows.filled((self.capacity,), draw.point, lax.full)
        return lax.fori_loop(first, last, transition, (draw, starts, tuning.step_size, rows))[2:]

    def ticks(self, shared: PyTree, own: PyTree) -> tuple[Array, _Rows]:
        """The same for many chains, each of which writes its draw whenever its own tree ends."""
        (data, metric, first, last), (draws, tunings, noises) = shared, own

        def whole(tuning: Tuning) -> Tuning:
            return tuning if metric is None else tuning._replace(metric=metric)

        def start(draw: Draw, tuning: Tuning, noise: Noise) -> tuple[_Ticking, _Rows]:
            starts = trajectory.no_starts(draw.point, tuning)
            tree = trajectory.begin(draw, _at(noise, first), whole(tuning), starts)
            # The spare last row takes the writes of a chain that has finished.
            rows = _Rows.filled((self.capacity + 1,), draw.point, lax.full)
            return _Ticking(tree, tuning.step_size, first, np.False_), rows

        def tick(chain: _Ticking, rows: _Rows, tuning: Tuning, noise: Noise) -> PyTree:
            now, tree = whole(tuning)._replace(step_size=chain.step_size), chain.tree
            begun = trajectory.begin(tree.chosen, _at(noise, chain.row), now, tree.starts)
            tree, ended = trajectory.tick(
                select(chain.fresh, begun, tree),
                now,
                lambda point: self._value_and_gradient(data, point),
            )
            counts = ended & (chain.row < last)
            adapted = now.after(tree.acceptance / tree.size).step_size
            moved = _Ticking(
                tree, jnp.where(counts, adapted, now.step_size), chain.row + counts, ended
            )
            return moved, rows.written(chain.row, tree, now)

        chains, buffers = lax.while_loop(
            lambda carry: (carry[0].row < last).any(),
            lambda carry: jax.vmap(tick)(*carry, tunings, noises),
            jax.vmap(start)(draws, tunings, noises),
        )
        return chains.step_size, buffers

    def _noise(self, seeds: np.ndarray, block: int, rows: int, dtype: np.dtype) -> Noise:
        """A block's noise, of which only the first `rows` rows are filled in."""
        momentum = np.zeros((len(seeds), self.capacity, self._layout.size), dtype)
        words = np.empty((len(seeds), self.capacity, 2), np.uint32)
        for chain, seed in enumerate(seeds):
            generator = np.random.Generator(np.random.SFC64([*seed.tolist(), block]))
            words[chain] = generator.integers(2**32, size=words.shape[1:], dtype=np.uint32)
            generator.standard_normal(dtype=dtype, out=momentum[chain, :rows])
        return Noise(momentum, words)

    def _arguments(
        self, data: PyTree, states: ContinuousState, noise: Noise, first: int, last: int
    ) -> tuple[PyTree, PyTree]:
        """What the chains share, and what each has of its own."""
        metric, states = take_metric(states)
        draw = Draw(states.point, states.gradient, states.logdensity, states.logdensity)
        return (data, metric, *np.array([first, last], np.int32)), (draw, states.tuning, noise)

    def lower(self, data: PyTree, states: ContinuousState) -> Program:
        """The program, which is traced only the first time."""
        if self._program is None:
            noise = self._noise(np.zeros((len(states.point), 2), int), 0, 0, states.point.dtype)
            function = self.ticks if self.placement.batched else self.chunk
            arguments = self._arguments(data, states, noise, 0, 0)
            self._program = self.placement.lower(function, *arguments)
        return self._program

    def example(self, data: PyTree, states: ContinuousState) -> Records:
        """The shapes of one draw's record."""
        rows = _Rows.filled((len(states.point), 1), states.point, np.full)
        return chain_of(chain_of(self._records(rows, 0, 1, warming=False), 0), 0)

    def advance(
        self,
        data: PyTree,
        states: Any,
        seeds: np.ndarray,
        first: int,
        rows: int,
        thin: int,
        *,
        brief: bool,
        warming: bool,
    ) -> tuple[ContinuousState, Records]:
        """Take `rows` draws, `thin` steps apart, from step `first` on."""
        step, end, parts = first, first + rows * thin, []
        while step < end:
            block, low = divmod(step, self.capacity)
            high = min(self.capacity, low + end - step)
            noise = self._noise(seeds, block, high, states.point.dtype)
            arguments = self._arguments(data, states, noise, low, high)
            step_size, buffers = to_host(
                self.placement.call(self._program, *arguments, brief=brief)
            )
            written = _Rows(*(buffer[:, low:high] for buffer in buffers))
            states = states._replace(
                point=written.point[:, -1].copy(),
                gradient=written.gradient[:, -1].copy(),
                logdensity=written.scalars[:, -1, 0].copy(),
                tuning=states.tuning._replace(step_size=step_size),
            )
            parts.append(self._records(written, (first - step - 1) % thin, thin, warming))
            step += high - low
        records = join(parts)
        return states, records._replace(stats=_thinned(records.stats, thin))

    def _records(self, rows: _Rows, skipped: int, thin: int, warming: bool) -> Records:
        value, energy, acceptance, step_size, steps, ending = np.moveaxis(rows.scalars, 2, 0)
        with np.errstate(all="ignore"):
            kept = rows.point[:, skipped::thin].astype(float, copy=False)
            position, log_jacobian = self._layout.unflatten(kept)
            position = jax.tree.map(lambda leaf: leaf.astype(value.dtype, copy=False), position)
        logdensity = value.copy()
        logdensity[:, skipped::thin] -= log_jacobian
        stats = {
            "acceptance": acceptance / steps,
            "diverging": ending >= 2,
            "gradients": steps.astype(np.int32),
            "depth": np.frexp(steps)[1].astype(np.int32),
            "reached_max_depth": ending == 0,
            "energy": energy.copy(),
            "step_size": step_size.copy(),
            "logdensity": logdensity,
        }
        if warming:
            seen = History(rows.point, rows.gradient, value, step_size)
            return Records(None, stats, [seen])
        return Records(self._keep(position) if self._keep else position, stats, [])


def _thinned(stats: dict[str, np.ndarray], thin: int) -> dict[str, np.ndarray]:
    """Each draw's statistics, where divergences and gradients count for the steps skipped too."""
    grouped = {name: value.reshape(len(value), -1, thin) for name, value in stats.items()}
    thinned: dict[str, Any] = {name: value[..., -1] for name, value in grouped.items()}
    thinned |= {name: grouped[name].any(-1) for name in ("diverging", "reached_max_depth")}
    return thinned | {"gradients": grouped["gradients"].sum(-1, dtype=np.int32)}
