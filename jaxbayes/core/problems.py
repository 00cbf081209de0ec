"""A doubt about a result: a sentence that is both a warning and an entry in its `problems`."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from pathlib import Path
from typing import ParamSpec, TypeVar

from jaxbayes.core.trees import printable

P = ParamSpec("P")
T = TypeVar("T")
_EARLY: ContextVar[list["Problem"]] = ContextVar("early_problems")


class SamplingWarning(UserWarning):
    """A result may be wrong. The same text is in its `problems`."""


class Problem(str):
    """A sentence about what went wrong and what to do. `kind` names it for programs."""

    kind: str

    def __new__(cls, kind: str, message: str) -> "Problem":
        problem = super().__new__(cls, printable(message))
        problem.kind = kind
        return problem

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.kind, str(self)


def warn(problems: Iterable[str]) -> None:
    """Warn once for each problem, at the line of the user's code that made the call."""
    package, frame = f"{Path(__file__).parents[1]}{os.sep}", inspect.currentframe()
    depth = level = 1
    while frame is not None:
        depth += 1
        level = depth if frame.f_code.co_filename.startswith(package) else level
        frame = frame.f_back
    for problem in problems:
        warnings.warn(str(problem), SamplingWarning, stacklevel=level)


def warn_early(problem: Problem) -> None:
    """Warn now, before a long run, of a problem that the result is to list as well."""
    if problem not in (found := _EARLY.get([])):
        found.append(problem)
        warn([problem])


def lists_early_problems(entry_point: Callable[P, T]) -> Callable[P, T]:
    """Put whatever `warn_early` says during a call at the head of its result's `problems`."""

    @functools.wraps(entry_point)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        token = _EARLY.set(found := _EARLY.get([]))
        try:
            result = entry_point(*args, **kwargs)
        finally:
            _EARLY.reset(token)
        if found:
            listed = getattr(result, "problems", [])
            listed[:0] = [problem for problem in found if problem not in listed]
        return result

    return call
