"""Matrix Market files, which SciPy reads once their first line is put right."""

import io
import itertools
import re
from typing import Any

from jaxbayes.models.common.files import Lines, PathLike

# SciPy reads as much of a line as it can, so "3,5" would be 3.
_ENTRY = re.compile(r"(\d++\s++\d++\s++)?[-+]?\d*+\.?\d*+([eE][-+]?\d+)?|\d++\s++\d++", re.ASCII)


def read(
    path: PathLike, lines: Lines, kinds: str = "real|pattern", mirror: bool = True
) -> tuple[Any, Lines]:
    """The sparse matrix if `lines` are Matrix Market, and otherwise None and the same lines."""
    first = next((line for line in lines if line[1].strip()), (1, ""))
    if not (banner := re.search(r"%\s*matrixmarket\s+(matrix[-a-z\s]*)", first[1].lower())):
        return None, itertools.chain([first], lines)
    if not re.search(kinds, kind := " ".join(banner[1].split()).replace("integer", "real")):
        raise ValueError(f"{path} is a Matrix Market {kind:.60}, but must be {kinds}.")
    if not mirror and "coordinate" in kind:
        kind = f"{kind.rpartition(' ')[0]} general"
    return parse(f"{path}, read as Matrix Market", lines, kind), lines


def parse(where: str, lines: Lines, kind: str = "matrix coordinate real general") -> Any:
    """The sparse matrix of a line of sizes and then a line for each entry."""
    from scipy.io import mminfo, mmread
    from scipy.sparse import coo_array

    body, last, entries = bytearray(f"%%MatrixMarket {kind}".encode()), 1, -1
    for number, line in lines:
        if not _ENTRY.fullmatch(line := re.split("[#%]", line)[0].strip()):
            raise ValueError(f"{where}, line {number}: {line!r:.40} is not an entry.")
        body += b"\n" * max(number - last, 1) + line.encode()
        last, entries = number, entries + bool(line)
    try:
        stated = mminfo(io.BytesIO(body := body + b"\n"))[2]
        if stated > 2 * entries or (stated != entries and "coordinate" in kind):
            raise ValueError(f"it announces {stated} entries but holds {entries}. Fetch it again.")
        return coo_array(mmread(io.BytesIO(body), spmatrix=False))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{where}: {str(error).replace('Line', 'line')}") from None
