"""The user's rows, a block at a time: arrays in memory, memory maps, or an iterable of batches."""

import abc
import math
import mmap
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxbayes.core.batches import even_size
from jaxbayes.core.trees import count_of, take
from jaxbayes.nn import inputs as reading
from jaxbayes.nn.inputs import Block
from jaxbayes.target.inputs import whole_number

BLOCK_VALUES = 2**22
"""Numbers in a block, counting eight a row for its targets and weights: 16 MB in float32."""
_ROWS_AT_ONCE = 64  # read from a memory map before its pages are released


class Source(abc.ABC):
    """Each epoch is `blocks` blocks of one size, which hold every row once."""

    rows: int
    blocks: int = 1

    @abc.abstractmethod
    def read(self, number: int) -> Block:
        """A block. The numbers run on through the epochs."""

    def epoch(self) -> Iterator[Block]:
        return map(self.read, range(self.blocks))

    def _divide(self, x: Any, least: int | None) -> int:
        """Set `blocks`, and return their size: `least` rows or more, or with None all of them."""
        width = sum(math.prod(array.shape[1:]) for array in jax.tree.leaves(x))
        wanted = self.rows if least is None else max(least, BLOCK_VALUES // (width + 8))
        size = even_size(self.rows, -(-self.rows // max(1, self.rows // wanted)))
        self.blocks = -(-self.rows // size)
        return size


class Arrays(Source):
    """Arrays in memory, as one block."""

    def __init__(self, whole: Block) -> None:
        self._whole = whole._replace(x=reading.read_inputs(whole.x))
        self.rows = count_of(self._whole.x)

    def read(self, number: int) -> Block:
        return self._whole


class Mapped(Source):
    """Memory maps. A block takes one random row from each run of consecutive rows, so that it is
    a fair sample even of sorted data, and no permutation of all rows is ever held."""

    def __init__(self, whole: Block, least: int | None) -> None:
        x = reading.read_inputs(whole.x)
        self.rows = count_of(x)
        rest = [None if part is None else np.asarray(part) for part in whole[1:4]]
        for name, part in zip(("y", "mask", "sample_weight"), rest, strict=True):
            if part is not None and part.shape[:1] != (self.rows,):
                raise ValueError(f"x has {self.rows} rows but {name} has shape {part.shape}.")
        self._parts, self._size = (x, *rest), self._divide(x, least)

    def read(self, number: int) -> Block:
        epoch, turn = divmod(number, self.blocks)
        offsets = np.random.default_rng(epoch).integers(self.blocks, size=self._size)
        index = np.arange(self._size) * self.blocks + (offsets + turn) % self.blocks
        real, index = int(np.sum(index < self.rows)), index % self.rows
        x, y, mask, weight = jax.tree.map(lambda array: _gather(array, index), self._parts)
        return Block(x, y, mask, weight, index, real)


def _memory_map(array: Any) -> Any:
    """The `np.memmap` that `array` is a view of, if any."""
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    return array if isinstance(array, np.memmap) else None


def _gather(array: np.ndarray, index: np.ndarray) -> np.ndarray:
    """`array[index]`. Pages that stay mapped would count as this process's memory."""
    mapped = _memory_map(array)
    # The pages of a copy-on-write map may hold the only copy of a change.
    if mapped is None or mapped.mode == "c" or not hasattr(mmap, "MADV_DONTNEED"):
        return array[index]
    parts = []
    for rows in np.array_split(index, 1 + min(len(index) // _ROWS_AT_ONCE, array.nbytes // 2**24)):
        parts.append(array[rows])
        mapped.base.madvise(mmap.MADV_DONTNEED)
    return np.concatenate(parts)


class Batches(Source):
    """An iterable of `(x, y)` or `(x, y, sample_weight)`, which is started again for each epoch."""

    def __init__(self, batches: Any, rows: int, least: int | None) -> None:
        self.rows, self._batches = whole_number("rows", rows), batches
        self._held: list[Any] = []
        self._start()
        self._largest, self._next = 0, 0
        self._pull()
        if not self._held:
            raise ValueError("x gave no batch. If it is a generator, it may be used up.")
        self._size = self._divide(self._held[0][0], least)
        self._first = self._advance()

    def read(self, number: int) -> Block:
        """Blocks come in the iterable's order, so a block is reached by reading up to it."""
        if number == 0 or self.blocks == 1:
            return self._first
        if self._next > number % self.blocks or self._next == self.blocks:
            self._start()
        while self._next < number % self.blocks:
            self._advance()
        return self._advance()

    def _start(self) -> None:
        batches = self._batches() if callable(self._batches) else self._batches
        self._iterator, self._next = iter(batches), 0
        self._held = self._held if self._iterator is self._batches else []

    def _pull(self) -> bool:
        batch = next(self._iterator, None)
        if batch is None:
            return False
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            raise ValueError(
                "With rows=, x must be an iterable of batches (x, y) or (x, y, sample_weight), "
                f"but it gave {batch!r:.60}. For arrays, leave rows out."
            )
        # A loader may fill the same buffer for each batch.
        parts = jax.tree.map(np.array, reading.read_inputs(batch[0])), *map(np.array, batch[1:])
        if any(part.shape[:1] != (count_of(parts[0]),) for part in parts[1:]):
            shapes = jax.tree.map(np.shape, parts)
            raise ValueError(f"The arrays of a batch must have the same rows, not {shapes}.")
        self._held.append(parts)
        self._largest = max(self._largest, count_of(parts))
        return True

    def _advance(self) -> Block:
        first = self._next * self._size
        wanted, held = min(self._size, self.rows - first), sum(map(count_of, self._held))
        while held < wanted and self._pull():
            held += count_of(self._held[-1])
        self._next += 1
        self._require_count(first + held, ended=held < wanted or not held)
        try:
            parts = jax.tree.map(lambda *arrays: np.concatenate(arrays), *self._held)
        except ValueError as error:
            raise ValueError(
                f"Batches may differ only in their number of rows ({error!s:.200}). Pad all "
                "sequences to one length."
            ) from None
        self._held, real = [take(parts, slice(wanted, None))], min(held, wanted)
        index = np.arange(real if self.blocks == 1 else self._size) % real
        x, y, *weight = take(parts, index)
        return Block(x, y, None, weight[0] if weight else None, first + index, real)

    def _require_count(self, count: int, ended: bool) -> None:
        """A wrong count would give the likelihood a wrong weight. A last batch may be dropped."""
        once = self._iterator is self._batches
        if ended and (count <= self.rows - self._largest or count <= (self._next - 1) * self._size):
            remedy = (
                " An iterator cannot start again for another epoch: pass a function that makes it."
            )
            raise ValueError(f"rows is {self.rows}, but x ended after {count}.{remedy * once}")
        if self._next == self.blocks and not once and (count > self.rows or self._pull()):
            raise ValueError(
                f"x has more rows than rows={self.rows}. Give their number; or if x repeats "
                "itself without end, pass iter(x)."
            )


def source_of(data: Block, rows: int | None, least: int | None) -> Source:
    """`least` is the size of a minibatch, or None for a method that needs all rows at once."""
    if rows is None and data.y is None:
        raise ValueError(
            "y is missing. If x is an iterable of (x, y) batches, pass rows= with the number of "
            "rows in all of them."
        )
    if rows is not None:
        if any(part is not None for part in data[1:4]):
            raise ValueError(
                "With rows=, x gives batches (x, y) or (x, y, sample_weight), so leave out y, "
                "mask and sample_weight. For arrays, leave rows out."
            )
        return Batches(data.x, rows, least)
    arrays: list[Any] = []
    reading.map_inputs(lambda _, array: arrays.append(array), data.x)
    if any(_memory_map(array) is not None for array in arrays):
        mapped = Mapped(data, least)
        return mapped if mapped.blocks > 1 else Arrays(data)
    return Arrays(data)
