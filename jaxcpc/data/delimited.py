"""The columns of a CSV file of readings: its separator, its titles and its numbers."""

import datetime
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxcpc.data.source import Damaged
from jaxcpc.data.tables import SEPARATORS, has_row_names, is_missing, split_cells

HEAD_LINES, BLOCK_CELLS = 200, 500_000
_NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|[-+]?inf(inity)?", re.IGNORECASE)
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_DECORATED = re.compile(
    r"[-+−(]?[$€£]? ?-?\d+([,' \xa0\u202f]\d{3}|\.\d{3}(?=[.,]))*([.,]\d+)? ?[^\d\s]{0,5}"
)


class Column(NamedTuple):
    title: str
    values: np.ndarray | None
    """float64, with NaN where a value is missing. None for text."""
    dated: bool = False
    """Whether the values were dates."""
    fault: str = ""
    """Why the column cannot be used, although it seems to hold numbers."""


class ColumnParser:
    """Turns a column's cells into numbers a block at a time, and then decides what it is."""

    def __init__(self, title: str, unit: str) -> None:
        self.title, self._unit, self._blocks = title, unit, [np.zeros(0)]
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, cells: Sequence[str], places: Sequence[int]) -> None:
        try:
            if "_" in "".join(cells):  # Python would read 2024_01 as a number.
                raise ValueError
            values = np.array(cells, np.float64)
            self._counts["number"] += int(np.isfinite(values).sum())
            pointed = next((n for n, cell in enumerate(cells) if "." in cell), None)
            if pointed is not None:
                self._first.setdefault("point", self._name(cells[pointed], places[pointed]))
        except ValueError:
            values = np.array(list(map(self._value, cells, places)))
        self._blocks.append(values)

    def has_decimal_commas(self) -> bool:
        return "comma" in self._first

    def column(self, decimal_commas: bool) -> Column:
        """`decimal_commas` tells that some comma of the table cannot be a thousands mark."""
        counts, first, values = self._counts, self._first, np.concatenate(self._blocks)
        if 2 * counts["date"] > counts.total():
            stray = first.get("word", "")
            return Column(self.title, values, True, stray and f"{stray} is no date")
        if 2 * (counts["number"] + counts["decorated"]) < counts.total():
            return Column(self.title, None)
        strays = [first[kind] for kind in ("decorated", "word", "date") if kind in first]
        fault = ""
        if strays:
            fault = f"{strays[0]} is no plain number; correct it, or leave out that column"
        elif "point" in first and ("comma" in first or "grouped" in first):
            comma = first.get("comma") or first["grouped"]
            fault = f"{comma} has a comma and {first['point']} a point; remove thousands marks"
        elif "grouped" in first and not decimal_commas:
            fault = (
                f"{first['grouped']} may have a decimal comma or a thousands mark; save the "
                "file with decimal points and no thousands marks"
            )
        return Column(self.title, values, fault=fault)

    def _value(self, cell: str, place: int) -> float:
        if is_missing(cell) or cell in ("?", "-", "None", "NaT"):
            return np.nan
        if _NUMBER.fullmatch(cell):
            kind, value = "number", float(cell.replace(",", ".").replace("−", "-"))
            mark = "point" if "." in cell else "comma" if "," in cell else kind
            mark = "grouped" if mark == "comma" and _GROUPED.fullmatch(cell) else mark
        elif (value := iso_seconds(cell)) == value:
            kind = mark = "date"
        else:
            kind = mark = "decorated" if _DECORATED.fullmatch(cell) else "word"
        self._counts[kind] += 1
        if mark not in self._first:
            self._first[mark] = self._name(cell, place)
        return value

    def _name(self, cell: str, place: int) -> str:
        return f"{cell[:40]!r} in {self._unit} {place}, column {self.title!r},"


def read_columns(lines: Iterator[str]) -> tuple[list[Column], bool]:
    """A file's columns, and whether it gives their titles. May raise `Damaged`."""
    lines = ("\n" if line.startswith("sep=") else line for line in lines)
    head = list(itertools.islice(lines, HEAD_LINES))
    separator = _separator(head)
    clean = _cleaner(separator)
    sample = list(split_cells(map(clean, head), separator))
    start, width, titles = _top(sample)
    parsers = [ColumnParser(title, "line") for title in titles or map(str, range(1, width + 1))]
    every = split_cells(map(clean, itertools.chain(head, lines)), separator)
    below = itertools.islice(every, start, None)
    rows = (row for row in below if len(row[1]) == width or not row[1][0].startswith("#"))
    while block := list(itertools.islice(rows, max(BLOCK_CELLS // width, 1))):
        for line, cells in block:
            if len(cells) != width:
                if any(cells[width:]) or (len(cells) < width and parsers[len(cells)].title):
                    raise Damaged(f"line {line} has {len(cells)} cells, and most have {width}")
                cells[:] = (cells + [""] * width)[:width]
        places, table = zip(*block, strict=True)
        for parser, column in zip(parsers, zip(*table, strict=True), strict=True):
            parser.add(column, places)
    decimal_commas = any(parser.has_decimal_commas() for parser in parsers)
    return [parser.column(decimal_commas) for parser in parsers], titles is not None


def _separator(head: list[str]) -> str:
    """The first that splits most lines."""
    lines = [line for line in head if line.strip()]
    for separator in SEPARATORS.strip(" "):
        if 2 * sum(len(cells) > 1 for _, cells in split_cells(lines, separator)) > len(lines):
            # One titled column of decimal commas has no comma in its title.
            pairs = all(re.fullmatch(r"[-+]?\d+(,\d+)?\s*", line) for line in lines[1:])
            if separator != "," or "," in lines[0] or not pairs:
                return separator
    return " " if 2 * sum(" " in line.strip() for line in lines) > len(lines) else "\t"


def _cleaner(separator: str) -> Callable[[str], str]:
    """A row of empty cells is a time step at which everything is missing, so it must be kept."""

    def clean(line: str) -> str:
        bare = line.strip(" \r\n")
        if bare and not bare.strip(separator + '" '):
            return "NaN" + bare.replace('"', "")
        return bare if separator == " " else line

    return clean


def _top(sample: list[tuple[int, list[str]]]) -> tuple[int, int, list[str] | None]:
    """The first row of readings, their width, and the titles above them if there are any."""
    rows = [cells for _, cells in sample]
    numeric = [cells for cells in rows if any(map(_NUMBER.fullmatch, cells))]
    if not numeric:
        raise Damaged(f"its first {HEAD_LINES} lines hold no column of plain numbers")
    width = Counter(map(len, reversed(numeric))).most_common(1)[0][0]
    table = [cells for cells in numeric if len(cells) == width]
    # Dates count as numbers here, so that a word above them marks the titles.
    dated = [[any(map(str.isdigit, cell[:2])) or is_missing(cell) for cell in row] for row in table]
    plain = np.mean(dated, 0) > 0.5

    def holds_readings(cells: list[str]) -> bool:
        if len(cells) != width or not any(map(_NUMBER.fullmatch, cells)):
            return False
        numbered = list(filter(None, cells)) == list(map(str, range(sum(map(bool, cells)))))
        if numbered and width > 1 and cells is rows[0]:  # As pandas titles unnamed columns.
            return width == 2 and all(cells) and not any("." in "".join(row) for row in table)
        # Titles may be numbers after a first word, as in "time,400,410", but only in the top row.
        topmost = cells is next((row for row in rows if len(row) == width and all(row[1:])), None)
        is_word = cells[0][:1].isalpha() and not _is_value(cells[0].split()[-1])
        return not (topmost and plain[0] and is_word)

    start = next((index for index, cells in enumerate(rows) if holds_readings(cells)), 0)
    while start and len(rows[start - 1]) == width and not _is_title(rows[start - 1], plain):
        start -= 1
    above = [cells for cells in rows[max(start - 3, 0) : start] if abs(len(cells) - width) <= 1]
    if not above:
        return start, width, None
    # Of a heading, the titles and a row of units, the titles are the first of the fullest.
    titles = list(max(above, key=lambda cells: (len(cells) == width, sum(map(bool, cells)))))
    if len(titles) == width and not any(titles[1:]) and any(any(cells[1:]) for cells in table):
        return start, width, None  # A spreadsheet pads a heading to the width of its table.
    titles[0] = titles[0].lstrip("# ")
    if len(titles) > width:
        titles = titles[1:] if not titles[0] else titles[:-1]
    elif len(titles) < width:
        titles = ["", *titles] if has_row_names(titles, table) else [*titles, ""]
    return start, width, titles


def _is_value(cell: str) -> bool:
    return is_missing(cell) or bool(_NUMBER.fullmatch(cell))


def _is_title(cells: list[str], plain: np.ndarray) -> bool:
    """Whether a row above the first numbers is more than a time step with its values missing."""
    chosen = list(itertools.compress(cells, plain))
    return not all(is_missing(cell) or np.isfinite(iso_seconds(cell)) for cell in chosen)


def iso_seconds(cell: str) -> float:
    """An ISO date's time, or NaN. Dates in other forms are taken for text."""
    try:
        moment = datetime.datetime.fromisoformat(cell)
    except ValueError:
        return np.nan
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
