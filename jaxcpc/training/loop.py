"""The host loop: feed the step, log, validate and save."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcpc.data.batches import Batch, Batches, prefetch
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
    batches: Batches
    validation: list[Batch]
    devices: Devices
    folder: RunFolder | None
    first_ahead: int
    fingerprint: Callable[[TrainState], dict[str, np.ndarray]]
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    waiting: float = 0.0
    warned: bool = False
    interrupted: bool = False

    def run(self, steps: int, checkpoint_every: int | None, progress: bool | None) -> None:
        """Train up to `steps`. After Ctrl-C it saves, and ends with `interrupted` set."""
        first, log_every = int(self.state.step), min(max(steps // 25, 10), 100)
        reader = prefetch(lambda n: self.batches.read(n, self.devices.rows), range(first, steps))
        pending: list[Any] = []
        waited, started, saved = 0.0, time.monotonic(), time.monotonic()
        with (
            contextlib.closing(reader),
            progress_bar(progress if is_first_host() else False, steps) as update,
            deferred_interrupt() as interrupt,
        ):
            for done in range(first + 1, steps + 1):
                before = time.monotonic()
                batch = next(reader)
                waited += time.monotonic() - before
                self.state, metrics = self.step(self.state, *self.devices.split(batch))
                # Wait for the step before this one, so that the device always has work queued.
                jax.block_until_ready(pending[-1:])
                pending.append(metrics)
                if done == first + 1:
                    waited, started = 0.0, time.monotonic()
                update(done)

                due = done == steps or bool(checkpoint_every and done % checkpoint_every == 0)
                alone = jax.process_count() == 1
                if not (due or done % log_every == 0 or (alone and interrupt.is_set())):
                    continue
                update(done, self._log(done, steps, pending))
                pending = []
                stop = self.interrupted = on_any_host(interrupt.is_set())
                late = time.monotonic() - saved > SECONDS_BETWEEN_CHECKPOINTS
                if self.folder and (due or stop or on_any_host(late and not checkpoint_every)):
                    self._check_finite(done, jax.tree.leaves(self.state.params))
                    checkpoints.save(
                        self.folder.checkpoints, self.state, self.fingerprint(self.state)
                    )
                    saved = time.monotonic()
                if stop:
                    break
        self._check_finite(steps, jax.tree.leaves(self.state.params))
        self.waiting = waited / max(time.monotonic() - started, 1e-9)

    def warn_once(self) -> None:
        if not self.warned:
            for problem in find_problems(self.history):
                self.warned = True
                warnings.warn(problem, TrainingWarning, stacklevel=3)

    def _log(self, done: int, steps: int, pending: list[Any]) -> str:
        metrics = jax.device_get(pending)
        for step, each in enumerate(metrics, start=done - len(metrics) + 1):
            self._check_finite(step, [each.loss])
        rows = [log_row(done, "train", metrics, self.first_ahead)]
        if self.validation:
            held_out = [jax.device_get(self.evaluate(self.state, *b)) for b in self.validation]
            rows.append(log_row(done, "validation", held_out, self.first_ahead))
        self.history += rows
        if self.folder:
            self.folder.write_log(self.history)
        self.batches.source.warn_of_damage()
        if done >= max(min(steps // 4, 5_000), 300):
            self.warn_once()
        return "; ".join(
            f"{row['split']} loss {row['loss']:.3f}, accuracy {row['accuracy']:.1%}" for row in rows
        )

    def _check_finite(self, step: int, arrays: list[Any]) -> None:
        if not all(np.isfinite(to_host(array)).all() for array in arrays):
            raise FloatingPointError(
                f"Training turned NaN or infinite at step {step}, and that state was not saved. "
                "Lower learning_rate, keep clip on, and check the scale of the data."
            )
