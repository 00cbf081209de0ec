"""Data that are made on demand: lazy data sets, and iterables of batches.

Neither is ever read whole. A few examples, the `head`, stand for the rest when shapes and scales
are chosen, and every other example is checked as it arrives.
"""

import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxcpc.data.batches import Batch, empty_batch, fill
from jaxcpc.data.source import Source

HEAD_EXAMPLES, HEAD_BYTES = 128, 2**26
Opener = Callable[[list, bool], Source]
"""Makes a source of a list of examples. It is told whether they are the head."""


def is_on_demand(data: Any) -> bool:
    if isinstance(data, Source | str | os.PathLike | list | tuple | Mapping):
        return False
    return not hasattr(data, "__array__") and (isinstance(data, Iterable) or has_index(data))


def has_index(data: Any) -> bool:
    """PyTorch's `IterableDataset` inherits an index that only raises, and may state a length."""
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        return False
    return "IterableDataset" not in (base.__name__ for base in type(data).__mro__)


def open_on_demand(data: Any, opener: Opener, axes: int | None) -> "OnDemand":
    """A data set whose items have more than an example's `axes` is an iterable of batches."""
    if has_index(data) and not (axes and len(data) and getattr(_inputs(data[0]), "ndim", 0) > axes):
        return Lazy(data, opener)
    return Stream(data, opener)


class OnDemand(Source):
    """What both kinds share. The checksum is the head's, and changes if the data are random."""

    def __init__(self, examples: Iterable, opener: Opener) -> None:
        super().__init__()
        kept, size = [], 0
        for example in itertools.islice(examples, HEAD_EXAMPLES):
            kept.append(example)
            if (size := size + np.asarray(example).nbytes) > HEAD_BYTES:
                break
        self._opener, self.head = opener, opener(kept, True)
        self.frame, self.dtype, self.timed = self.head.frame, self.head.dtype, self.head.timed
        self.fingerprint = self.head.fingerprint

    def parts(self) -> Iterator[Source]:
        """All the examples once, a few at a time."""
        raise NotImplementedError

    def open(self, examples: list, place: str) -> Source:
        try:
            part = self._opener(examples, False)
        except ValueError as error:
            raise ValueError(f"In {place}: {error}") from error
        if (part.frame, part.dtype) != (self.frame, self.dtype):
            raise ValueError(
                f"In {place}, the data are {part.dtype}{list(part.frame)}, and at the start they "
                f"were {self.dtype}{list(self.frame)}. Only their lengths may differ."
            )
        return part


class Lazy(OnDemand):
    """A data set with `len` and an example at each index, which is asked anew at every use."""

    def __init__(self, data: Any, opener: Opener) -> None:
        self._data, count = data, len(data)
        if count >= 2**31:
            raise ValueError(f"The data set has {count} examples. Leave out its repeat().")
        places = np.random.default_rng(0).choice(count, min(count, HEAD_EXAMPLES), replace=False)
        try:
            super().__init__(map(self._example, places.tolist()), opener)
        except ValueError as error:
            raise ValueError(
                f"{error} Each item of this data set is taken for one example. If its items are "
                "batches, pass an iterator over them."
            ) from error
        self.sizes = np.full(count, np.quantile(self.head.sizes, 0.7, method="higher"))
        self.owners, self.names = np.arange(count), [str(index) for index in range(count)]

    def sample(self, generator: np.random.Generator, index: int, window: int) -> np.ndarray:
        return self.open([self._example(index)], f"item {index}").sample(generator, 0, window)

    def read(self, index: int, start: int, length: int) -> np.ndarray:
        return self.open([self._example(index)], f"item {index}").read(0, start, length)

    def parts(self) -> Iterator[Source]:
        for first in range(0, len(self.names), len(self.head.names)):
            places = range(first, min(first + len(self.head.names), len(self.names)))
            yield self.open(list(map(self._example, places)), f"the items from {first}")

    def _example(self, index: int) -> Any:
        return _copy(_inputs(self._data[int(index)]))


class Stream(OnDemand):
    """An iterable of batches. Unless it is an iterator, it starts again when it ends."""

    def __init__(self, data: Iterable, opener: Opener) -> None:
        self._data, self._rest = data, _batches(data)
        self._first: list[list] = []

        def remembered() -> Iterator[Any]:
            for batch in itertools.islice(self._rest, 8):
                self._first.append(batch)
                yield from batch

        try:
            super().__init__(remembered(), opener)
        except ValueError as error:
            raise ValueError(f"{error} Each item of an iterable is taken for a batch.") from error
        self.sizes, self.owners, self.names = self.head.sizes, self.head.owners, self.head.names
        self.batch_size = max(map(len, self._first))

    def parts(self) -> Iterator[Source]:
        for number, batch in enumerate(self.batches(repeat=False)):
            yield self.open(batch, f"batch {number}")

    def batches(self, *, repeat: bool) -> Iterator[list]:
        yield from filter(None, itertools.chain(self._first, self._rest))
        while repeat and not isinstance(self._data, Iterator):
            again = filter(None, _batches(self._data))
            if (first := next(again, None)) is None:
                return
            yield from itertools.chain([first], again)


class StreamBatches:
    """A stream's batches, each cut to one window, and split or padded to one size."""

    def __init__(self, source: Stream, *, seed: int, size: int, window: int) -> None:
        self.source, self.seed, self.size, self.window = source, seed, size, window

    def run(self, steps: range, rows: range, *, replay: bool) -> Generator[Batch, None, None]:
        """These rows for each step. With `replay`, the batches of earlier steps are passed over.

        They are read in the caller's thread, since workers that a loader forks from a pool's
        thread fail as they exit. The loop still reads each batch during the step before it.
        """
        pieces = (
            (number, batch[first : first + self.size])
            for number, batch in enumerate(self.source.batches(repeat=True))
            for first in range(0, len(batch), self.size)
        )
        left = itertools.islice(pieces, steps.start if replay and steps else 0, None)
        for step, (number, examples) in zip(steps, left, strict=False):
            part = self.source.open(examples, f"batch {number}")
            batch = empty_batch(part, len(rows), self.window)
            for local, row in enumerate(range(rows.start, min(rows.stop, len(examples)))):
                generator = np.random.default_rng([self.seed, 1, step, row])
                fill(batch, local, part.sample(generator, row, self.window), part.timed)
            yield batch


def _batches(data: Any) -> Iterator[list]:
    """One pass. By default a `DataLoader` gives a list of a batch's fields, even if it has one."""
    collated = getattr(getattr(data, "collate_fn", None), "__name__", "") == "default_collate"
    for item in (data[index] for index in range(len(data))) if has_index(data) else data:
        yield _examples(item[0] if collated and isinstance(item, list) else item)


def _examples(item: Any) -> list:
    batch = _inputs(item)
    if isinstance(batch, list | tuple):
        return list(map(_copy, batch))
    if hasattr(batch, "columns"):  # A data frame is one recording.
        return [batch]
    return list(np.array(np.asarray(batch), ndmin=1))


def _copy(example: Any) -> Any:
    """A loader may fill the same array again."""
    return example if hasattr(example, "columns") else np.asarray(example).copy()


def _inputs(item: Any) -> Any:
    """Without the labels, where an item is (inputs, labels) as PyTorch has it."""
    if isinstance(item, Mapping):
        if len(item) != 1:
            raise ValueError(
                f"An item has the entries {list(item)}. Give the inputs alone, or first in a tuple."
            )
        return next(iter(item.values()))
    if isinstance(item, list | tuple) and item and hasattr(item[0], "shape") and item[0].shape:
        ranks = {len(getattr(part, "shape", ())) for part in item}
        if len(ranks) > 1 or (isinstance(item, tuple) and len(item) <= 2):
            return item[0]
    return item
