"""What every method takes and gives."""

import abc
import dataclasses
import math
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxbayes.core.keys import host_generator
from jaxbayes.nn.methods.streaming import Streamed
from jaxbayes.nn.objective import Data
from jaxbayes.nn.preparation import Needs
from jaxbayes.nn.task import Task
from jaxbayes.results.problems import Problem
from jaxbayes.run import identity
from jaxbayes.run.driver import run_kernel
from jaxbayes.target.inputs import whole_number

BATCH_SIZE = 128
_MOST_STORED = 2**26  # numbers in a posterior's default draws: 256 MB in float32
_MEASURED_ROWS = 32  # by which a checkpoint knows its network
_FRACTIONAL = ("step_size", "learning_rate", "temperature", "energy_error", "target_acceptance")


class Solution(NamedTuple):
    task: Task  # the one given, or a narrower one
    positions: np.ndarray  # (chains, draws, coordinates)
    stats: dict[str, Any]
    problems: tuple[Problem, ...] = ()
    center: np.ndarray | None = None  # the position around which predictions are linearised


@dataclasses.dataclass(frozen=True)
class Runner:
    """The driver, with one fit's progress and checkpoint settings."""

    progress: Any
    checkpoint: Any

    def __call__(
        self, key: jax.Array, kernel: Any, starts: Any, task: Task, label: str, **options: Any
    ) -> Any:
        folder = None if self.checkpoint is None else Path(self.checkpoint) / label.lower()
        objective, size = task.objective, task.start.size

        def log_prior(position: jax.Array, data: Data) -> jax.Array:
            return objective.log_prior(position[:size], data)

        def log_likelihood(position: jax.Array, data: Data) -> jax.Array:
            rows = jax.tree.map(lambda leaf: leaf[:_MEASURED_ROWS], data.rows)
            return objective.log_likelihood(position[:size], data, rows)

        run = run_kernel(
            key,
            kernel if task.stream is None else Streamed(kernel, task),
            starts,
            data=task.data,
            progress=self.progress,
            checkpoint=folder,
            label=label,
            settings={
                "likelihood": identity.describe(objective.likelihood),
                "prior": identity.describe([objective.learn_scale, objective.custom_prior]),
                "start of its weights": identity.weights(np.asarray(starts)),
            },
            measures={"prior": log_prior, "network": log_likelihood},
            **options,
        )
        if run.interrupted and not jax.tree.leaves(run.draws)[0].shape[1]:
            raise KeyboardInterrupt
        return run


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC):
    _may_be_zero: ClassVar[tuple[str, ...]] = ("warmup", "optimizer_steps")

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None or name in ("weights", "tune_prior", "curvature"):
                continue
            if name not in _FRACTIONAL:
                whole_number(name, value, 0 if name in self._may_be_zero else 1)
            elif not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, but it is {value!r}.")

    @property
    def _needs(self) -> Needs:
        """A method with a `batch_size` can take its rows a block at a time."""
        return Needs(vars(self)["batch_size"] or BATCH_SIZE if "batch_size" in vars(self) else None)

    @abc.abstractmethod
    def _solve(self, key: jax.Array, task: Task, run: Runner) -> Solution: ...


def affordable(draws: int | None, default: int, task: Task, chains: int = 1) -> int:
    """The user's number of draws, or a default that shrinks for a large network."""
    return draws or max(4, min(default, _MOST_STORED // (chains * task.start.size)))


def normal_draws(key: jax.Array, draws: int, size: int) -> np.ndarray:
    """Standard normal draws in opposite pairs, with exactly unit covariance where there are enough.

    They give a linear model's predictive mean and variance with no sampling error.
    """
    half = host_generator(key).standard_normal((draws // 2, size), np.float32)
    if len(half) >= size:
        half = np.linalg.qr(half)[0] * np.sqrt(draws / 2)
    return np.concatenate([half, -half, np.zeros((draws % 2, size), half.dtype)])


def chain_solution(task: Task, run: Any, stats: dict[str, Any], *problems: Problem) -> Solution:
    if run.interrupted:
        message = (
            f"Sampling was interrupted after {run.draws.shape[1]} draws a chain, so predictions "
            "are rough. With checkpoint=, the same call continues it."
        )
        problems = (*problems, Problem("interrupted", message))
    return Solution(task, run.draws, stats, problems)
