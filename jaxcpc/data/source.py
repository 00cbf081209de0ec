"""What every reader offers, how files are found, and how damaged ones are reported."""

import os
import warnings
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np


class DataWarning(UserWarning):
    """Some of the data could not be used."""


class Damaged(Exception):
    """One file cannot be read. The message says why."""


class Source:
    """Examples that can be read a piece at a time.

    A name is a file, or a row of an array. It owns one example, or for text several documents.
    """

    names: list[str]
    sizes: np.ndarray
    """Each example's length in time. Images have no time axis, and a size of 1."""
    owners: np.ndarray
    """Each example's index in `names`."""
    frame: tuple[int, ...]
    """The shape of one time step, or of one image."""
    dtype: np.dtype
    timed = True

    def __init__(self) -> None:
        self.damaged: dict[str, str] = {}
        self.fingerprint = 0
        """A checksum that tells whether a run resumes on the same data."""
        self._reported: set[str] = set()

    def read(self, index: int, start: int, length: int) -> np.ndarray:
        """Up to `length` time steps of an example, or the whole image. May raise `Damaged`."""
        raise NotImplementedError

    def sample(self, generator: np.random.Generator, index: int, window: int) -> np.ndarray:
        """A random piece of an example."""
        start = generator.integers(max(self.sizes[index] - window, 0) + 1)
        return self.read(index, int(start), window)

    def note_damage(self, index: int, error: Damaged) -> None:
        self.damaged.setdefault(self.names[self.owners[index]], str(error))

    def warn_of_damage(self) -> None:
        """Name every damaged file that has not been named yet."""
        fresh = {n: why for n, why in self.damaged.copy().items() if n not in self._reported}
        self._reported.update(fresh)
        if fresh:
            warnings.warn(describe_damage(fresh), DataWarning, stacklevel=3)


class FileSource(Source):
    """Files under one path. A subclass states its extensions, and measures and reads a file."""

    what: str
    extensions: Collection[str]
    unsupported: Collection[str]
    """Files of this kind that we cannot decode. They are reported, where strays are not."""

    def __init__(self, path: str | os.PathLike) -> None:
        super().__init__()
        self.names, self.paths = [], []
        sizes: list[int] = []
        owners: list[int] = []
        for name, file in find_files(path, {*self.extensions, *self.unsupported}):
            try:
                found = self._checked(file)
            except Damaged as error:
                self.damaged[name] = str(error)
                continue
            owners += [len(self.names)] * len(found)
            sizes += found
            self.names.append(name)
            self.paths.append(file)
            record = ascii((name, file.stat().st_size, found)).encode()
            self.fingerprint = zlib.crc32(record, self.fingerprint)
        self.sizes, self.owners = np.array(sizes, np.int64), np.array(owners, np.int64)
        if not self.names:
            raise ValueError(
                f"There is no readable {self.what} in {printable(path)}. "
                + (
                    describe_damage(self.damaged)
                    if self.damaged
                    else f"Looked for {', '.join(sorted(self.extensions))}."
                )
            )

    def measure(self, file: Path) -> list[int]:
        """The sizes of a file's examples. May raise `Damaged`."""
        raise NotImplementedError

    def _checked(self, file: Path) -> list[int]:
        if not file.is_file():
            raise Damaged("it is a broken link, or not a regular file")
        if file.suffix.lower() in self.unsupported:
            raise Damaged(f"{file.suffix} is not supported; convert it")
        if file.stat().st_size == 0:
            raise Damaged("it is empty")
        return self.measure(file)


def find_files(path: str | os.PathLike, extensions: Collection[str]) -> list[tuple[str, Path]]:
    """Files and their names relative to `path`, sorted by name. Hidden files are left out."""
    root = Path(path).expanduser()
    if not root.exists():
        raise FileNotFoundError(f"{printable(path)} does not exist.")
    if not root.is_dir():
        return [(root.name, root)]
    endings = tuple(extensions)
    files = (file for file in _walk(root, ()) if file.name.lower().endswith(endings))
    return sorted((file.relative_to(root).as_posix(), file) for file in files)


def _walk(folder: Path, parents: tuple[Path, ...]) -> Iterator[Path]:
    if (real := folder.resolve()) in parents:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            if not os.path.isdir(entry):
                yield Path(entry)
            elif not all(Path(entry, name).exists() for name in ("run.json", "checkpoints")):
                # A run kept beside its data must not add its plot to them.
                yield from _walk(Path(entry), (*parents, real))


def describe_damage(damaged: dict[str, str]) -> str:
    lines = [f"\n  {printable(name)}: {printable(why)}" for name, why in sorted(damaged.items())]
    count = "1 file was" if len(lines) == 1 else f"{len(lines)} files were"
    return f"{count} unreadable and left out. Repair, convert or remove:{''.join(lines)}"


def printable(text: object) -> str:
    """Text that cannot move a terminal's cursor or fail to encode."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
