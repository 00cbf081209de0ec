"""Examples held in arrays. A memory-mapped array is read a piece at a time."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxcpc.data.source import Source


def as_labels(labels: Any, name: str) -> np.ndarray:
    """An array of labels. A missing one is refused, since it would become a class of its own."""
    for row, label in enumerate(np.asarray(labels, object).ravel()):
        if label is None or (not isinstance(label, str) and str(label) in ("nan", "<NA>", "NaT")):
            raise ValueError(f"Row {row} of {name} is NaN or None. Remove that example.")
    return np.asarray(labels)


class Arrays(Source):
    """One array with an example a row, or a list of examples that may differ in length.

    With `missing`, NaN marks a missing value. Without it, NaN is refused.
    """

    def __init__(
        self,
        examples: Any,
        *,
        timed: bool = True,
        missing: bool = False,
        prepare: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        super().__init__()
        self.timed, self._prepare = timed, prepare
        self._examples = (
            [np.asarray(example) for example in examples]
            if isinstance(examples, list | tuple)
            else np.asarray(examples)
        )
        if getattr(self._examples, "ndim", 1) == 0 or len(self._examples) == 0:
            raise ValueError("The data hold no examples. Pass an array, a list of them or a path.")
        self.frame = np.shape(self._examples[0])[timed:]
        for index, example in enumerate(map(np.asarray, self._examples)):
            self._check(index, example)
        self.dtype = np.result_type(*{example.dtype for example in self._examples})
        if prepare is not np.asarray or self.dtype == np.float64:
            self.dtype = np.dtype(np.float32)
        self.sizes = np.array([len(example) if timed else 1 for example in self._examples])
        self.owners = np.arange(len(self.sizes))
        self.names = [str(index) for index in self.owners]
        self.fingerprint = zlib.crc32(self.sizes.tobytes())
        self.lowest, self.highest = np.inf, -np.inf
        for index, block in self._blocks():
            present = block[~np.isnan(block)] if missing else block
            if not (abs(present.astype(np.float64)) <= np.finfo(np.float32).max).all():
                raise ValueError(
                    f"Example {index} holds {'' if missing else 'NaN or '}infinity. "
                    "Fill in or remove those values."
                )
            if present.size:
                self.lowest = min(self.lowest, present.min())
                self.highest = max(self.highest, present.max())
            self.fingerprint = zlib.crc32(block.tobytes(), self.fingerprint)

    def read(self, index: int, start: int, length: int) -> np.ndarray:
        example = self._examples[index]
        return self._prepare(example[start : start + length] if self.timed else example)

    def _blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        for index, example in enumerate(self._examples):
            for start in range(0, len(example), 65_536):
                yield index, example[start : start + 65_536]

    def _check(self, index: int, example: np.ndarray) -> None:
        if example.dtype.kind not in "biuf":
            raise ValueError(f"Example {index} holds {example.dtype}, not real numbers.")
        if example.ndim == 0:
            raise ValueError(
                "The data need an axis of examples first. For a single example, pass data[None]."
            )
        if example.size == 0:
            raise ValueError(f"Example {index} is empty. Remove it.")
        if example.shape[self.timed :] != self.frame:
            raise ValueError(
                f"Example {index} has shape {example.shape}, and example 0 has "
                f"{self._examples[0].shape}. "
                + ("Only their lengths may differ." if self.timed else "Resize them to match.")
            )
