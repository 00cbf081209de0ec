"""Run a minibatch kernel on data that is not in memory.

The compiled step sees one block of rows, and the host swaps in the next after a pass through it.
Which block a step sees depends only on the step's number, so a checkpoint continues exactly.
"""

import dataclasses
from typing import Any

import numpy as np

from jaxbayes.core.trees import PyTree
from jaxbayes.kernels import Kernel
from jaxbayes.kernels.program import ChainProgram, Job, Records, join
from jaxbayes.nn.task import Task
from jaxbayes.run.stepping import Stepper


@dataclasses.dataclass(frozen=True)
class Streamed(Kernel):
    kernel: Any  # one with a `batch_size`
    task: Task = dataclasses.field(compare=False)

    def _program(self, job: Job) -> ChainProgram:
        return _BlockStepper(self.kernel, job, self.task)


class _BlockStepper(Stepper):
    def __init__(self, kernel: Any, job: Job, task: Task) -> None:
        super().__init__(kernel, job)
        self._task, self._block = task, 0
        self._period = task.data.size // kernel.batch_size

    def advance(
        self, states: PyTree, seeds: np.ndarray, first: int, rows: int, thin: int, **options: bool
    ) -> tuple[PyTree, Records]:
        parts = []
        for end in range(first + thin, first + rows * thin + 1, thin):
            while first < end:
                block, done = divmod(first, self._period)
                self._load(block)
                steps = min(end - first, self._period - done)
                states, records = super().advance(states, seeds, first, 1, steps, **options)
                first += steps
            parts.append(records)
        return states, join(parts)

    def _load(self, block: int) -> None:
        if block != self._block:
            rows = self.placement.share(self._task.block(block))
            self.job = dataclasses.replace(self.job, data=self.job.data._replace(rows=rows))
            self._block = block
