"""A column of a text table, and its meaning as ids or as numbers."""

import itertools
import re
from array import array
from typing import NoReturn

import numpy as np

from jaxbayes.models.common.ids import as_ids, first_damaged

INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,99})([.,]0{1,2})?")
"""As a program writes one. With a leading zero or plus, digits are a code and stay a string."""
_FORM = (
    r"[-+−]?(?=[{0}]?[0-9])([1-9][0-9]{{0,2}}([{1}'’\xa0\u202f][0-9]{{3}})++|[0-9]*+)"
    r"([{0}][0-9]*+)?([eE][-+]?[0-9]{{1,2}})?"
)
_DECIMAL = {marks[0]: re.compile(_FORM.format(*marks)) for marks in (".,", ",.")}
is_number = re.compile("|".join(form.pattern for form in _DECIMAL.values())).fullmatch


def as_number(text: str, mark: str) -> float | None:
    """The value, if the text fits this decimal mark."""
    digits = re.sub(f"[^-0-9eE{mark}]", "", text.replace("−", "-")).replace(",", ".")
    return float(digits) if _DECIMAL[mark].fullmatch(text) else None


class Fields:
    """Each distinct text is held once, with the line where it first stands, which is its code."""

    def __init__(self, path: str, role: str, separator: str) -> None:
        self.path, self.role, self.separator = path, role, separator
        self.lines, self.codes = dict[str, int](), array("i")

    def refuse(self, text: str, cause: str) -> NoReturn:
        where = f"{self.path}, line {self.lines[text]}"
        raise ValueError(f"{where}: the {self.role} {text!r:.40} {cause}")

    def _spread(self, distinct: np.ndarray) -> np.ndarray:
        return distinct[np.searchsorted(list(self.lines.values()), self.codes)]

    def integers(self) -> bool:
        return all(map(INTEGER.fullmatch, self.lines))

    def ids(self, integers: bool = True) -> np.ndarray:
        """Integers if all are and `integers` allows it, and otherwise strings."""
        if integers and self.integers():
            return self._spread(as_ids([int(re.split("[.,]", x)[0]) for x in self.lines], "ids"))
        if damaged := first_damaged(self.lines):
            self.refuse(*damaged)
        return self._spread(np.array(list(self.lines), object))

    def numbers(self, decimal: str | None) -> np.ndarray:
        if decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", but it is {decimal!r}.')
        readings = [[as_number(text, mark) for text in self.lines] for mark in decimal or ".,"]
        fits = [values for values in readings if None not in values]
        # Without semicolons or a bare 950 beside it, 1.200 is a program's three decimals.
        padded = self.separator != ";" and all("." in text for text in self.lines)
        if fits and (fits[0] == fits[-1] or padded):
            return self._spread(np.array(fits[0]))
        for text in itertools.filterfalse(is_number, self.lines):
            self.refuse(text, "is not a number. Correct it, or delete the row.")
        place = max((values.index(None) for values in readings if None in values), default=None)
        self.refuse(
            next(t for t in list(self.lines)[place:] if "." in t or "," in t),
            "has a mark that is ambiguous: it could be for decimals or thousands. Write all "
            'numbers one way, and pass decimal="." or decimal=",".',
        )
