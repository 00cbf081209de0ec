"""Writing files: only to local folders, and whole or not at all."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxcpc.data.source import printable


def local_path(path: str | os.PathLike) -> Path:
    """`Path` alone would take a URL for a folder named after its scheme."""
    if re.match(r"[\w+.-]{2,}:/", os.fspath(path)):
        raise ValueError(f"{printable(path)} is a URL. Name a local or a mounted folder.")
    return Path(path).expanduser()


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Any]:
    """A binary file that takes the place of `path` only once it is complete."""
    path = local_path(path)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(
            error.errno, f"Could not write {printable(path)}: {error.strerror}"
        ) from error
    finally:
        partial.unlink(missing_ok=True)
