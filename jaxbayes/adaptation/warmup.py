"""The warm-up schedule: growing windows that learn the metric, then two that set the step size.

Windows start at five steps, since gradients say much about the geometry early. Warm-up finds every
`ContinuousState` inside a kernel's state and tunes each on its own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.adaptation import geometry, tuner
from jaxbayes.adaptation.tuner import History
from jaxbayes.kernels.continuous import ContinuousState
from jaxbayes.target.trees import PyTree

LONGEST_WARMUP = 1000
_HISTORY_BYTES = 2**26
_FINAL_STEPS = 160  # over all chains: enough to know the acceptance rate within 0.02


def _is_tuned(node: Any) -> bool:
    return isinstance(node, ContinuousState) and node.tuning.policy.adapt


def tuned_states(state: PyTree) -> list[ContinuousState]:
    """The parts of a state that warm-up tunes."""
    return [node for node in jax.tree.leaves(state, is_leaf=_is_tuned) if _is_tuned(node)]


def observe(state: PyTree) -> list[History]:
    """What the compiled program records for warm-up after a step."""
    return [tuner.observe(part) for part in tuned_states(state)]


def _replace(state: PyTree, change: Callable[[int, ContinuousState], ContinuousState]) -> PyTree:
    numbers = iter(range(len(tuned_states(state))))
    with np.errstate(all="ignore"):
        return jax.tree.map(
            lambda node: change(next(numbers), node) if _is_tuned(node) else node,
            state,
            is_leaf=_is_tuned,
        )


class Warmup(NamedTuple):
    """Where a warm-up stands. It is immutable, so Ctrl-C never finds it half updated."""

    end: int
    """The step at which warm-up ends. With `automatic`, it comes forward once all has settled."""
    automatic: bool
    chains: int
    elapsed: int = 0
    history: list[History] | None = None
    runaway: int = -1
    """A coordinate whose scale grew without bound, if any."""

    @property
    def done(self) -> bool:
        return self.elapsed >= self.end

    @property
    def _final_steps(self) -> int:
        steps = min(max(20, _FINAL_STEPS // self.chains), 100)
        return steps if self.automatic else min(max(steps, self.end // 10), self.end // 3)

    def window(self) -> int:
        """The length of the next window."""
        left, final = self.end - self.elapsed, self._final_steps
        if left <= final:
            return left if left < final or final < 6 else final // 3
        shortest = max(5, 12 // self.chains)
        steps = min(max(shortest, self.elapsed // 4), 100)
        return steps if left - final >= steps + shortest else left - final

    def after(self, states: PyTree, seen: list[History]) -> tuple["Warmup", PyTree]:
        """Tune `states` with what was `seen` in the window that has just ended."""
        steps = seen[0].logdensity.shape[1]
        elapsed = self.elapsed + steps
        history = _recent(self.history, seen, max(steps, elapsed // 2))
        warmup = self._replace(elapsed=elapsed, history=history)
        if self.elapsed >= self.end - self._final_steps:
            gain = 0.0 if warmup.done else 0.1
            states = _replace(states, lambda i, s: tuner.finish(s, history[i], steps, gain))
            return warmup._trimmed(), states

        verdicts = []

        def learn(number: int, state: ContinuousState) -> ContinuousState:
            state, verdict = tuner.learn(state, history[number], steps, elapsed)
            verdicts.append(verdict)
            return state

        states = _replace(states, learn)
        if _is_tuned(states):  # A lone kernel sees all the parameters, so it can judge the chains.
            warmup, states = warmup._judge(states, verdicts[0])
        if warmup.elapsed >= warmup.end - warmup._final_steps and warmup.runaway < 0:
            gain = 0.0 if warmup.done else 0.25
            states = _replace(states, lambda i, s: tuner.finish(s, history[i], 0, gain))
        return warmup._trimmed(), states

    def _trimmed(self) -> "Warmup":
        return self._replace(history=None) if self.done else self

    def _judge(self, states: ContinuousState, verdict: tuner.Verdict) -> tuple["Warmup", PyTree]:
        assert self.history is not None
        tuning = states.tuning
        if tuning.metric.scale.max() >= 0.99 * geometry.LONGEST:
            # Sampling goes on only to return a fit that says so, and full trees would take long.
            tuning = tuning._replace(gain=0 * tuning.gain, length=np.minimum(tuning.length, 2))
            runaway = int(tuning.metric.scale.max(0).argmax())
            return self._replace(end=self.elapsed, runaway=runaway), states._replace(tuning=tuning)
        if self.automatic and verdict.settled:
            return self._replace(end=self.elapsed + self._final_steps), states
        with np.errstate(all="ignore"):
            stranded = tuner.stranded(self.history[0], verdict.lagging)
        if self.elapsed >= 50 and stranded.any():
            source = np.arange(self.chains)
            source[stranded] = np.resize(np.flatnonzero(~verdict.lagging), stranded.sum())
            return self, jax.tree.map(lambda leaf: leaf[source], states)
        return self, states


def _recent(old: list[History] | None, new: list[History], steps: int) -> list[History]:
    step_bytes = sum(leaf[:, 0].nbytes for leaf in jax.tree.leaves(new))
    steps = min(steps, max(new[0].logdensity.shape[1], _HISTORY_BYTES // step_bytes))
    if old is None:
        return new
    return jax.tree.map(lambda a, b: np.concatenate([a, b], 1)[:, -steps:], old, new)


def begin(states: PyTree, steps: int | None) -> tuple[Warmup, PyTree]:
    """A warm-up of `steps`, or of as many as it takes, and the states made ready for it."""
    chains = len(jax.tree.leaves(states)[0])
    warmup = Warmup(LONGEST_WARMUP if steps is None else steps, steps is None, chains)
    if warmup.done:
        return warmup, states
    return warmup, _replace(states, lambda _, state: tuner.begin(state))


def can_settle(states: PyTree) -> bool:
    """Whether warm-up can tell when to stop: it takes one kernel, with gradients."""
    return _is_tuned(states) and states.gradient is not None
