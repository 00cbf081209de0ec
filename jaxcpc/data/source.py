"""What every reader offers, how files are found, and how damage and losses are reported."""

import gzip
import io
import os
import re
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

MAX_LINE = 10_000_000
NOT_UNICODE = (
    "Text that is not Unicode was read as Windows-1252. If that is wrong, name its encoding, "
    'as in encoding="cp1251" or --encoding shift_jis.'
)


class DataWarning(UserWarning):
    """Some of the data could not be used."""


class Damaged(Exception):
    """One file cannot be read. The message says why."""


class Reading(NamedTuple):
    """How files are read."""

    encoding: str | None = None
    """That of text files. Default: Unicode, or else Windows-1252 with a warning."""
    version: int = 2
    """Version 1 gives the batches of jaxcpc 0.1, so that its runs resume. It cuts sentences at
    40 words, takes a recording's length from its header, and rounds pixels to 8 bits."""


DEFAULT_READING = Reading()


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
    lowest, highest = np.inf, -np.inf
    """The range of the values, where it is known without reading files."""

    def __init__(self) -> None:
        self.damaged: dict[str, str] = {}
        self.fingerprint = 0
        """A checksum that tells whether a run resumes on the same data."""
        self._reported: set[str | tuple[str, str]] = set()
        self._notes: dict[tuple[str, str], str] = {}

    def read(self, index: int, start: int, length: int) -> np.ndarray:
        """Up to `length` time steps of an example, or the whole image. May raise `Damaged`."""
        raise NotImplementedError

    def sample(self, generator: np.random.Generator, index: int, window: int) -> np.ndarray:
        """A random piece of an example."""
        start = generator.integers(max(self.sizes[index] - window, 0) + 1)
        return self.read(index, int(start), window)

    def note_damage(self, index: int, error: Damaged) -> None:
        self.damaged.setdefault(self.names[self.owners[index]], str(error))

    def note(self, name: str, kind: str, detail: str = "") -> None:
        """Record that a file is used, but not as it stands. `kind` gives the loss and a remedy."""
        self._notes.setdefault((kind, name), detail)

    def warn_of_damage(self) -> None:
        """Name every file that is damaged or has a note, unless it has been named already."""
        fresh = {n: why for n, why in self.damaged.copy().items() if n not in self._reported}
        self._reported.update(fresh)
        if fresh:
            warnings.warn(describe_damage(fresh), DataWarning, stacklevel=3)
        kinds = defaultdict(list)
        for (kind, name), detail in sorted(self._notes.copy().items()):
            if (kind, name) not in self._reported:
                self._reported.add((kind, name))
                kinds[kind].append(printable(f"{name}: {detail}" if detail else name))
        for kind, lines in kinds.items():
            shown = lines if len(lines) <= 50 else [*lines[:40], f"and {len(lines) - 40:,} more"]
            message = f"{kind} It concerns {len(lines):,} of {len(self.names):,}:"
            warnings.warn("\n  ".join([message, *shown]), DataWarning, stacklevel=3)


class FileSource(Source):
    """Files under one path. A subclass states its extensions, and measures and reads a file."""

    what: str
    extensions: Collection[str]
    unsupported: Collection[str]
    """Files of this kind that we cannot decode. They are reported, where strays are not."""

    def __init__(self, path: str | os.PathLike, reading: Reading = DEFAULT_READING) -> None:
        super().__init__()
        check_encoding(reading.encoding)
        self.names, self.paths, self.reading = [], [], reading
        self._root = Path(path).expanduser()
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

    def name_of(self, file: Path) -> str:
        return file.name if file == self._root else file.relative_to(self._root).as_posix()

    def lines(self, file: Path) -> Iterator[str]:
        """The lines of one of the text files. May raise `Damaged`."""
        name = self.name_of(file)
        return read_lines(file, self.reading.encoding, lambda kind: self.note(name, kind))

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


def check_encoding(encoding: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except LookupError:
        raise ValueError(
            f'{encoding!r} is not a text encoding. Use a name such as "cp1252" or "shift_jis".'
        ) from None


def read_lines(file: Path, encoding: str | None, note: Callable[[str], None]) -> Iterator[str]:
    """The lines of a text file, plain or gzipped. `note` is told if it is not Unicode."""
    opener: Any = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with opener(file, "rb") as stream:
            codec = encoding or _encoding_of(stream)
            text = io.TextIOWrapper(stream, codec, "surrogateescape")
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise Damaged(f"line {number} has over {MAX_LINE:,} characters; split it")
                if "\0" in line:
                    raise Damaged("it is not text, or is UTF-16 and needs encoding= (--encoding)")
                if not line.isascii() and re.search("[\udc80-\udcff]", line):
                    raise Damaged(
                        f"line {number} is not {codec}; save the whole file as UTF-8, or name its "
                        "encoding with encoding= (--encoding)"
                    )
                yield line.lstrip("\ufeff")  # Joined files keep their byte-order marks.
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise Damaged(f"it cannot be read ({error})") from error
    if codec == "cp1252" and not encoding:
        note(NOT_UNICODE)


def _encoding_of(stream: io.BufferedIOBase, size: int = 2**24) -> str:
    """Unicode or Windows-1252. Given more to choose from, detectors misread most short files."""
    from charset_normalizer import from_bytes

    head = stream.read(size)
    stream.seek(0)
    if len(head) == size:  # Blank out a character that was cut in two.
        head = head.rstrip(bytes(range(128, 256))).ljust(size)
    codecs = ["utf_8", "utf_16", "utf_32", "cp1252"]
    found = from_bytes(head, threshold=np.inf, cp_isolation=codecs, preemptive_behaviour=False)
    fits = [name for match in found for name in match.could_be_from_charset]
    codec = min(fits, key=codecs.index, default="utf_8").replace("_", "-")
    # An accent or a quote in UTF-8 shows a file that mixes two encodings, which must be refused.
    return "utf-8" if codec == "cp1252" and re.search(b"\xc3[\x80-\xbf]|\xe2\x80", head) else codec


def describe_damage(damaged: dict[str, str]) -> str:
    lines = [f"\n  {printable(name)}: {printable(why)}" for name, why in sorted(damaged.items())]
    count = "1 file was" if len(lines) == 1 else f"{len(lines)} files were"
    return f"{count} unreadable and left out. Repair, convert or remove:{''.join(lines)}"


def printable(text: object) -> str:
    """Text that cannot move a terminal's cursor or fail to encode."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
