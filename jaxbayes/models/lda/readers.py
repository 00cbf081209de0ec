"""The two usual bag-of-words file formats, and their vocabulary files."""

import itertools
import re
from array import array
from typing import TYPE_CHECKING, Any

from jaxbayes.core.storage import PathLike
from jaxbayes.models.common import files, matrix_market
from jaxbayes.models.lda.corpus import as_counts

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MOST_EMPTY = 10**7  # documents; each takes memory, though no room in a file
_NUMBER = r"[0-9]{1,9}"
_ENTRY = re.compile(rf"({_NUMBER}):({_NUMBER})(?:\.0*)?")  # gensim writes counts as floats.


def _open(path: PathLike, encoding: str | None) -> tuple[Any, files.Lines]:
    """A Matrix Market file's matrix, or else the lines that are neither blank nor comments."""
    matrix, lines = matrix_market.read(path, files.read_lines(path, encoding))
    return matrix, ((n, text) for n, line in lines if (text := line.strip())[:1] not in "#%")


def _counts(path: PathLike, entries: Any, shape: tuple[int, int]) -> "csr_array":
    from scipy import sparse

    try:
        if shape[0] > (matrix := sparse.coo_array(entries, shape=shape)).nnz + _MOST_EMPTY:
            raise ValueError(f"over {_MOST_EMPTY:,} of its documents would be empty. Correct it.")
        return as_counts(matrix)[0]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_ldac(
    path: PathLike, *, num_words: int | None = None, encoding: str | None = None
) -> "csr_array":
    """Counts from an LDA-C file: one document a line, `distinct_words id:count id:count ...`.

    Word ids count from 0. An empty document is the line `0`. The format does not record the size
    of the vocabulary, so pass `num_words` if the last words may not occur.
    """
    matrix, lines = _open(path, encoding)
    if matrix is not None:
        entries = matrix.data, matrix.coords
        return _counts(path, entries, (matrix.shape[0], num_words or matrix.shape[1]))
    rows, columns, values, documents = array("i"), array("i"), array("i"), 0
    for number, line in lines:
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
    return _counts(path, (values, (rows, columns)), shape)


def read_uci(path: PathLike, *, encoding: str | None = None) -> "csr_array":
    """Counts from a UCI bag-of-words (`docword`) file, or from Matrix Market.

    Three lines give the numbers of documents, words and entries. Each entry is then a line
    `document word count`, with ids that count from 1.
    """
    (matrix, lines), sizes = _open(path, encoding), list[str]()
    if matrix is None:
        for what in ("documents", "words", "entries"):
            number, line = next(lines, (len(sizes) + 1, ""))
            if not re.fullmatch(_NUMBER, line):
                raise ValueError(f"{path}, line {number}: a UCI file gives the number of {what}.")
            sizes.append(line)
        matrix = matrix_market.parse(str(path), itertools.chain([(number, " ".join(sizes))], lines))
    return _counts(path, matrix, matrix.shape)


def read_vocabulary(path: PathLike, *, encoding: str | None = None) -> list[str]:
    """One word a line. Nothing is a comment, because `#` can start a word."""
    words = [line.strip() for _, line in files.read_lines(path, encoding)]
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
