"""Delimited text tables. `csv` splits the cells, and what the file leaves open is an error."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from jaxbayes.models.common import layout
from jaxbayes.models.common.fields import Fields, is_number
from jaxbayes.models.common.files import Lines, PathLike
from jaxbayes.models.common.ids import CELL_ERROR

_SAMPLE = 500


def _split(
    path: PathLike, lines: Iterable[tuple[int, str]], separator: str, comments: str, skipped: list
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with its first line. Comments are added to `skipped`."""
    first, mark = 0, separator if len(separator) == 1 else "\x1f"

    def content() -> Iterator[str]:
        nonlocal first
        for number, line in lines:
            if first or (line.lstrip() or " ")[0] not in comments or CELL_ERROR.match(line):
                first = first or number
                if mark == " ":  # Any run of white space separates.
                    line = " ".join(line.split("\t" if '"' in line else None)).strip()
                yield line.replace(separator, mark)
            elif line.lstrip()[1:2].isalnum() and len(skipped) < _SAMPLE:
                skipped.append((number, line))
        if first:
            raise csv.Error

    try:
        for cells in csv.reader(content(), delimiter=mark, skipinitialspace=True):
            if any(cells := [cell.strip().replace(mark, separator) for cell in cells]):
                yield first, cells
            first = 0
    except csv.Error:
        raise ValueError(f"{path}, line {first}: a quote is never closed. Close it.") from None


def _is_whole(line: str, separator: str) -> bool:
    """Whether every quote in the line belongs to a cell that is quoted from end to end."""
    mark = r"\s" if separator == " " else re.escape(separator)
    return '"' not in re.sub(rf'(^|{mark}) ?"([^"]|"")*+"(?= *+$| ?{mark})', "", line.strip())


def _separator(path: PathLike, lines: list[tuple[int, str]], roles: layout.Roles) -> str:
    """The separator of a header with the usual titles, or the one that gives most lines one width.

    Spaces win only by the numbers they give. A file that two separators fit as well is refused.
    """
    lines = [(n, line.replace('"', "") if line.count('"') % 2 else line) for n, line in lines]
    wanted, ids = len(roles), slice(None if "\t" in lines[-1][1] else 2)

    def merit(separator: str) -> tuple[int, ...]:
        rows = []
        with contextlib.suppress(ValueError):
            rows = [x for _, x in _split(path, lines, separator, "", []) if len(x) >= wanted]
        count = max(Counter(map(len, rows)).values(), default=0)
        found = ([*map(is_number, row[:50])] for row in rows)
        numeric = sum(any(x[2:]) if wanted > 2 else all(x[ids]) for x in found) >= count / 2 > 0
        fits = count >= len(lines) / 2
        is_titled = separator != " " and any(all(layout.titled(x[:50], roles)) for x in rows[:20])
        is_whole = _is_whole(lines[-1][1], separator)
        # Spaces rival commas only where those could be decimal marks.
        is_likely = separator != " " or bool(re.search(r"[^,] -?\d+,\d+\s*$", lines[-1][1]))
        is_rare = separator in ("::", "\t")  # No id holds one, so it wins a tie.
        return is_titled, fits, numeric, fits and is_whole and is_likely, is_whole, count, is_rare

    merits = {separator: merit(separator) for separator in ("::", "\t", ";", ",", "|", " ")}
    best, rival, *_ = sorted(merits, key=merits.__getitem__, reverse=True)
    if not merits[best][-2]:
        raise ValueError(f"{path}, line {lines[-1][0]} has not {wanted} columns. Pass separator=.")
    if merits[best] == merits[rival]:
        raise ValueError(
            f"{path}, line {lines[-1][0]} could be split at {best!r} or at {rival!r}, and no "
            f"header says which. Pass separator={best!r} or separator={rival!r}."
        )
    return best


def read_table(
    path: PathLike,
    lines: Lines,
    roles: layout.Roles,
    columns: Sequence[str | int] | None,
    separator: str | None,
    header: bool | None,
    comments: str | None,
) -> list[Fields]:
    """The columns that play the `roles`."""
    marks, skipped = "#%" if comments is None else comments, list[tuple[int, str]]()
    lines, ahead = itertools.tee(lines)
    ahead = (x for x in ahead if x[1].strip().strip(' \t,;|"')[:1] not in marks)
    if not (sample := list(itertools.islice(ahead, _SAMPLE))):
        raise ValueError(f'{path} holds no rows. If its ids start with # or %, pass comments="".')
    del ahead  # Otherwise `tee` would keep every line.
    separator = separator or _separator(path, sample, roles)
    rest = _split(path, lines, separator, marks, skipped)
    numbers, rows = zip(*itertools.islice(rest, _SAMPLE), strict=True)
    opens_with_quote = {number for number, line in sample if line.startswith('"')}
    quoted = [number in opens_with_quote for number in numbers]
    names = {name for name in columns or () if isinstance(name, str)}
    start, header, titles = layout.find_header(rows, roles, names, header, quoted)
    first, top, start = numbers[start], rows[start], start + bool(header)
    places = layout.find_places(f"{path}, line {first}", titles, rows[start:], roles, columns)
    table = [Fields(str(path), role, separator) for role in roles]
    width = max((n + 1 for n, title in enumerate(titles) if title), default=len(top))
    least = max(max(places) + 1, width if separator == " " or not header else 0)
    for number, cells in itertools.chain(zip(numbers[start:], rows[start:], strict=True), rest):
        if cells == top and header:  # Files that were joined repeat their header.
            continue
        if len(cells) < least or any(cells[width:]):
            raise ValueError(
                f"{path}, line {number}: it has {len(cells)} fields, where line {first} has {width}"
                f" and {least} are needed. Quote any field that holds the separator {separator!r}, "
                "as a decimal comma may. Give row names a title, and a heading a # in front."
            )
        for column, place in zip(table, places, strict=True):
            column.codes.append(column.lines.setdefault(cells[place], number))
    layout.check_ids(table, roles, header)
    for number, line in skipped if comments is None and not table[0].integers() else ():
        if len(line.split(separator.strip(" ") or None)) == width and number > first * bool(header):
            raise ValueError(
                f"{path}, line {number}: {line.strip()!r:.60} could be a comment or a row. Pass "
                'comments="#%" to skip such lines, or comments="" to read them.'
            )
    return table
