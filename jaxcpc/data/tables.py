"""What tables of readings and of labels share: separators, cells, row names and missing values."""

import csv
from collections.abc import Iterable, Iterator, Sequence

from jaxcpc.data.source import Damaged

SEPARATORS = "\t;|, "
"""In order of preference. Commas come late, since they may be decimal marks."""
_MISSING = {"", "n/a", "nan", "null", "<na>", "#n/a", "#div/0!", "#name?", "#ref!", "#value!"}


def split_cells(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the number of its last line. May raise `Damaged`."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise Damaged(f"line {reader.line_num} cannot be split ({error}); check quotes") from error


def has_row_names(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """R, and pandas if asked, start each row with a name and give that column no title.

    Rows that merely end in a separator are one cell longer than their titles too.
    """
    return {len(row) for row in rows} == {len(titles) + 1} and any(row[-1] for row in rows)


def is_missing(cell: str) -> bool:
    """Whether R, pandas, a database or a spreadsheet writes this for no value. "Na" is a value."""
    return cell.lower() in _MISSING or cell in ("NA", r"\N")
