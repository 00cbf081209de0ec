"""The cells of a delimited text file."""

import csv
from collections.abc import Iterable, Iterator

from jaxcpc.data.source import Damaged

SEPARATORS = "\t,;| "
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


def is_missing(cell: str) -> bool:
    """Whether R, pandas, a database or a spreadsheet writes this for no value. "Na" is a value."""
    return cell.lower() in _MISSING or cell in ("NA", r"\N")
