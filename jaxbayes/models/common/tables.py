"""Delimited text tables as people save them. What cannot be told from the file is an error."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxbayes.core.storage import PathLike
from jaxbayes.models.common.fields import CELL_ERROR, INTEGER, NUMBER, Fields
from jaxbayes.models.common.files import read_lines

_SEPARATORS = ("::", "\t", ";", ",", "|", " ")
_BLANK = re.compile(r'[\s,;|"]*')
_OPEN_QUOTE = re.compile(r'(^|[,;:|\t])\s?"([^"]|"")*+$')
_SAMPLE = 500
Row = tuple[int, list[str]]


class Column(NamedTuple):
    """A column that a reader wants, and the names that it goes by in headers."""

    role: str
    names: tuple[str, ...]
    numeric: bool = False

    def is_called(self, text: str) -> bool:
        name = re.sub(r"[\W_]", "", text.lower())
        pattern = rf"(book|movie)?({'|'.join(self.names)})(node)?(id|name|s)?"
        return bool(re.fullmatch(pattern, name))


def _split(line: str, separator: str) -> list[str]:
    if '"' not in line:
        fields = line.split() if separator == " " else line.split(separator)
    else:
        line = line.replace("\t", " ").strip() if separator == " " else line.rstrip("\n")
        mark = separator if len(separator) == 1 else "\x1f"
        reader = csv.reader([line.replace(separator, mark)], delimiter=mark, skipinitialspace=True)
        try:
            fields = [field.replace(mark, separator) for field in next(reader)]
        except csv.Error:
            fields = [line]
    return [field.strip() for field in fields]


def _records(path: PathLike, comments: str) -> Iterator[tuple[int, str]]:
    """Lines that are not blank, joined where a quoted field holds a line break."""
    lines = enumerate(read_lines(path), 1)
    for number, line in lines:
        if line.startswith("%%MatrixMarket"):
            raise ValueError(f"{path} is a Matrix Market file. Read it with scipy.io.mmread.")
        if '"' in line and line.lstrip()[0] not in comments:
            rest = line
            while rest.count('"') % 2 and _OPEN_QUOTE.search(rest):
                more = next(lines, None)
                if more is None or len(line) > 2**16:
                    raise ValueError(f"{path}, line {number}: a quote is never closed. Close it.")
                line, rest = line + more[1], '"' + more[1]
        if not _BLANK.fullmatch(line):
            yield number, line


def _detect_separator(path: PathLike, lines: list[tuple[int, str]], wanted: int) -> str:
    """The separator that gives the most lines one width; between equals, the most numbers."""

    def merit(separator: str) -> tuple[int, int]:
        rows = [row for _, line in lines if len(row := _split(line, separator)) >= wanted]
        width, count = max(Counter(map(len, rows)).items(), key=lambda x: x[1], default=(0, 0))
        cells = [x for row in rows if len(row) == width for x in row[:wanted]]
        numbers = sum(map(bool, map(NUMBER.fullmatch, cells)))
        # Titles often hold spaces, so a real separator wins unless spaces fit many more lines.
        return count >= len(lines) / 2, numbers * 2 + count * (1 if separator == " " else 2)

    merits = {separator: merit(separator) for separator in _SEPARATORS}
    best = max(merits, key=merits.__getitem__)
    if not merits[best][1]:
        raise ValueError(
            f"{path}, line {lines[-1][0]}: no comma, semicolon, tab, space or :: splits "
            f"{lines[-1][1].strip()!r:.60} into {wanted} columns. Pass separator=."
        )
    return best


def _filled(fields: list[str]) -> int:
    """The width without the empty cells that spreadsheets add on the right."""
    return max((place + 1 for place, field in enumerate(fields) if field), default=0)


def _find_start(
    path: PathLike, rows: list[Row], wanted: Sequence[Column], names: list[str], header: bool | None
) -> tuple[int, bool | None]:
    """The first row after any title, and whether it is a header: None if only the data can tell."""
    body = [fields for _, fields in rows[len(rows) // 2 :]]
    width = Counter(map(len, body)).most_common(1)[0][0]
    whole = [fields for fields in body if len(fields) == width]
    numeric = {n for n in range(width) if all(NUMBER.fullmatch(fields[n]) for fields in whole)}

    def holds_data(fields: list[str]) -> bool:
        found = [bool(NUMBER.fullmatch(x)) for place, x in enumerate(fields) if place in numeric]
        return any(found) and ((len(fields) == width and all(fields[: len(wanted)])) or all(found))

    first = next((i for i, (_, fields) in enumerate(rows) if holds_data(fields)), len(rows))
    if header is not False:
        for index, (_, fields) in enumerate(rows[: min(first + 1, 20)]):
            known = all(any(map(column.is_called, fields)) for column in wanted)
            if known or (names and set(names) <= set(fields)):
                return index, True
    if numeric:
        # Full rows above the first number are a header, unless several or their ids recur.
        full = [i for i in range(first) if len(rows[i][1]) == width]
        full = [i for i in full if sum(map(bool, rows[i][1])) >= len(wanted)]
        if not full:
            pandas = rows[first][1] == ["", *map(str, range(width - 1))]
            return first, pandas if header is None else header
        top = rows[full[0]][1]
        later = {x for _, fields in rows[full[0] + 1 :] if fields != top for x in fields if x}
        if header or (header is None and len(full) == 1 and later.isdisjoint(top)):
            return full[-1], True
        return full[0], header
    for index, (_, fields) in enumerate(rows):
        if len(fields) == width and _filled(fields) >= len(wanted):
            return index, header
        if _filled(fields) >= len(wanted) and not header:
            return index, False  # Not plainly a title, so the rows' widths are reported as unequal.
    raise ValueError(f"{path} has no row with {len(wanted)} columns. Check the separator.")


def _places(
    where: str, top: list[str] | None, wanted: Sequence[Column], given: Sequence[str | int] | None
) -> list[int]:
    if given is not None:
        for name in given:
            if isinstance(name, str) and (top or []).count(name) != 1:
                raise ValueError(
                    f"{where}: there is not one column {name!r} in the header {top!r:.200}."
                )
        places = [(top or []).index(x) if isinstance(x, str) else x for x in given]
        if len(set(places)) != len(wanted) or len(places) != len(wanted) or min(places) < 0:
            roles = ", ".join(column.role for column in wanted)
            raise ValueError(f"columns must name the {roles}, but it is {given!r}.")
        return places
    if top is None:
        return list(range(len(wanted)))
    found = [[place for place, x in enumerate(top) if column.is_called(x)] for column in wanted]
    named = [place for place, text in enumerate(top) if text and text != "Unnamed: 0"]
    if all(len(places) == 1 for places in found):
        return [places[0] for places in found]
    usual = named[: len(wanted)]
    in_order = all(not f or u in f for u, f in zip(usual, found, strict=False))
    counted = usual and re.fullmatch(r"id|index|row|no\.?|#", top[usual[0]].lower())
    if len(usual) == len(wanted) and in_order and not (counted and len(named) > len(wanted)):
        return usual
    roles = ", ".join(column.role for column in wanted)
    raise ValueError(f"{where}: which of {top!r:.200} are the {roles}? Pass columns=({roles}).")


def _first_ids_recur(left: Fields, right: Fields) -> bool:
    """Whether the first row shares an id with another, as a header would not."""
    return any(
        column.codes.count(0) > 1 or next(iter(column.texts)) in other.texts
        for column, other in ((left, right), (right, left))
    )


def read_table(
    path: PathLike,
    wanted: Sequence[Column],
    columns: Sequence[str | int] | None,
    separator: str | None,
    header: bool | None,
    comments: str | None,
) -> list[Fields]:
    """The wanted columns of a file."""
    marks = "#%" if comments is None else comments
    doubtful: list[tuple[int, str]] = []

    def content() -> Iterator[tuple[int, str]]:
        for number, line in _records(path, marks):
            if (text := line.lstrip())[0] not in marks or CELL_ERROR.match(text):
                yield number, line
            elif comments is None and text[1:2].isalnum() and len(doubtful) < _SAMPLE:
                doubtful.append((number, line))

    lines = content()
    sample = list(itertools.islice(lines, _SAMPLE))
    if not sample:
        raise ValueError(f'{path} holds no rows. If its ids start with # or %, pass comments="".')
    separator = separator or _detect_separator(path, sample, len(wanted))
    rows = [(number, _split(line, separator)) for number, line in sample]
    names = [name for name in columns or () if isinstance(name, str)]
    start, header = _find_start(path, rows, wanted, names, header)
    first_line, top = rows[start]
    places = _places(f"{path}, line {first_line}", top if header else None, wanted, columns)
    table = [Fields(str(path), column.role) for column in wanted]
    rest = ((number, _split(line, separator)) for number, line in lines)
    width, least = _filled(top) if header else len(top), max(places) + 1
    for number, fields in itertools.chain(rows[start + bool(header) :], rest):
        if header and fields == top:  # Files that were joined repeat their header.
            continue
        short = len(fields) < (width if separator == " " or not header else 0)
        if len(fields) < least or short or (len(fields) > width and _filled(fields) > width):
            raise ValueError(
                f"{path}, line {number}: it has {len(fields)} fields, where line {first_line} has "
                f"{width} and {least} are needed. Quote any field that holds the separator "
                f"{separator!r}, as a decimal comma may, or correct the row."
            )
        for column, place in zip(table, places, strict=True):
            column.add(fields[place], number)
    if not table[0].codes:
        raise ValueError(f"{path} has a header but no rows.")
    if header is None and not _first_ids_recur(*table[:2]):
        raise ValueError(
            f"{path}, line {first_line}: {top!r:.80} could be a header or a row of ids. "
            "Pass header=True or header=False."
        )
    for number, line in doubtful:
        fits = len(_split(line, separator)) == width and number > first_line * bool(header)
        if fits and not all(map(INTEGER.fullmatch, table[0].texts)):
            raise ValueError(
                f"{path}, line {number}: {line.strip()!r:.60} could be a comment or a row. Pass "
                'comments="#%" to skip such lines, or comments="" to read them.'
            )
    return table
