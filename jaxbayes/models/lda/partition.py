"""A corpus cut into cells, of which several at a time share no document and no word.

With P parts, cell (i, j) holds the tokens whose document is i and whose word is j, modulo P. The
cells (i, i + shift) of one shift touch disjoint rows of both count tables (Yan, Xu and Qi 2009).
"""

import math
from typing import NamedTuple

import numpy as np

from jaxbayes.core.trees import Array
from jaxbayes.models.lda.tokens import Corpus, Counts

LEAST_TOKENS = 100_000
"""A smaller corpus is swept in less time than it takes to hand its cells to threads."""
_CELL_TOKENS = 250_000
_MOST_PARTS = 8


def parts_for(tokens: int) -> int:
    """It ignores the machine's cores, so that the draws do too."""
    return min(_MOST_PARTS, max(2, 2 ** (math.isqrt(tokens // _CELL_TOKENS).bit_length() - 1)))


class Pieces(NamedTuple):
    """A chain's topics and counts, as the cells use them. A sweep replaces the lists' items."""

    topics: list[Array]
    """For each cell."""
    documents: list[Array]
    """For each part; likewise `words`."""
    words: list[Array]
    totals: np.ndarray


class Partition:
    """The cells of one corpus. They are padded to one shape, so one program serves them all."""

    def __init__(self, corpus: Corpus, parts: int) -> None:
        self.parts, self._corpus = parts, corpus
        rows, columns = (np.divmod(ids, parts) for ids in corpus[:2])
        cells = (rows[1] * parts + columns[1]).astype(np.uint8)
        sizes = np.bincount(cells, minlength=parts**2)
        self._longest = longest = int(sizes.max())
        self._places = np.empty(len(cells), np.intp)
        """Where each token lies among the padded cells."""
        self._places[np.argsort(cells, kind="stable")] = np.flatnonzero(
            np.arange(longest) < sizes[:, None]
        )
        ids, unused = (self._cut(rows[0]), self._cut(columns[0])), np.zeros(1, np.int32)
        self.cells = [
            Corpus(documents, words, np.int32(size), unused, unused, np.int32(0))
            for documents, words, size in zip(*ids, sizes, strict=True)
        ]

    def _cut(self, values: np.ndarray) -> list[np.ndarray]:
        padded = np.zeros(self.parts**2 * self._longest, values.dtype)
        padded[self._places] = values
        return np.split(padded, self.parts**2)

    def _dealt(self, table: np.ndarray) -> list[np.ndarray]:
        padded = np.pad(table, ((0, -len(table) % self.parts), (0, 0)))
        return [np.ascontiguousarray(padded[part :: self.parts]) for part in range(self.parts)]

    def split(self, topics: np.ndarray, counts: Counts) -> Pieces:
        documents, words, totals = map(np.asarray, counts)
        return Pieces(self._cut(topics), self._dealt(documents), self._dealt(words), totals)

    def topics(self, pieces: Pieces) -> np.ndarray:
        """In the order of the corpus."""
        return np.concatenate(pieces.topics).take(self._places)

    def counts(self, pieces: Pieces) -> Counts:
        """The whole tables."""

        def joined(parts: list[Array], rows: int) -> Array:
            return np.stack(parts, 1).reshape(-1, len(pieces.totals))[:rows]

        return Counts(
            joined(pieces.documents, len(self._corpus.document_lengths)),
            joined(pieces.words, len(self._corpus.word_frequencies)),
            pieces.totals,
        )
