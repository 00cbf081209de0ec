"""The host loop over compiled chunks: warm-up, draws, progress, checkpoints and Ctrl-C."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.adaptation import warmup as adaptation
from jaxbayes.adaptation.warmup import Warmup
from jaxbayes.run.checkpoint import Checkpoint
from jaxbayes.run.memory import require_room
from jaxbayes.run.nuts_program import NutsProgram
from jaxbayes.run.progress import ProgressBar
from jaxbayes.run.stepping import Records, Stepper, join
from jaxbayes.target.trees import PyTree

_CHUNK_SECONDS = 0.25
_BRIEF_SECONDS = 0.005


class Moment(NamedTuple):
    """All that changes in a run. It is replaced whole, so an interruption finds it consistent."""

    states: PyTree
    warmup: Warmup
    warmup_gradients: int = 0
    rows: int = 0
    goal: int = 0

    def stored(self) -> dict[str, Any]:
        """As plain values. The kernel supplies the structure again when they are restored."""
        warmup = self.warmup._asdict() | {"history": jax.tree.leaves(self.warmup.history)}
        return self._asdict() | {"states": jax.tree.leaves(self.states), "warmup": warmup}

    def restored(self, stored: dict[str, Any]) -> "Moment":
        """The inverse of `stored`, with this moment's structure."""
        states = jax.tree.unflatten(jax.tree.structure(self.states), stored["states"])
        history = stored["warmup"]["history"] or None
        if history:
            history = jax.tree.unflatten(jax.tree.structure(adaptation.observe(states)), history)
        warmup = Warmup(**stored["warmup"] | {"history": history})
        return Moment(**stored)._replace(states=states, warmup=warmup)


class Loop:
    """One run of some chains."""

    def __init__(
        self,
        program: Stepper | NutsProgram,
        data: PyTree,
        seeds: np.ndarray,
        moment: Moment,
        thin: int,
    ) -> None:
        self.program, self.data, self.seeds, self.moment, self.thin = (
            program,
            data,
            seeds,
            moment,
            thin,
        )
        self.interrupted = False
        self._example = program.example(data, moment.states)[:2]
        self._store: PyTree = None
        self._steps_a_chunk, self._rate = 1.0, 0.0
        self._reserve(moment.goal)

    def _reserve(self, rows: int) -> None:
        chains = len(self.seeds)
        require_room(self._example, chains, rows)
        old = self._store
        self._store = jax.tree.map(
            lambda x: np.empty((chains, rows, *x.shape), x.dtype), self._example
        )
        if old is not None:
            self.put(0, jax.tree.leaves(old)[0].shape[1], jax.tree.leaves(old))

    def put(self, first: int, end: int, leaves: list[np.ndarray]) -> None:
        """Store draws `first` to `end`, given as the leaves of (kept, stats)."""
        if end > jax.tree.leaves(self._store)[0].shape[1]:
            self._reserve(max(end, self.moment.goal))
        for store, leaf in zip(jax.tree.leaves(self._store), leaves, strict=True):
            store[:, first:end] = leaf

    def stored(
        self, first: int = 0, end: int | None = None
    ) -> tuple[PyTree, dict[str, np.ndarray]]:
        """Views of the draws and their statistics."""
        end = self.moment.rows if end is None else end
        return jax.tree.map(lambda leaf: leaf[:, first:end], self._store)

    def _advance(
        self, states: PyTree, first: int, most: int, thin: int | None
    ) -> tuple[PyTree, Records]:
        """Up to `most` draws, as many as fit in a chunk's time.

        With `thin=None` it takes steps, and records only the last.
        """
        count = int(np.clip(self._steps_a_chunk // (thin or 1), 1, most))
        rows, apart = (count, thin) if thin else (1, count)
        started = time.perf_counter()
        brief = rows * apart < self._rate * _BRIEF_SECONDS
        options = {"brief": brief, "warming": not self.moment.warmup.done}
        result = self.program.advance(self.data, states, self.seeds, first, rows, apart, **options)
        self._rate = rows * apart / (time.perf_counter() - started)
        if self.program.placement.spans_hosts:  # Clocks differ, and hosts must make the same calls.
            self._steps_a_chunk = 100
        else:
            self._steps_a_chunk = min(self._rate * _CHUNK_SECONDS, 20 * max(self._steps_a_chunk, 1))
        return result

    def _warm(self, bar: ProgressBar) -> None:
        """One window of warm-up, or one chunk if there is nothing to tune."""
        states, warmup, gradients = self.moment[:3]
        total = None if warmup.automatic and adaptation.can_settle(states) else warmup.end
        if adaptation.tuned_states(states):
            parts, done, window = [], 0, warmup.window()
            while done < window:
                states, records = self._advance(states, warmup.elapsed + done, window - done, 1)
                parts.append(records)
                done += records.seen[0].logdensity.shape[1]
                bar.update("warm-up", warmup.elapsed + done, total)
            records = join(parts)
            warmup, states = warmup.after(states, records.seen)
        else:
            steps = int(np.clip(self._steps_a_chunk, 1, warmup.end - warmup.elapsed))
            states, records = self._advance(states, warmup.elapsed, steps, None)
            warmup = warmup._replace(elapsed=warmup.elapsed + steps)
        bar.update("warm-up", warmup.elapsed, warmup.end if warmup.done else total)
        gradients += int(np.sum(records.stats.get("gradients", 0), dtype=np.int64))
        self.moment = self.moment._replace(states=states, warmup=warmup, warmup_gradients=gradients)

    def _draw(self, bar: ProgressBar) -> None:
        moment = self.moment
        most = min(moment.goal - moment.rows, 4 * self.program.capacity)
        states, records = self._advance(moment.states, self._step, most, self.thin)
        leaves = jax.tree.leaves(records[:2])
        rows = moment.rows + leaves[0].shape[1]
        self.put(moment.rows, rows, leaves)
        self.moment = moment._replace(states=states, rows=rows)
        self._divergences += int(np.count_nonzero(records.stats.get("diverging", 0)))
        bar.update(
            "draws", rows, moment.goal, f"{self._divergences} diverged" * bool(self._divergences)
        )

    @property
    def _step(self) -> int:
        return self.moment.warmup.elapsed + self.moment.rows * self.thin

    def _save(self, checkpoint: Checkpoint) -> None:
        checkpoint.save(
            self._step,
            self.moment.stored(),
            self.moment.rows,
            lambda first, end: jax.tree.leaves(self.stored(first, end)),
        )

    def resume(self, checkpoint: Checkpoint | None) -> None:
        """Go to where the checkpoint stands, if it holds anything."""
        if checkpoint and (stored := checkpoint.restore(self.put)):
            self.moment = self.moment.restored(stored)
        if self.program.placement.spans_hosts:
            from jax.experimental import multihost_utils

            message = "Hosts disagree: all must pass the same key and see the same checkpoint."
            multihost_utils.assert_equal((self._step, self.seeds), message)

    def run(
        self,
        bar: ProgressBar,
        checkpoint: Checkpoint | None = None,
        next_goal: Callable[["Loop"], int] = lambda loop: 0,
    ) -> None:
        """Run to the goal, and on for as long as `next_goal` sets a further one.

        Ctrl-C keeps the draws so far; with none yet, it is passed on after a last checkpoint.
        """
        self._divergences = int(np.count_nonzero(self.stored()[1].get("diverging", 0)))
        try:
            with bar:
                while True:
                    if not self.moment.warmup.done:
                        self._warm(bar)
                    elif self.moment.rows < self.moment.goal:
                        self._draw(bar)
                    elif (goal := next_goal(self)) > self.moment.rows:
                        self.moment = self.moment._replace(goal=goal)
                    else:
                        break
                    if checkpoint and checkpoint.due:
                        self._save(checkpoint)
        except KeyboardInterrupt:
            self.interrupted = True
        if checkpoint:
            self._save(checkpoint)
        if not self.moment.rows:
            raise KeyboardInterrupt
