"""A column of a text table, and its meaning as ids or as numbers."""

import re
from array import array
from typing import NoReturn

import numpy as np

from jaxbayes.models.common.ids import as_ids

INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,99})([.,]0{1,2})?")
"""As a program writes one. With a leading zero or plus, digits are a code and stay a string."""
NUMBER = re.compile(r"[-+−]?([0-9]++[.,]?[0-9]*+|[.,][0-9]+)([eE][-+]?[0-9]{1,2})?")
_GROUPED = re.compile(r"[-+−]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_SHORTENED = re.compile(r"[0-9]([.,][0-9]+)?E\+[0-9]+")
CELL_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")
"""What a spreadsheet writes for a failed formula. It starts like a comment, but is none."""
_MISSING = {"", "-", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "inf", "None", r"\N"}


class Fields:
    """Each distinct text is held once, with the line where it first stands."""

    def __init__(self, path: str, role: str) -> None:
        self.path, self.role = path, role
        self.texts: dict[str, int] = {}
        self.lines: list[int] = []
        self.codes = array("i")

    def add(self, text: str, line: int) -> None:
        code = self.texts.setdefault(text, len(self.lines))
        if code == len(self.lines):
            self.lines.append(line)
        self.codes.append(code)

    def refuse(self, text: str, cause: str) -> NoReturn:
        line = self.lines[self.texts[text]]
        raise ValueError(f"{self.path}, line {line}: the {self.role} {text!r:.40} {cause}")

    def integers(self) -> bool:
        """Whether every id is an integer. Refuses ids that are missing or were damaged."""
        others = [text for text in self.texts if not INTEGER.fullmatch(text)]
        for text in others:
            doubtful = text in _MISSING and len(others) <= len(self.texts) / 2
            if not text or doubtful or CELL_ERROR.fullmatch(text):
                self.refuse(text, "is missing. Fill it in, or delete the row.")
            if _SHORTENED.fullmatch(text):
                self.refuse(text, "was shortened by a spreadsheet. Export the column as text.")
        return not others

    def ids(self, integers: bool = True) -> np.ndarray:
        """Integers if all are and `integers` allows it, and otherwise strings."""
        if self.integers() and integers:
            distinct = as_ids([int(re.split("[.,]", text)[0]) for text in self.texts], self.role)
        else:
            distinct = np.array(list(self.texts), object)
        return distinct[np.asarray(self.codes)]

    def numbers(self, decimal: str | None) -> np.ndarray:
        if decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", but it is {decimal!r}.')
        for text in self.texts:
            if not NUMBER.fullmatch(text):
                self.refuse(text, "is not a number. Correct it, or delete the row.")
        plain = [text for text in self.texts if not _GROUPED.fullmatch(text)]
        mark = decimal or ("," if any("," in text for text in plain) else ".")
        grouping = "." if mark == "," else ","
        for text in self.texts:
            if grouping in text and not (decimal and _GROUPED.fullmatch(text)):
                self.refuse(
                    text,
                    f'has "{grouping}", which could mark decimals or thousands. Write all numbers '
                    'one way, and pass decimal="." or decimal=",".',
                )
        cleaned = (t.replace(grouping, "").replace(mark, ".").replace("−", "-") for t in self.texts)
        return np.array([float(text) for text in cleaned])[np.asarray(self.codes)]
