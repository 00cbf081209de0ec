"""A checked problem that a method can solve, and its rows a block at a time."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.core.trees import count_of
from jaxbayes.nn import tracing
from jaxbayes.nn.coding import Coding
from jaxbayes.nn.objective import Data, LogPosterior, Rows
from jaxbayes.nn.tracing import Forward

_MOST_FEATURES = 2**28  # values; beyond this the fixed part of a network is recomputed


class Stream(NamedTuple):
    """Data that is not held in memory."""

    blocks: int  # in an epoch
    read: Callable[[int], Rows]  # a block by its number, with the network's inputs as features


class Task(NamedTuple):
    objective: LogPosterior
    data: Data  # with all the rows, or with the first block of a stream
    start: np.ndarray  # the module's own weights, as a position
    trained: bool  # whether those weights have been trained
    coding: Coding
    module: Any  # our copy
    inputs: Any  # as the network takes them, in the order of `data.rows`
    mask_input: int | None  # which input also masks the targets
    stream: Stream | None
    validation: Rows | None  # with the network's inputs as features

    def with_fixed_scales(self) -> "Task":
        return self._replace(objective=dataclasses.replace(self.objective, learn_scale=False))

    def with_features(self, rows: Rows) -> Rows:
        """`rows`, with the fixed part of the network applied to their inputs."""
        features = tracing.all_features(self.objective.forward, self.data.fixed, rows.features)
        return rows._replace(features=features)

    def block(self, number: int) -> Rows:
        if number == 0 or self.stream is None:
            return self.data.rows
        return self.with_features(self.stream.read(number))

    def epoch(self) -> Iterator[Rows]:
        return map(self.block, range(self.stream.blocks if self.stream else 1))


def staged(forward: Forward, fixed: Any, inputs: Any) -> tuple[Forward, Any]:
    """The network and its features: the fixed part's results, if they fit in memory."""
    if forward.feature_size * count_of(inputs) > _MOST_FEATURES:
        forward = dataclasses.replace(forward, staged=False)
    return forward, tracing.all_features(forward, fixed, inputs)


def narrowed(task: Task, leaves: list[int], position: np.ndarray) -> tuple[Task, np.ndarray]:
    """The task, and the position in it, with all but `leaves` fixed at `position`."""
    objective, data = task.objective, task.data
    old = objective.forward.network
    if tuple(leaves) == old.chosen:
        return task, position
    new = old.choosing(leaves)
    _, fixed = new.separate(old.join(old.unflatten(objective.weights(position, data)), data.fixed))
    kept = np.repeat([i in leaves for i in old.chosen], [leaf.size for leaf in old.weights])
    with_noise = np.append(kept, np.ones(position.size - kept.size, bool))
    forward, features = staged(Forward.of(new, task.inputs), fixed, task.inputs)
    data = Data(
        data.rows._replace(features=features),
        fixed,
        data.prior_mean[kept],
        data.prior_scale[kept],
        data.log_unit,
        data.stride[with_noise],
    )
    objective, position = dataclasses.replace(objective, forward=forward), position[with_noise]
    return task._replace(objective=objective, data=data, start=position), position
