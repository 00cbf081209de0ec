"""Recordings of several signals, from CSV and NPY files or from data frames."""

import contextlib
import functools
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcpc.data.columns import Layout, common_signals, frame_columns, lay_out
from jaxcpc.data.delimited import Column, read_columns
from jaxcpc.data.source import (
    DEFAULT_READING,
    Damaged,
    FileSource,
    Reading,
    Source,
    describe_damage,
)

UNUSED = "Some signals are not used, since most recordings lack them."


class SequenceFiles(FileSource):
    """One recording a file, with a row for each time step. Call `select` before reading.

    Each file is parsed once, and its numbers are kept in a temporary file.
    """

    what = "CSV or NPY file"
    extensions = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".txt", ".dat", ".npy")
    unsupported = (".xls", ".xlsx", ".ods", ".parquet", ".feather", ".mat", ".h5", ".edf")
    dtype = np.dtype(np.float32)

    def __init__(self, path: str | os.PathLike, reading: Reading = DEFAULT_READING) -> None:
        self.layouts: list[Layout] = []
        self._offsets: list[int] = []
        self._numbers, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._numbers.close)
        super().__init__(path, reading)

    def measure(self, file: Path) -> list[int]:
        is_array = file.suffix.lower() == ".npy"
        columns, titled = (_array(file), False) if is_array else read_columns(self.lines(file))
        layout, table = _table(columns, titled, functools.partial(self.note, self.name_of(file)))
        self.layouts.append(layout)
        self._offsets.append(self._numbers.tell())
        self._numbers.write(table.data)
        self.fingerprint = zlib.crc32(table.data, self.fingerprint)
        return [len(table)]

    def select(self, columns: Sequence[str], *, missing: bool) -> None:
        """Read these columns from now on, and leave out the files that cannot give them."""
        self.frame, self._places, kept = (len(columns),), [], []
        for index, name in enumerate(self.names):
            try:
                self._places.append(self.layouts[index].find(columns, missing=missing))
                kept.append(index)
            except Damaged as error:
                self.damaged[name] = str(error)
        if not kept:
            raise ValueError(describe_damage(self.damaged))
        lists: list[list] = [self.names, self.paths, self.layouts, self._offsets]
        for each in lists:
            each[:] = [each[index] for index in kept]
        self.sizes, self.owners = self.sizes[kept], np.arange(len(kept))

    def read(self, index: int, start: int, length: int) -> np.ndarray:
        width, length = len(self.layouts[index].roles), min(length, self.sizes[index] - start)
        with self._lock:
            self._numbers.seek(self._offsets[index] + 4 * width * start)
            raw = self._numbers.read(4 * width * length)
        return np.frombuffer(raw, np.float32).reshape(-1, width)[:, self._places[index]]


class Frames(Source):
    """One recording a data frame. Call `select` before reading."""

    dtype = np.dtype(np.float32)

    def __init__(self, frames: Sequence[Any]) -> None:
        super().__init__()
        self.owners, self.names = np.arange(len(frames)), list(map(str, range(len(frames))))
        self.layouts: list[Layout] = []
        self._tables = []
        for name, frame in zip(self.names, frames, strict=True):
            with _refusing(name):
                titled = list(frame.columns) != list(range(len(frame.columns)))
                note = functools.partial(self.note, name)
                layout, table = _table(frame_columns(frame), titled, note)
            self.layouts.append(layout)
            self._tables.append(table)
        self.sizes = np.array([layout.rows for layout in self.layouts])

    def select(self, columns: Sequence[str], *, missing: bool) -> None:
        self.frame = (len(columns),)
        for index, layout in enumerate(self.layouts):
            with _refusing(self.names[index]):
                self._tables[index] = self._tables[index][:, layout.find(columns, missing=missing)]
            self.fingerprint = zlib.crc32(self._tables[index].tobytes(), self.fingerprint)

    def read(self, index: int, start: int, length: int) -> np.ndarray:
        return self._tables[index][start : start + length]


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        raise ValueError(f"Data frame {name} cannot be used: {error}.") from None


def signals(source: SequenceFiles | Frames) -> list[str]:
    """The columns to use where none are named."""
    layouts = source.layouts
    if not (chosen := common_signals(layouts)):
        raise ValueError(
            f"No column is a signal: they were taken for {layouts[0].roles!s:.300}. "
            "Name the signals with columns= (--columns)."
        )
    for name, layout in zip(source.names, layouts, strict=True):
        others = [t for t, role in layout.roles.items() if role == "signal" and t not in chosen]
        if others and set(chosen) <= set(layout.roles):
            source.note(name, UNUSED, ", ".join(others[:10]))
    return chosen


def _table(columns: list[Column], titled: bool, note: Callable) -> tuple[Layout, np.ndarray]:
    """All columns as float32, with NaN for text, less any empty rows at either end."""
    numeric = [column.values for column in columns if column.values is not None]
    present = np.flatnonzero(np.any([~np.isnan(values) for values in numeric], 0))
    if not len(present):
        faults = [column.fault for column in columns if column.fault]
        raise Damaged(faults[0] if faults else "it holds no numbers")
    rows = slice(present[0], present[-1] + 1)
    columns = [c if c.values is None else c._replace(values=c.values[rows]) for c in columns]
    if len(columns) > max(8 * len(present), 256):
        raise Damaged(
            f"it has {len(present)} rows of {len(columns)} columns, and a row must be one time "
            "step; transpose it"
        )
    layout = lay_out(columns, titled, note)
    table = np.full((layout.rows, len(columns)), np.nan, np.float32)
    for place, column in enumerate(columns):
        if column.values is not None:
            with np.errstate(over="ignore"):  # `lay_out` has marked such a column.
                table[:, place] = column.values
    return layout, table


def _array(file: Path) -> list[Column]:
    try:
        array = np.lib.format.open_memmap(file, "r")
    except Exception as error:  # NumPy's header parser raises many types on damaged bytes.
        raise Damaged(f"it is not a whole NPY file of numbers ({error})") from error
    if array.dtype.kind not in "biuf" or array.ndim not in (1, 2) or not array.size:
        raise Damaged(
            f"it holds {array.dtype}{list(array.shape)}, and a recording is numbers of shape "
            "(time, signals); save one recording a file"
        )
    return [Column("", np.array(values, np.float64)) for values in array.reshape(len(array), -1).T]
