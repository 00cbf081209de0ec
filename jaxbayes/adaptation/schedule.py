"""The warm-up schedule: growing windows that update the tuning, then two that close it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.adaptation.contract import Assessment, Window, map_tuned, retuned, tuned_parts
from jaxbayes.core.trees import PyTree, count_of, size_of, take

LONGEST_WARMUP = 1000
HISTORY_BYTES = 2**26
"""The most that is kept of recent steps, unless a single window is larger."""
_SHORTEST_WINDOW = 5  # gradients say much about the geometry early
_LEAST_WINDOW_ROWS = 12  # over all chains
_LONGEST_WINDOW = 100
_GROWTH = 4  # a window is this many times shorter than all before it
_CLOSING_ROWS = 160  # over all chains: enough to know the acceptance rate within 0.02
_SHORTEST_CLOSING = 20


class Warmup(NamedTuple):
    """Where a warm-up stands. It is immutable, so Ctrl-C never finds it half updated."""

    end: int
    """The step at which warm-up ends. With `automatic`, it comes forward once all has settled."""
    automatic: bool
    chains: int
    elapsed: int = 0
    history: list[PyTree] | None = None
    """What each tuned part observed in the later half of warm-up so far."""
    runaway: int = -1
    """A coordinate whose scale grew without bound, if any."""
    may_restart: bool = True
    restarts: Sequence[Sequence[Any]] = ()
    """The step, the chain, its source and its deficit."""
    searched: bool = False
    """For modes that the chains have missed."""
    unsettled_until: int = 0
    """A chain that the search has moved must first take some steps."""
    lagging: bool = False
    """As last assessed; likewise `ceiling`."""
    ceiling: float = math.inf
    missed: Sequence[Any] | None = None
    """A mode that held no chain: its position, ravelled, and by how many nats it is heavier."""

    @classmethod
    def of(cls, steps: int | None, chains: int) -> "Warmup":
        """A warm-up of `steps`, or of as many as it takes."""
        return cls(LONGEST_WARMUP if steps is None else steps, steps is None, chains)

    @property
    def done(self) -> bool:
        return self.elapsed >= self.end

    @property
    def closing(self) -> bool:
        """Whether the updates are over."""
        return self.elapsed >= self.end - self._closing_steps

    @property
    def _closing_steps(self) -> int:
        steps = min(max(_SHORTEST_CLOSING, _CLOSING_ROWS // self.chains), _LONGEST_WINDOW)
        return steps if self.automatic else min(max(steps, self.end // 10), self.end // 3)

    def window(self) -> int:
        """The length of the next window."""
        left, closing = self.end - self.elapsed, self._closing_steps
        if left <= closing:
            return left if left < closing or closing < 6 else closing // 3
        shortest = max(_SHORTEST_WINDOW, _LEAST_WINDOW_ROWS // self.chains)
        steps = min(max(shortest, self.elapsed // _GROWTH), _LONGEST_WINDOW)
        return steps if left - closing >= steps + shortest else left - closing

    def remembered(self, steps: int, step_bytes: int) -> int:
        """How many recent steps the history holds, just after a window of `steps`."""
        return max(steps, min(self.elapsed // 2, HISTORY_BYTES // step_bytes))

    def joined(self, seen: list[PyTree]) -> list[PyTree]:
        """The history once the window in which this was `seen` has been added."""
        if self.history is None:
            return seen
        steps = jax.tree.leaves(seen)[0].shape[1]
        after = self._replace(elapsed=self.elapsed + steps)
        length = after.remembered(steps, size_of(seen) // steps)
        return jax.tree.map(
            lambda old, new: np.concatenate([old, new], 1)[:, -length:], self.history, seen
        )

    @np.errstate(all="ignore")
    def after(self, states: PyTree, seen: list[PyTree]) -> tuple["Warmup", PyTree]:
        """On the host, tune `states` with what was `seen` in the window that has just ended."""
        steps = jax.tree.leaves(seen)[0].shape[1]
        warmup = self._replace(elapsed=self.elapsed + steps)
        history = self.joined(seen)
        recorded = np.ones(jax.tree.leaves(history)[0].shape[1], bool)
        window = Window(history, recorded, steps, warmup.elapsed, self.end - warmup.elapsed)
        if not self.closing:
            before, states = tuned_parts(states), update(states, window)
            warmup, states = warmup._assessed(states, before, window)
            window = window._replace(steps=0, remaining=warmup.end - warmup.elapsed)
        if warmup.closing and warmup.runaway < 0:
            states = finish(states, window)
        return warmup._replace(history=None if warmup.done else history), states

    def _assessed(
        self, states: PyTree, before: list[Any], window: Window
    ) -> tuple["Warmup", PyTree]:
        """Only a part that sees all the parameters can judge the chains."""
        if not can_judge(states):
            return self, states
        found, whole = [], Assessment()
        for part, old, seen in zip(tuned_parts(states), before, window.seen, strict=True):
            if seen is not None:
                found.append(part.adaptation.assess(part, old.tuning, window._replace(seen=seen)))
                whole = found[-1] if _sees_all(part, states) and not whole.settled else whole
        if whole.runaway >= 0:
            return self._replace(end=self.elapsed, runaway=whole.runaway), states
        warmup = self._replace(lagging=whole.lagging, ceiling=whole.ceiling)
        settled = whole.settled and all(each.settled for each in found)
        if self.automatic and settled and self.elapsed >= self.unsettled_until:
            return warmup._replace(end=self.elapsed + self._closing_steps), states
        if whole.sources is None or not self.may_restart:
            return warmup, states
        deficits = np.full(self.chains, np.nan) if whole.deficits is None else whole.deficits
        restarts = [
            [self.elapsed, chain, int(source), float(deficits[chain])]
            for chain, source in enumerate(whole.sources)
            if source != chain
        ]
        return warmup._replace(restarts=[*self.restarts, *restarts]), take(states, whole.sources)

    def is_outgrown_by(self, states: PyTree) -> bool:
        """Whether a chain has since climbed far above the level at which warm-up chose to end."""
        reached = (part.logdensity.max() for part in tuned_parts(states) if _sees_all(part, states))
        return self.automatic and self.ceiling < math.inf and next(reached) > self.ceiling


def _sees_all(part: Any, states: PyTree) -> bool:
    return size_of(part.position) == size_of(states.position)


def can_judge(states: PyTree) -> bool:
    """Whether warm-up may end early, as it cannot where each kernel has only a block."""
    return any(_sees_all(part, states) for part in tuned_parts(states))


def begin(states: PyTree) -> PyTree:
    """The states of all chains, made ready for warm-up."""

    def ready(part: Any) -> Any:
        tuning = part.adaptation.init(part)
        if any(np.shape(leaf)[:1] != (count_of(part),) for leaf in jax.tree.leaves(tuning)):
            raise ValueError(
                f"{type(part.adaptation).__name__}.init must return a value for each of the "
                f"{count_of(part)} chains, but its shapes are {jax.tree.map(np.shape, tuning)}."
            )
        host = isinstance(jax.tree.leaves(part)[0], np.ndarray)
        return part._replace(tuning=jax.tree.map(np.asarray, tuning) if host else tuning)

    with np.errstate(all="ignore"):
        return map_tuned(ready, states)


def update(states: PyTree, window: Window) -> PyTree:
    """Update every tuned part. `window.seen` has an item for each."""

    def one(part: Any, seen: PyTree) -> Any:
        return retuned(part, part.adaptation.update(part, window._replace(seen=seen)))

    return map_tuned(one, states, window.seen)


def finish(states: PyTree, window: Window) -> PyTree:
    """Likewise, once the updates are over."""

    def one(part: Any, seen: PyTree) -> Any:
        return retuned(part, part.adaptation.finish(part, window._replace(seen=seen)))

    return map_tuned(one, states, window.seen)
