"""Training batches as a pure function of the seed and the step.

So the step number is the whole data position: a run resumes without replaying its data, and
each host reads only its own rows.
"""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from jaxcpc.data.source import Damaged, Source

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batch(NamedTuple):
    """Examples padded to one length."""

    inputs: np.ndarray
    lengths: np.ndarray
    """How much of each example is real. 0 marks a row that only fills the batch."""
    groups: np.ndarray


def empty_batch(source: Source, size: int, window: int) -> Batch:
    shape = (size, window, *source.frame) if source.timed else (size, *source.frame)
    return Batch(np.zeros(shape, source.dtype), np.zeros(size, np.int32), np.zeros(size, np.int32))


def fill(batch: Batch, row: int, piece: np.ndarray, timed: bool) -> None:
    batch.inputs[row, : len(piece)] = piece
    batch.lengths[row] = len(piece) if timed else 1


def count_windows(sizes: np.ndarray, window: int) -> np.ndarray:
    return np.maximum(np.round(sizes / window), 1).astype(np.int64)


class Batches:
    """Shuffled random windows of the chosen examples. Long examples give more windows.

    `groups` holds one integer for each of the source's examples. With `by_group`, a batch comes
    from as few groups as possible, so that an example has others to be contrasted with.
    """

    def __init__(
        self,
        source: Source,
        examples: np.ndarray,
        *,
        seed: int,
        size: int,
        window: int,
        groups: np.ndarray | None = None,
        by_group: bool = True,
        threads: int = 2,
    ) -> None:
        self.source, self.seed, self.window, self.groups = source, seed, window, groups
        self.by_group, self.threads = by_group, threads
        self._windows = np.repeat(examples, count_windows(source.sizes[examples], window))
        self.size = min(size, len(self._windows))
        self.steps_per_epoch = len(self._windows) // self.size
        self._epoch = -1, self._windows

    def read(self, step: int, rows: range) -> Batch:
        """These rows of a step's batch. Rows past its size, and damaged files, are left empty."""
        epoch, place = divmod(step, self.steps_per_epoch)
        chosen = self._order(epoch)[place * self.size : (place + 1) * self.size]
        batch = empty_batch(self.source, len(rows), self.window)
        for local, row in enumerate(range(rows.start, min(rows.stop, self.size))):
            generator = np.random.default_rng([self.seed, 1, step, row])
            try:
                piece = self.source.sample(generator, chosen[row], self.window)
            except Damaged as error:
                self.source.note_damage(chosen[row], error)
                continue
            fill(batch, local, piece, self.source.timed)
            batch.groups[local] = 0 if self.groups is None else self.groups[chosen[row]]
        return batch

    def run(self, steps: range, rows: range, *, replay: bool) -> Generator[Batch, None, None]:
        """These rows for each step, read ahead. No step depends on another, so none is replayed."""
        return prefetch(lambda step: self.read(step, rows), steps, threads=self.threads)

    def _order(self, epoch: int) -> np.ndarray:
        known, order = self._epoch
        if known != epoch:
            generator = np.random.default_rng([self.seed, 0, epoch])
            order = generator.permutation(self._windows)
            if self.groups is not None and self.by_group:
                order = order[np.argsort(self.groups[order], kind="stable")]
                # An epoch drops the remainder, which must not always come from the last group.
                order = np.roll(order, generator.integers(len(order)))
                runs = order[: self.steps_per_epoch * self.size].reshape(-1, self.size)
                order = generator.permutation(runs).reshape(-1)
            self._epoch = epoch, order
        return order


def hold_out(
    source: Source, share: float, *, seed: int, size: int, window: int
) -> tuple[np.ndarray, np.ndarray]:
    """Split the examples, holding out `share` of the windows and at least a batch of them.

    Nothing is held out where that would take a quarter of the data more than was asked.
    """
    order = np.random.default_rng([seed, 2]).permutation(len(source.sizes))
    windows = np.cumsum(count_windows(source.sizes[order], window))
    count = np.searchsorted(windows, max(share * windows[-1], size)) + 1
    if share == 0 or count >= len(order) or windows[count - 1] > (share + 0.25) * windows[-1]:
        count = 0
    return np.sort(order[count:]), np.sort(order[:count])


def prefetch(
    read: Callable[[Item], Result], items: Iterable[Item], *, threads: int = 2
) -> Generator[Result, None, None]:
    """`map(read, items)`, worked out a few items ahead. Decoders release the GIL."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="jaxcpc-reader")
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
