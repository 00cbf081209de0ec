"""The host loop over compiled chunks: warm-up, draws, progress, checkpoints and Ctrl-C."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.adaptation import schedule
from jaxbayes.adaptation.schedule import Warmup
from jaxbayes.core.backend import float_dtype
from jaxbayes.core.trees import PyTree, take
from jaxbayes.kernels.program import ChainProgram, Records, join
from jaxbayes.run.checkpoint import Checkpoint
from jaxbayes.run.memory import require_room
from jaxbayes.run.progress import ProgressBar
from jaxbayes.target.precision import check_rounding

_CHUNK_SECONDS = 0.25
_BRIEF_SECONDS = 0.005


class Moment(NamedTuple):
    """All that changes in a run. It is replaced whole, so an interruption finds it consistent."""

    states: PyTree
    warmup: Warmup
    warmup_gradients: int = 0
    rows: int = 0
    goal: int = 0
    discarded: int = 0
    """The steps before warm-up was reopened, if it was."""
    coordinates: Any = None
    """The `Coordinates` that the states are in, unless they are in the user's."""

    def stored(self) -> dict[str, Any]:
        """As plain values. The kernel supplies the structure again when they are restored."""
        warmup = self.warmup._asdict() | {"history": jax.tree.leaves(self.warmup.history)}
        plain = {"states": jax.tree.leaves(self.states), "warmup": warmup}
        return (
            self._asdict() | plain | {"coordinates": self.coordinates and self.coordinates.stored()}
        )

    def restored(self, stored: dict[str, Any], seen: list[PyTree]) -> "Moment":
        """The inverse of `stored`, with the structures of this moment and of what warm-up sees."""
        states = jax.tree.unflatten(jax.tree.structure(self.states), stored["states"])
        history = stored["warmup"]["history"]
        history = jax.tree.unflatten(jax.tree.structure(seen), history) if history else None
        warmup = Warmup(**stored["warmup"] | {"history": history})
        return Moment(**stored)._replace(states=states, warmup=warmup, coordinates=self.coordinates)


Revise = Callable[["Loop", Moment, list[PyTree]], tuple[Moment, list[PyTree]]]


class Loop:
    """One run of some chains."""

    def __init__(
        self,
        program: ChainProgram,
        example: Records,
        seeds: np.ndarray,
        moment: Moment,
        thin: int,
        revisions: Sequence[Revise] = (),
    ) -> None:
        """`example` has the shapes of one draw's record.

        `revisions` may change the moment and what a window of warm-up has seen, before it is tuned.
        """
        self._revisions = revisions
        self._program, self.example, self.seeds = program, example, seeds
        self.moment, self.thin, self.interrupted = moment, thin, False
        self.may_reopen = False
        self._store: PyTree = None
        self._steps_a_chunk, self._rate = 1.0, 0.0
        self._rounding_due = 50.0
        self._reserve(moment.goal)

    @property
    def program(self) -> ChainProgram:
        """In the coordinates of this moment."""
        return self.program_at(self.moment)

    def program_at(self, moment: Moment) -> ChainProgram:
        """For a revision, whose moment may be in other coordinates than the loop's still is."""
        self._program.use(moment.coordinates)
        return self._program

    def _reserve(self, rows: int) -> None:
        chains = len(self.seeds)
        require_room(self.example[:2], chains, rows)
        old = self._store
        self._store = jax.tree.map(
            lambda x: np.empty((chains, rows, *x.shape), x.dtype), self.example[:2]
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
        result = self.program.advance(states, self.seeds, first, rows, apart, **options)
        self._rate = rows * apart / (time.perf_counter() - started)
        if self.program.placement.spans_hosts:  # Clocks differ, and hosts must make the same calls.
            self._steps_a_chunk = 100
        else:
            self._steps_a_chunk = min(self._rate * _CHUNK_SECONDS, 20 * max(self._steps_a_chunk, 1))
        return result

    def _warm(self, bar: ProgressBar) -> None:
        """One window of warm-up, or one chunk if there is nothing to tune."""
        moment, (states, warmup) = self.moment, self.moment[:2]
        observed = bool(jax.tree.leaves(self.example.seen))
        total = None if observed and warmup.automatic and schedule.can_judge(states) else warmup.end
        if observed:
            parts, done, window = [], 0, warmup.window()
            while done < window:
                states, records = self._advance(states, self._step + done, window - done, 1)
                parts.append(records)
                done += jax.tree.leaves(records.seen)[0].shape[1]
                bar.update("warm-up", warmup.elapsed + done, total)
            records = join(parts)
            moment, seen = moment._replace(states=states), records.seen
            for revise in self._revisions:
                moment, seen = revise(self, moment, seen)
            warmup, states = moment.warmup.after(moment.states, seen)
        else:
            steps = int(np.clip(self._steps_a_chunk, 1, warmup.end - warmup.elapsed))
            states, records = self._advance(states, self._step, steps, None)
            warmup = warmup._replace(elapsed=warmup.elapsed + steps)
        bar.update("warm-up", warmup.elapsed, warmup.end if warmup.done else total)
        gradients = moment.warmup_gradients + int(
            np.sum(records.stats.get("gradients", 0), dtype=np.int64)
        )
        self.moment = moment._replace(states=states, warmup=warmup, warmup_gradients=gradients)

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

    def _check_rounding(self) -> None:
        """At steps 50, 100, 200 and so on, since a want of precision also makes a run slow."""
        program, moment, chains = self.program, self.moment, len(self.seeds)
        if self._step < self._rounding_due or (chains == 1 and not moment.rows):
            return
        self._rounding_due = 2 * self._step
        if program.job.logdensity is not None and float_dtype() == np.float32:
            slow = moment.warmup_gradients > 100 * chains * moment.warmup.elapsed
            positions = program.positions(take(moment.states, np.array([0, -1])))
            if check_rounding(program.evaluate, positions, slow or self._divergences > 0):
                self._rounding_due = np.inf

    @property
    def _is_outgrown(self) -> bool:
        states, warmup = self.moment[:2]
        is_first = self.may_reopen and warmup.may_restart and not self.moment.discarded
        return is_first and warmup.is_outgrown_by(states)

    def _reopen(self, bar: ProgressBar) -> None:
        """Discard the draws, and warm up anew from where the chains now are."""
        moment = self.moment
        gradients = np.sum(self.stored()[1].get("gradients", 0), dtype=np.int64)
        self.moment, self._divergences = (
            moment._replace(
                states=schedule.begin(moment.states),
                warmup=Warmup.of(None, len(self.seeds))._replace(restarts=moment.warmup.restarts),
                warmup_gradients=moment.warmup_gradients + int(gradients),
                rows=0,
                discarded=self._step,
            ),
            0,
        )

    @property
    def _step(self) -> int:
        return self.moment.discarded + self.moment.warmup.elapsed + self.moment.rows * self.thin

    def _save(self, checkpoint: Checkpoint) -> None:
        checkpoint.save(
            self._step, self.moment.rows, lambda *span: jax.tree.leaves(self.stored(*span))
        )

    def run(
        self, bar: ProgressBar, checkpoint: Checkpoint | None, next_goal: Callable[["Loop"], int]
    ) -> None:
        """Run to the goal, and on for as long as `next_goal` sets a further one.

        Ctrl-C keeps the draws so far; with none yet, it is passed on after a last checkpoint.
        """
        hosts, first = self.program.placement.spans_hosts, self.moment
        if hosts:
            from jax.experimental import multihost_utils

            message = "Hosts disagree: all must pass the same key and see the same checkpoint."
            multihost_utils.assert_equal((self._step, self.seeds), message)
        self._divergences = int(np.count_nonzero(self.stored()[1].get("diverging", 0)))
        with contextlib.suppress(KeyboardInterrupt), bar:
            self.interrupted = True
            while work := self._next_work(next_goal):
                if checkpoint:
                    checkpoint.claim()
                work(bar)
                self._check_rounding()
                # Saving measures the density, which hosts do together.
                due = checkpoint and (checkpoint.due or work == self._reopen)
                if checkpoint and (multihost_utils.broadcast_one_to_all(due) if hosts else due):
                    self._save(checkpoint)
            self.interrupted = False
        if checkpoint and self.moment is not first:
            self._save(checkpoint)
        if not self.moment.rows:
            raise KeyboardInterrupt

    def _next_work(self, next_goal: Callable[["Loop"], int]) -> Callable[..., None] | None:
        if not self.moment.warmup.done:
            return self._warm
        if self.moment.rows >= self.moment.goal and self._is_outgrown:
            return self._reopen
        if self.moment.rows >= self.moment.goal and (goal := next_goal(self)) > self.moment.rows:
            self.moment = self.moment._replace(goal=goal)
        return self._draw if self.moment.rows < self.moment.goal else None
