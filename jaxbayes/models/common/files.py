"""The lines of a text file, plain or gzipped."""

import gzip
import io
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxbayes.core.storage import PathLike

Lines = Iterator[tuple[int, str]]
_LONGEST_LINE = 2**26
_ASK = 'save it as UTF-8, or name its encoding, as in encoding="cp1251".'


def _encoding_of(head: bytes) -> str:
    """Unicode or Windows-1252. Given more to choose from, detectors misread most short files."""
    from charset_normalizer import from_bytes

    if len(head) == _LONGEST_LINE:  # Blank out a character that was cut in two.
        head = head.rstrip(bytes(range(128, 256))).ljust(len(head))
    codecs = ["utf_8", "utf_16", "utf_32", "cp1252"]
    found = from_bytes(head, threshold=1e9, cp_isolation=codecs, preemptive_behaviour=False)
    fits = [name for match in found for name in match.could_be_from_charset]
    codec = min(fits, key=codecs.index, default="utf_8").replace("_", "-")
    # An accent or a quote in UTF-8 shows a file that mixes two encodings, which must be refused.
    return "utf-8" if codec == "cp1252" and re.search(b"\xc3[\x80-\xbf]|\xe2\x80", head) else codec


def read_lines(path: PathLike, encoding: str | None) -> Lines:
    """Each line with its number."""
    stream: Any = io.BytesIO(content := Path(path).expanduser().read_bytes())
    stream = gzip.open(stream) if content.startswith(b"\x1f\x8b") else stream  # noqa: SIM115
    try:
        codec = encoding or _encoding_of(stream.read(_LONGEST_LINE))
        stream.seek(0)
        text = io.TextIOWrapper(stream, codec, "surrogateescape")
        for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1):
            if "\0" in line:
                raise ValueError(f"{path} is not a text file. Export or unpack it; or {_ASK}")
            if len(line) == _LONGEST_LINE:
                raise ValueError(f"{path}, line {number} has {len(line):,} characters or more.")
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise ValueError(f"{path}, line {number} is not {codec}. Correct the file; {_ASK}")
            yield number, line.strip("\ufeff\x1a")  # Marks at the start and end of joined files.
    except (EOFError, OSError, zlib.error, UnicodeError, LookupError) as error:
        raise ValueError(f"{path} is truncated, damaged or in another encoding: {error}") from None
    if codec == "cp1252" and not encoding:
        message = f"{path} is not Unicode, and was read as Windows-1252. If that is wrong, {_ASK}"
        warnings.warn(message, stacklevel=2)
