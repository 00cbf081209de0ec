"""Where a table starts, and which of its columns are the ids and the rating."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from jaxbayes.models.common.fields import Fields, as_number, is_number
from jaxbayes.models.common.ids import MISSING

Rows = Sequence[list[str]]
Roles = dict[str, str]
"""For each wanted column, the titles that it goes by, as a regular expression."""
_TITLE = r"(?i)[\W_]*+(book|movie)?[\W_]*+(%s)[\W_]*+(node)?[\W_]*+(id|name|s)?[\W_]*+"
_TIME = re.compile(r"[0-9]{9,}(\.[0-9]*)?|(19|20)[0-9]{2}([0-9]{4})?")


def titled(row: list[str], roles: Roles) -> list[list[int]]:
    """For each role, the places in the row of the titles that it goes by."""
    return [[n for n, x in enumerate(row) if re.fullmatch(_TITLE % t, x)] for t in roles.values()]


def _counts(rows: Rows, least: int) -> bool:
    """Whether the first column numbers the rows, of which there are too many for chance."""
    base = bool(rows) and rows[0][0] == "1"
    return len(rows) >= least and all(row[0] == str(base + n) for n, row in enumerate(rows))


def find_header(
    rows: Rows, roles: Roles, names: set[str], header: bool | None, quoted: list[bool]
) -> tuple[int, bool | None, list[str]]:
    """The first row below any heading, whether it is a header if that is known, and the titles.

    Two signs tell the top rows from data: words above columns of numbers, and cells used only once.
    """
    width = Counter(map(len, body := rows[len(rows) // 2 :])).most_common(1)[0][0]
    columns = zip(*(row[:50] for row in body if len(row) == width), strict=True)
    numeric = [n for n, x in enumerate(columns) if 2 * len([*filter(is_number, x)]) > len(x)]
    above = [[row[n] for n in numeric if row[n:] and row[n] not in MISSING] for row in [*rows, []]]
    words = [not all(map(is_number, cells)) for cells in above]
    numbers = [any(map(is_number, cells)) for cells in above]
    uses = Counter(cell for row in set(map(tuple, rows)) for cell in set(row))

    known = None
    for index, row in enumerate(rows[:20] if header is not False else ()):
        if all(places := titled(row, roles)) or (names and names <= set(row)):
            known, header = index, True
        recurs = len(row) == width and not any(places) and any(uses[x] > 1 for x in row[:2])
        if index == known or (all(row[:width]) and (recurs or numbers[index] > words[index])):
            break
    for start, row in list(enumerate(rows))[known:]:
        (first, *others), below = filter(None, row), rows[start + 1 :]
        # R gives its row names no title, so its header is one cell short.
        is_short = header is not False and len(roles) <= len(row) == width - 1
        is_short &= len({x[0] for x in below}) == len(below) and any(x[-1] for x in below)
        is_ragged = (len(row) != width or len(others) + 1 < len(roles)) and not is_short
        is_heading = (is_ragged and words[start]) or ((is_ragged or header) and words[start + 1])
        is_alone = not others and (row[0] or width > 2)
        if start == known or not (is_heading or is_alone) or uses[first] > 1 or is_number(first):
            break

    if is_short and (row[0] == "V1" or (quoted[start] and quoted[-1]) or _counts(below, 8)):
        return start, True, ["", *row]
    # pandas leaves its index without a title, and numbers columns that have none.
    is_indexed = not row[0] and 0 in numeric and all(row[1:]) and width > len(roles)
    if header is None and is_indexed and (row[1:3] == ["0", "1"] or not numbers[start]):
        header = True
    elif header is None and numeric:
        is_unique = all(uses[x] == 1 for x in row if x) and not words[start + 1]
        header = words[start] and not numbers[start] and (is_unique or None)
    return start, header, row if header else []


def find_places(
    where: str, titles: list[str], rows: Rows, roles: Roles, given: Sequence[str | int] | None
) -> list[int]:
    """The columns as given, or by their titles, or else the first ones unless that is in doubt."""
    found, wanted = titled(titles, roles), ", ".join(roles)
    if not rows:
        raise ValueError(f"{where} is a header, but there are no rows.")
    if given is not None:
        unique = {title: n for n, title in enumerate(titles) if titles.count(title) == 1}
        places = [unique.get(x, -1) if isinstance(x, str) else x for x in given]
        if len(set(places)) == len(places) == len(roles) and min(places) >= 0:
            return places
        raise ValueError(f"{where}: columns must name the {wanted} in {titles!r:.200}: {given!r}.")
    if all(len(places) == 1 for places in found):
        return [place for (place,) in found]
    places = [n for n, x in enumerate(titles or roles) if x not in ("", "Unnamed: 0")][: len(roles)]
    in_order = all(not f or place in f for place, f in zip(places, found, strict=False))
    doubt = "The titles do not say."
    if len(places) < len(roles) or not in_order or (doubt := _doubt(titles, rows, places, found)):
        raise ValueError(
            f"{where}: which of {titles or rows[0]!r:.200} are the {wanted}? {doubt} "
            f"Pass columns=({wanted}), as titles or places from 0."
        )
    return places


def _doubt(titles: list[str], rows: Rows, places: list[int], found: list[list[int]]) -> str:
    """Why the first columns may not be the wanted ones."""
    if len(rows) > 2 and not any(map(is_number, rows[0])):  # It may be a header.
        rows = rows[1:]
    columns, last, is_rating = list(zip(*rows, strict=False))[:50], places[-1], len(places) == 3
    if len(columns) <= last:
        return ""  # The short row is reported by its line.
    has_more, titles = len(columns) > last + 1, titles or [""] * len(columns)
    times = [all(map(_TIME.fullmatch, cells)) for cells in columns[last : last + 2]]
    is_timed = times[0] and (has_more or len(columns[last][0]) > 8)
    is_timed |= bool(re.match(r"(?i)(timestamp|date|time|year)\b", titles[last]))
    rated = [n for n, title in enumerate(titles) if re.search("(?i)rating|score|stars", title)]
    if is_rating and not found[-1] and (is_timed or last not in (rated or places)):
        return "The third seems to be a time, or something other than the rating."
    is_index = re.fullmatch(r"(?i)id|index|row|no\.?|#", titles[places[0]])
    if has_more and (is_index or (_counts(rows, 8) and not (places[0] or times[1]))):
        return "The first seems to number the rows."
    is_list = found[-1] or (places[0] and _counts(rows, 1) and not has_more)
    if not is_list and _is_matrix(columns, narrowest=2 if is_rating and any(titles) else 3):
        return "It seems to be a matrix, and must be a list with one row for each entry."
    return ""


def _is_matrix(columns: list[tuple[str, ...]], narrowest: int) -> bool:
    """Whether numbers beside any row labels are on one scale, have a zero diagonal, or are wide."""
    has_labels = len(set(columns[0])) == (height := len(columns[0]))
    texts = [["0" if x in MISSING else x.replace(",", ".") for x in c] for c in columns]
    cells = np.array([[as_number(x, ".") for x in c] for c in texts[has_labels:]], float)
    tops = abs(cells[:, height > 2 :]).max(1)  # The first row may be a header of numbers.
    one_scale = tops.max() <= max(10, 2 * tops.min())
    return not np.isnan(cells).any() and (
        (one_scale and len(cells) >= (narrowest if has_labels else 4))
        or (len(cells) == height > 2 and not cells.diagonal().any())
        or len(cells) >= min(max(height, 5), 10)
    )


def check_ids(table: list[Fields], roles: Roles, header: bool | None) -> None:
    """Refuse a row of ids that may be a header: the first, or that of a file joined on."""
    (left, right), title = table[:2], re.compile(_TITLE % "|".join(roles.values()))
    one, other, top = next(iter(left.lines)), next(iter(right.lines)), left.codes[0]
    apart = (np.asarray(left.codes) == top) != (np.asarray(right.codes) == top)
    if header is None and not (apart.any() or one in right.lines or other in left.lines):
        left.refuse(one, "could be an id or start a header. Pass header=True or header=False.")
    titles = [{n: text for text, n in x.lines.items() if title.fullmatch(text)} for x in table]
    for line in sorted(set(titles[0]).intersection(*titles) - {top}):
        left.refuse(titles[0][line], "starts another header. Give joined files the same one.")
