"""Text files as people save them: compressed or not, in any common encoding and line ending."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from jaxbayes.results.storage import PathLike

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_lines(path: PathLike) -> Iterator[str]:
    """The lines of a file, each ending in at most one newline."""
    content = Path(path).expanduser().read_bytes()
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(
                f"{path} is a truncated or damaged gzip file ({error}). Fetch it again."
            ) from None
    marked = [name for mark, name in _MARKS.items() if content.startswith(mark)]
    for encoding in marked[:1] or ["utf-8-sig", "cp1252"]:
        try:
            if "\0" not in content.decode(encoding):
                return io.TextIOWrapper(io.BytesIO(content.rstrip(b"\x1a")), encoding)
        except UnicodeDecodeError:
            continue
    raise ValueError(
        f"{path} is not a text file in a known encoding. If it is a spreadsheet or an archive, "
        "export or unpack it; save text as UTF-8."
    )
