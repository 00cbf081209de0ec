"""What the benchmarks of the models share: fresh processes, clocks and options."""

import argparse
import importlib.util
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.suite.process import peak_memory
from benchmarks.suite.tables import table

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parser(description: str | None, parts: list[str]) -> argparse.ArgumentParser:
    """The options that every slice of the suite takes, and a choice of its parts."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--data", type=Path, help="the folder of data sets (default: simulate)")
    result.add_argument("--quick", action="store_true", help="a small problem")
    result.add_argument("--parts", nargs="+", choices=parts, default=parts)
    return result


def installed(module: str) -> bool:
    if not (found := importlib.util.find_spec(module) is not None):
        print(f"{module} is not installed, so it is skipped. See benchmarks/requirements.txt.\n")
    return found


def _child(function: Callable[..., dict], arguments: tuple) -> dict[str, Any]:
    warnings.filterwarnings("ignore", ".*Raise sweeps")
    return function(*arguments) | {"memory": next(iter(peak_memory().values()))}


def fresh(function: Callable[..., dict], *arguments: Any) -> dict[str, Any]:
    """The result of a call in a new process, with that process's peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_child, function, arguments).result()


class Clock:
    """Wall and CPU seconds, summed over the stretches in which it runs."""

    def __init__(self) -> None:
        self.seconds = self.cpu = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        wall, cpu = time.perf_counter(), time.process_time()
        yield
        self.seconds += time.perf_counter() - wall
        self.cpu += time.process_time() - cpu

    def read(self) -> dict[str, float]:
        return {"seconds": self.seconds, "cpu": self.cpu}


def sweep_cost(fit: Callable[[int], Any]) -> dict[str, float]:
    """CPU seconds of a first call with one sweep, and of each further sweep once compiled.

    The latter is a difference of two runs, so the longer one grows until it dwarfs the set-up.
    """

    def cpu_seconds(sweeps: int) -> float:
        with (clock := Clock()).running():
            fit(sweeps)
        return clock.cpu

    first, short, extra = cpu_seconds(1), cpu_seconds(1), 8
    while (long := cpu_seconds(1 + extra)) < 4 * short:
        extra *= 3
    return {"first": first, "sweep": (long - short) / extra}


def print_growth(unit: str, job: Callable[[int], dict], largest: int) -> None:
    """Cost at a tenth of the largest size, and at the largest."""
    results = {size: fresh(job, size) for size in (largest // 10, largest)}
    rows = [[f"{n:,}", x["first"], x["sweep"], x["memory"]] for n, x in results.items()]
    rows.append(["ratio", *(b / a for a, b in zip(rows[0][1:], rows[1][1:], strict=True))])
    print(table([unit, "set-up, CPU s", "a sweep, CPU s", "peak MB"], rows), end="\n\n")
