"""The two usual bag-of-words file formats, and their vocabulary files."""

import re
from array import array
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxbayes.core.storage import PathLike
from jaxbayes.models.common.files import read_lines
from jaxbayes.models.lda.corpus import as_counts

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MOST_EMPTY = 10**7  # documents; each takes memory, though no room in a UCI file
_NUMBER = r"[0-9]{1,9}"
_COUNT = rf"({_NUMBER})(?:\.0*)?"  # gensim writes counts as floats.
_ENTRY = re.compile(rf"({_NUMBER}):{_COUNT}")
_TRIPLE = re.compile(rf"({_NUMBER})\s+({_NUMBER})\s+{_COUNT}")


def _content(path: PathLike) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(read_lines(path), 1):
        if (line := line.strip()) and line[0] not in "#%":
            yield number, line


def _matrix(
    path: PathLike, rows: array, columns: array, values: array, shape: tuple[int, int]
) -> "csr_array":
    from scipy import sparse

    entries = np.asarray(values), (np.asarray(rows), np.asarray(columns))
    try:
        return as_counts(sparse.coo_array(entries, shape=shape))[0]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_ldac(path: PathLike, *, num_words: int | None = None) -> "csr_array":
    """Counts from an LDA-C file: one document a line, `distinct_words id:count id:count ...`.

    Word ids count from 0. An empty document is the line `0`. The format does not record the size
    of the vocabulary, so pass `num_words` if the last words may not occur.
    """
    rows, columns, values, documents = array("i"), array("i"), array("i"), 0
    for number, line in _content(path):
        size, *fields = line.split()
        if not re.fullmatch(_NUMBER, size) or int(size) != len(fields):
            raise ValueError(
                f"{path}, line {number}: it starts with {size!r:.30} and has {len(fields)} more "
                "fields, but an LDA-C line starts with the number of its id:count pairs."
            )
        for field in fields:
            if not (entry := _ENTRY.fullmatch(field)):
                raise ValueError(
                    f"{path}, line {number}: {field!r:.30} is not id:count, with both whole "
                    "numbers of at least 0."
                )
            if num_words is not None and int(entry[1]) >= num_words:
                raise ValueError(
                    f"{path}, line {number}: word id {entry[1]} is beyond num_words={num_words}. "
                    "Ids count from 0."
                )
            rows.append(documents)
            columns.append(int(entry[1]))
            values.append(int(entry[2]))
        documents += 1
    if not documents:
        raise ValueError(f"{path} holds no documents.")
    shape = documents, num_words or max(columns, default=-1) + 1
    return _matrix(path, rows, columns, values, shape)


def read_uci(path: PathLike) -> "csr_array":
    """Counts from a UCI bag-of-words (`docword`) file.

    Three lines give the numbers of documents, words and entries. Each entry is then a line
    `document word count`, with ids that count from 1.
    """
    lines, sizes = _content(path), []
    for what in ("documents", "words", "entries"):
        number, line = next(lines, (None, ""))
        if not re.fullmatch(_NUMBER, line):
            where = f"line {number}" if number else "at its end"
            raise ValueError(
                f"{path}, {where}: a UCI file gives the number of {what} here, not {line!r:.30}."
            )
        sizes.append(int(line))
    rows, columns, values = array("i"), array("i"), array("i")
    for number, line in lines:
        entry = _TRIPLE.fullmatch(line)
        if not (entry and 1 <= int(entry[1]) <= sizes[0] and 1 <= int(entry[2]) <= sizes[1]):
            raise ValueError(
                f"{path}, line {number}: {line!r:.40} is not a document from 1 to {sizes[0]}, "
                f"a word from 1 to {sizes[1]} and a whole count of at least 0."
            )
        rows.append(int(entry[1]) - 1)
        columns.append(int(entry[2]) - 1)
        values.append(int(entry[3]))
    if len(values) != sizes[2]:
        raise ValueError(
            f"{path} announces {sizes[2]} entries but holds {len(values)}. If it is truncated, "
            "fetch it again; otherwise correct its third line."
        )
    if sizes[0] > len(values) + _MOST_EMPTY:
        raise ValueError(
            f"{path} announces {sizes[0]:,} documents but holds {len(values):,} entries, so over "
            f"{_MOST_EMPTY:,} would be empty. Correct its first line."
        )
    return _matrix(path, rows, columns, values, (sizes[0], sizes[1]))


def read_vocabulary(path: PathLike) -> list[str]:
    """One word a line. Nothing is a comment, because `#` can start a word."""
    words = [line.strip() for line in read_lines(path)]
    while words and not words[-1]:
        words.pop()
    if not words:
        raise ValueError(f"{path} holds no words.")
    if "" in words:
        raise ValueError(
            f"{path}, line {words.index('') + 1} is blank, so the later words' ids are in doubt. "
            "Delete the line, or give that word a name."
        )
    return words
