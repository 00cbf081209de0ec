"""The process that runs parts, so that an abort or a hang on the device costs only one of them.

Starting a device takes seconds, so one process serves part after part. It is replaced after any
failure, since a fault on a GPU spoils every later call in its process.
"""

import multiprocessing
import os
import pkgutil
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from benchmarks.accelerator.parts import Part, Result, Scope
from benchmarks.suite.process import ENVIRONMENT


class PartFailure(Exception):
    """A part raised an error, ended its process, or ran out of time."""


class Worker:
    """Runs parts in a child process. The parent never starts a back end, which would hold a GPU."""

    def __init__(self) -> None:
        self._process: BaseProcess | None = None

    def run(self, part: Part, size: str, seconds: float) -> Iterator[Result]:
        """The part's results as they come. It is killed after `seconds`."""
        scope = Scope(size, time.monotonic() + seconds)
        process = self._process or self._start()
        try:
            self._connection.send((part, scope))
            while scope.seconds_left() > 0 and self._connection.poll(scope.seconds_left()):
                message = self._connection.recv()
                if message is None:
                    return
                if isinstance(message, PartFailure):
                    reason = str(message)
                    break
                yield message
            else:
                reason = f"stopped after {seconds:.0f} s"
        except (EOFError, ConnectionError):
            process.join(2)
            reason = f"its process died with exit status {process.exitcode}"
        self.close()
        raise PartFailure(reason)

    def _start(self) -> BaseProcess:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        return self._process

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join(2)
            self._connection.close()
            self._process = None


def _serve(connection: Connection) -> None:
    os.environ.update(ENVIRONMENT)  # JAX reads it when the first part imports it.
    while True:
        part, scope = connection.recv()
        try:
            for result in pkgutil.resolve_name(part.function)(scope, *part.arguments):
                connection.send(result)
        except Exception as error:
            traceback.print_exc(limit=-8)
            connection.send(PartFailure(f"{type(error).__name__}: {error!s:.1000}"))
        else:
            connection.send(None)
