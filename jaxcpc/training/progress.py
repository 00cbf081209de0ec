"""The progress bar, and Ctrl-C between two steps."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(show: bool | None, total: int) -> Iterator[Callable[..., None]]:
    """Gives `update(done, text=None)`. By default the bar shows on a terminal or in a notebook.

    Where it is asked for and the output is a file, each new text is printed as a line.
    """
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    live = console.is_terminal or console.is_jupyter
    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*columns, console=console, disable=show is False or not live) as bar:
        task = bar.add_task("compiling", total=total)

        def update(done: int, text: str | None = None) -> None:
            bar.update(task, completed=done, description=text)
            if show and text and not live:
                print(f"{done}/{total} {text}", file=sys.stderr, flush=True)

        yield update


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, so that the loop can save. The second stops at once."""
    asked = threading.Event()
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield asked
        return

    def handle(*_: object) -> None:
        asked.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, handle)
    try:
        yield asked
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
