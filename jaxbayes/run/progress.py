"""A progress bar on standard error, which appears only once a run has lasted a moment."""

import sys
import time
from typing import Any


class ProgressBar:
    """`show=None` shows the bar on a terminal or in a notebook."""

    def __init__(self, label: str, show: bool | None) -> None:
        interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._label, self._show = label, interactive if show is None else show
        self._due = time.monotonic() + (0.0 if show else 0.3)
        self._bar: Any = None
        self._tasks: dict[str, Any] = {}

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def update(self, phase: str, done: int, total: int | None, note: str = "") -> None:
        """Report how far a phase has come. A `total` of None is not known yet."""
        if not self._show or time.monotonic() < self._due:
            return
        if self._bar is None:
            from rich import console, progress

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                progress.TextColumn("{task.fields[note]}", markup=False),
                console=console.Console(stderr=True),
                redirect_stdout=False,
            )
            self._bar.start()
        if phase not in self._tasks:
            self._tasks[phase] = self._bar.add_task(f"{self._label} {phase}", total=total, note="")
        self._bar.update(self._tasks[phase], completed=done, total=total, note=note)
