"""Read a table of file names and labels, as a spreadsheet or a person saves it."""

import os
import posixpath
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxcpc.data.source import Damaged, DataWarning, check_encoding, printable, read_lines
from jaxcpc.data.tables import SEPARATORS, has_row_names, is_missing, split_cells

MAX_BYTES = 200_000_000
_LABEL_TITLES = ("label", "labels", "class", "category", "target", "group")
_SPLITS = {"train": False, "training": False, "test": True, "testing": True}


class Labels(NamedTuple):
    """The labelled files, in the order of the names given."""

    rows: list[int]
    labels: list[str]
    is_test: list[bool] | None
    """From a column titled "split", if there is one."""


class _Row(list[str]):
    """Cells, with empty ones beyond the end: padding all rows to the widest could fill memory."""

    def cell(self, column: int) -> str:
        return self[column] if column < len(self) else ""


_Table = list[tuple[int, _Row]]


class _Names:
    """Finds a file by its path, by a longer path, or by a name or stem that only it has."""

    def __init__(self, names: Sequence[str]) -> None:
        self.exact = {_plain(name): index for index, name in enumerate(names)}
        self.paths, self.short = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
        self.depth = max((name.count("/") for name in self.exact), default=0) + 1
        for name, index in self.exact.items():
            path = name.casefold()
            self.paths[path].add(index)
            for form in (path, posixpath.basename(path)):
                self.short[form].add(index)
                self.short[posixpath.splitext(form)[0]].add(index)

    def find(self, cell: str) -> set[int]:
        path = _plain(cell)
        if path in self.exact:
            return {self.exact[path]}
        parts = path.casefold().split("/")[-self.depth :]
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        found = next((self.paths[tail] for tail in tails if tail in self.paths), None)
        return found or self.short.get(path.casefold(), set())


def read_labels(
    path: str | os.PathLike,
    names: Sequence[str],
    column: str | None = None,
    encoding: str | None = None,
) -> Labels:
    """Match a table's rows to `names`. `column` is the title of the labels' column."""
    where, index = printable(path), _Names(names)
    table, name_column = _parse(where, _lines(Path(path).expanduser(), encoding), index)
    first = next(n for n, (_, row) in enumerate(table) if index.find(row.cell(name_column)))
    titles, start = _header(table[:first], column)
    # Files that were joined repeat their titles.
    table[first:] = [(n, row) for n, row in table[first:] if [*map(str.lower, row)] != titles]
    body = [row for _, row in table[first:]]
    distinct = len({row[0] for row in body}) == len(body)
    if titles[1:] and name_column and distinct and has_row_names(titles, body):
        titles = ["", *titles]
    label_column = _label_column(where, table[first:], titles, name_column, column)
    split_column = titles.index("split") if "split" in titles else None

    found: dict[int, tuple[str, bool]] = {}
    unmatched, unlabelled = [], []
    for line, row in table[start:]:
        cell, label = row.cell(name_column), _label(row.cell(label_column))
        matches, at = index.find(cell), f"{where}, line {line}"
        if len(matches) > 1:
            example = printable(names[min(matches)])
            raise ValueError(
                f"{at}: {cell!r:.200} fits {len(matches)} files. Give a path, as {example}."
            )
        if not matches:
            unmatched.append(cell)
        elif is_missing(label):
            unlabelled.append(cell)
        else:
            split = "train" if split_column is None else row.cell(split_column).lower()
            if split not in _SPLITS:
                raise ValueError(f"{at}: the split must be train or test, not {split!r:.40}.")
            if found.setdefault(min(matches), entry := (label, _SPLITS[split])) != entry:
                raise ValueError(f"{at}: {cell!r:.200} appears again, with another label or split.")
    for cells, trouble in ((unmatched, "name no readable file"), (unlabelled, "have no label")):
        if cells:
            shown = [cell[:200] for cell in cells[:5]]
            message = f"{len(cells)} row(s) of {where} {trouble} and were left out: {shown}."
            warnings.warn(message, DataWarning, stacklevel=2)
    rows = sorted(found)
    labels = [found[row][0] for row in rows]
    _check_spelling(where, labels)
    return Labels(rows, labels, None if split_column is None else [found[r][1] for r in rows])


def _lines(path: Path, encoding: str | None) -> list[str]:
    where, lines, size = printable(path), [], 0
    check_encoding(encoding)

    def note(kind: str) -> None:
        warnings.warn(f"{kind} It concerns {where}.", DataWarning, stacklevel=5)

    try:
        for line in read_lines(path, encoding, note) if path.stat().st_size <= MAX_BYTES else ():
            lines.append(line)
            if (size := size + len(line)) > MAX_BYTES:
                break
    except Damaged as error:
        raise ValueError(f"{where} is damaged or no table: {error}. Save it as CSV.") from error
    if max(size, path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"{where} is larger than the limit of {MAX_BYTES:,} bytes.")
    return lines


def _parse(where: str, lines: list[str], names: _Names) -> tuple[_Table, int]:
    """Numbered rows and the names' column, under the separator that finds most files."""
    best: tuple[float, _Table, int] = 0, [], 0
    for separator in SEPARATORS:
        try:
            table = [(line, _Row(row)) for line, row in split_cells(lines, separator)]
        except Damaged:
            continue
        rows, columns = [row for _, row in table], defaultdict[int, set[str]](set)
        for row in (row for row in rows if sum(map(bool, row)) > 1):
            for column, cell in enumerate(row):
                columns[column].add(cell)
        untitled = rows and (not rows[0][0] or (rows[0][1:] and has_row_names(rows[0], rows[1:])))
        for column, cells in columns.items() if len(columns) <= 1000 else ():
            # Row numbers and classes can pass for the stems of files such as 7.wav.
            score: float = sum(1 + (not x.isdecimal()) + ("." in x) for x in cells if names.find(x))
            if column == 0 and untitled:
                score /= 2
            if score > best[0]:
                best = score, table, column
    if not best[0]:
        raise ValueError(
            f"No row of {where} holds a file's name and a label. "
            f"Write rows such as: {printable(next(iter(names.exact)))},my label"
        )
    return best[1:]


def _header(above: _Table, column: str | None) -> tuple[list[str], int]:
    """The titles, if any, and where the data start. A heading may stand above the titles."""
    known = {*_LABEL_TITLES, "split"} if column is None else {column.lower()}
    rows = [[cell.lower() for cell in row] for _, row in above]
    titled = [n for n, row in enumerate(rows) if known & set(row)]
    titled = titled or [n for n, row in enumerate(rows) if sum(map(bool, row)) > 1]
    return (rows[titled[0]], titled[0] + 1) if titled else ([], len(rows))


def _label_column(
    where: str, table: _Table, titles: list[str], name_column: int, column: str | None
) -> int:
    filled = {n for _, row in table for n, cell in enumerate(row) if cell}
    others = [n for n in filled if n != name_column and titles[n : n + 1] != ["split"]]
    wanted = _LABEL_TITLES if column is None else (column.lower(),)
    for title in wanted:
        if titles.count(title) == 1 and titles.index(title) != name_column:
            chosen = titles.index(title)
            break
    else:
        if column is not None or len(others) != 1:
            raise ValueError(
                f"Cannot tell which column of {where} holds the labels; its titles are "
                f'{titles!r:.400}. Title one column "{column or "label"}".'
            )
        chosen = others[0]
    titled = max((n + 1 for n, title in enumerate(titles) if title), default=0)
    for line, row in table:
        if titles and any(row[titled:]):
            raise ValueError(
                f"{where}, line {line}: there are more cells than titles. "
                "Put quotes around a label that holds the separator."
            )
        if re.search("[\r\n]", row.cell(chosen) + row.cell(name_column)):
            raise ValueError(
                f"{where}, line {line}: a name or label spans several lines, as when a quote "
                "is never closed. Keep each on one line."
            )
    return chosen


def _label(cell: str) -> str:
    """Spreadsheets and pandas write a whole number as 3 or as 3.0."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", unicodedata.normalize("NFC", cell))


def _check_spelling(where: str, labels: list[str]) -> None:
    """Warn, since "a" and "A" may be two classes or one."""
    seen: dict[str, str] = {}
    for label in sorted(set(labels)):
        if (other := seen.setdefault(label.casefold(), label)) != label:
            message = f"{where} has the labels {other!r} and {label!r}. They count as two classes."
            warnings.warn(message, DataWarning, stacklevel=3)


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/").removeprefix("./")
