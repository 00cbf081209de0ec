"""Open a text file in whichever of the usual encodings it was saved."""

import codecs
import gzip
import io
from pathlib import Path
from typing import IO, Any


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("jaxcpc.windows", _as_windows)


def open_text(path: Path, newline: str | None = None) -> IO[str]:
    """UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Other bytes read as Windows-1252."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        start = file.read(4)
    encoding, errors = "utf-8-sig", "jaxcpc.windows"
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        encoding, errors = "utf-32", "strict"
    elif start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encoding, errors = "utf-16", "strict"
    return io.TextIOWrapper(opener(path, "rb"), encoding, errors, newline)
