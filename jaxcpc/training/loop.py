"""The host loop: feed the step, log, validate and save."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any

import jax
import numpy as np

from jaxcpc.data.batches import Batch
from jaxcpc.training import checkpoints
from jaxcpc.training.devices import Devices, is_first_host, on_any_host, to_host
from jaxcpc.training.folder import RunFolder
from jaxcpc.training.progress import deferred_interrupt, progress_bar
from jaxcpc.training.run import TrainingWarning, find_problems, log_row
from jaxcpc.training.step import TrainState

SECONDS_BETWEEN_CHECKPOINTS = 30


@dataclasses.dataclass
class Loop:
    state: TrainState
    step: Callable
    evaluate: Callable
    validation: list[Batch]
    devices: Devices
    folder: RunFolder | None
    first_ahead: int
    fingerprint: Callable[[TrainState], dict[str, np.ndarray]]
    report: Callable[["Loop", list[dict[str, Any]]], bool]
    """Is given each new pair of rows of the log, and returns whether to stop."""
    keep_best: bool
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    waiting: float = 0.0
    warned: bool = False
    interrupted: bool = False
    stopped: bool = False
    _best: TrainState | None = None
    """The state with the lowest validation loss, until the next checkpoint saves it."""

    def run(
        self,
        batches: Generator[Batch, None, None],
        steps: int,
        checkpoint_every: int | None,
        progress: bool | None,
    ) -> None:
        """Train up to `steps`, or until the batches end. After Ctrl-C it saves, and ends."""
        first, log_every = int(self.state.step), min(max(steps // 25, 10), 100)
        pending: list[Any] = []
        done, saved = first, time.monotonic()
        with (
            contextlib.closing(batches),
            progress_bar(progress if is_first_host() else False, steps) as update,
            deferred_interrupt() as interrupt,
        ):
            for done, batch in enumerate(self._timed(batches), start=first + 1):
                self.state, metrics = self.step(self.state, *self.devices.split(batch))
                # Wait for the step before this one, so that the device always has work queued.
                jax.block_until_ready(pending[-1:])
                pending.append(metrics)
                update(done)

                due = bool(checkpoint_every and done % checkpoint_every == 0)
                alone = jax.process_count() == 1
                if not (due or done % log_every == 0 or (alone and interrupt.is_set())):
                    continue
                update(done, self._log(done, steps, pending))
                self.interrupted = on_any_host(interrupt.is_set())
                if self.interrupted or self.stopped:
                    break
                late = time.monotonic() - saved > SECONDS_BETWEEN_CHECKPOINTS
                if due or on_any_host(late and not checkpoint_every):
                    self._save(done)
                    saved = time.monotonic()
            if pending:
                update(done, self._log(done, steps, pending))
            if done > first:
                self._save(done)
            self.interrupted = on_any_host(interrupt.is_set())

    def warn_once(self) -> None:
        if not self.warned:
            for problem in find_problems(self.history):
                self.warned = True
                warnings.warn(problem, TrainingWarning, stacklevel=3)

    def _timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The batches. The wait for the first, and its step's compilation, are not counted."""
        waited, started, before = 0.0, 0.0, 0.0
        for batch in batches:
            if started:
                waited += time.monotonic() - before
                self.waiting = waited / max(time.monotonic() - started, 1e-9)
            yield batch
            before = time.monotonic()
            started = started or before

    def _log(self, done: int, steps: int, pending: list[Any]) -> str:
        metrics = jax.device_get(pending)
        pending.clear()
        for step, each in enumerate(metrics, start=done - len(metrics) + 1):
            self._check_finite(step, [each.loss])
        rows = [log_row(done, "train", metrics, self.first_ahead)]
        if self.validation:
            held_out = [jax.device_get(self.evaluate(self.state, *b)) for b in self.validation]
            rows.append(log_row(done, "validation", held_out, self.first_ahead))
            if self.keep_best and rows[-1]["loss"] < self._best_loss():
                self._best = self.devices.replicate(self.state)
        self.history += rows
        if self.folder:
            self.folder.write_log(self.history)
        self.stopped = on_any_host(self.report(self, rows))
        if done >= max(min(steps // 4, 5_000), 300):
            self.warn_once()
        return "; ".join(
            f"{row['split']} loss {row['loss']:.3f}, accuracy {row['accuracy']:.1%}" for row in rows
        )

    def _best_loss(self) -> float:
        assert self.folder
        kept = [int(self._best.step)] if self._best else checkpoints.saved_steps(self.folder.best)
        rows = [row for row in self.history if row["split"] == "validation" and row["step"] in kept]
        return rows[-1]["loss"] if rows else np.inf

    def _save(self, done: int) -> None:
        self._check_finite(done, jax.tree.leaves(self.state.params))
        if self.folder is None or done in checkpoints.saved_steps(self.folder.checkpoints):
            return
        checkpoints.save(self.folder.checkpoints, self.state, self.fingerprint(self.state))
        if self._best:
            checkpoints.save(self.folder.best, self._best, self.fingerprint(self._best), keep=1)
            self._best = None

    def _check_finite(self, step: int, arrays: list[Any]) -> None:
        if not all(np.isfinite(to_host(array)).all() for array in arrays):
            raise FloatingPointError(
                f"Training turned NaN or infinite at step {step}, and that state was not saved. "
                "Lower learning_rate, keep clip on, and check the scale of the data."
            )
