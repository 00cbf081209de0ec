"""The files of a results folder."""

import json
import os
from pathlib import Path
from typing import Any

VERSION = 1


def write_text(path: Path, text: str) -> None:
    """Write atomically, so that a run cut short leaves no half of a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def write_json(path: Path, record: dict[str, Any]) -> None:
    """Write a record with the format's version."""
    write_text(path, json.dumps({"benchmark_format": VERSION} | record))


def read_json(path: Path) -> dict[str, Any]:
    """Read what `write_json` wrote."""
    try:
        record = json.loads(path.read_text(encoding="utf-8-sig"))
        version = record.pop("benchmark_format")
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or not a benchmark result. Delete it.") from error
    if version != VERSION:
        raise ValueError(f"{path} has format {version}, not {VERSION}. Choose another --out.")
    return record
