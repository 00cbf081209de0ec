"""Text files as people save them: compressed or not, in any common encoding and line ending."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from jaxbayes.core.storage import PathLike

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LONGEST_LINE = 2**26


def read_lines(path: PathLike) -> Iterator[str]:
    """The lines of a file, each ending in at most one newline. gzip is unpacked as it is read."""
    content = Path(path).expanduser().read_bytes()

    def unpacked() -> Any:
        stream = io.BytesIO(content)
        return gzip.open(stream) if content.startswith(b"\x1f\x8b") else stream

    try:
        start = unpacked().read(4)
        marked = [name for mark, name in _MARKS.items() if start.startswith(mark)]
        for encoding in marked[:1] or ["utf-8-sig", "cp1252"]:
            if _is_text(io.TextIOWrapper(unpacked(), encoding)):
                return _lines(path, io.TextIOWrapper(unpacked(), encoding))
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(
            f"{path} is a truncated or damaged gzip file ({error}). Fetch it again."
        ) from None
    raise ValueError(
        f"{path} is not a text file in a known encoding. If it is a spreadsheet or an archive, "
        "export or unpack it; save text as UTF-8."
    )


def _is_text(text: IO[str]) -> bool:
    try:
        return not any("\0" in piece for piece in iter(lambda: text.read(2**20), ""))
    except UnicodeError:
        return False


def _lines(path: PathLike, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1):
        if len(line) == _LONGEST_LINE:
            raise ValueError(f"{path}, line {number} has {_LONGEST_LINE:,} characters or more.")
        if line := line.rstrip("\x1a"):  # DOS ends a file with this mark.
            yield line
