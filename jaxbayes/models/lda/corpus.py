"""Documents as users have them, turned into one checked sparse matrix of counts."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbayes.models.common import ids

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MOST_TOKENS = 2**31 - 1


def as_counts(documents: Any, vocabulary: Any = None) -> tuple["csr_array", np.ndarray | None]:
    """Counts (documents × words) and the words' names, if any are known.

    A sparse matrix, an array or a data frame holds counts. Any other iterable holds token lists,
    and there a given vocabulary leaves out the tokens that it lacks.
    """
    from scipy import sparse

    if vocabulary is None and hasattr(documents, "columns"):
        vocabulary = documents.columns
    words = None if vocabulary is None else _as_vocabulary(vocabulary)
    if not sparse.issparse(documents) and getattr(documents, "ndim", 1) != 2:
        documents, words = _count_tokens(documents, words)
    elif hasattr(documents, "columns") and words is not None:
        names = ids.as_ids(documents.columns, "columns")
        if len(names) == len(words) and (order := ids.look_up(names, words, "columns")).min() >= 0:
            documents = np.asarray(documents)[:, order]
    counts = _checked(documents)
    if words is not None and len(words) != counts.shape[1]:
        raise ValueError(
            f"counts has {counts.shape[1]} columns, but the vocabulary has {len(words)} words. "
            "Rows are documents, and columns are the vocabulary's words in order."
        )
    return counts, words


def _as_vocabulary(vocabulary: Any) -> np.ndarray:
    if isinstance(vocabulary, Mapping):  # scikit-learn maps words to columns, gensim the reverse.
        pairs = [(v, k) if isinstance(k, str) else (k, v) for k, v in vocabulary.items()]
        vocabulary = [word for _, word in sorted(pairs)]
    words = ids.as_ids(vocabulary, "vocabulary")
    if words.ndim != 1:
        raise ValueError("vocabulary must be a list of words. Read a file with read_vocabulary.")
    return words


def _count_tokens(documents: Any, words: np.ndarray | None) -> tuple["csr_array", np.ndarray]:
    from scipy import sparse

    if isinstance(documents, str) or not hasattr(documents, "__iter__"):
        raise TypeError(
            f"counts must be a documents × words matrix or lists of tokens, but it is "
            f"{documents!r:.60}. Read a file with read_ldac or read_uci."
        )
    tokens: list[Any] = []
    ends = [0]
    for number, document in enumerate(documents):
        if isinstance(document, str | bytes | Mapping) or not hasattr(document, "__iter__"):
            raise TypeError(
                f"Document {number} is {document!r:.60}, not a list of tokens. Split text into "
                "words first, for example with text.lower().split()."
            )
        tokens.extend(document.tolist() if hasattr(document, "tolist") else document)
        ends.append(len(tokens))
    flat = ids.as_ids(tokens, "tokens")
    if flat.ndim != 1:
        raise TypeError(
            "Tokens must be strings or integers. Turn (word, count) pairs into a sparse matrix."
        )
    lengths = np.diff(ends)
    rectangular = flat.dtype.kind == "i" and len(set(lengths)) == 1
    if rectangular and (flat <= 0).any():
        raise ValueError(
            "These lists of integers could be rows of counts or lists of word ids. Pass counts "
            "as numpy.array(rows), or word ids as strings."
        )
    words, columns = (
        ids.encode(flat) if words is None else (words, ids.look_up(words, flat, "counts"))
    )
    rows, kept = np.repeat(np.arange(len(lengths)), lengths), columns >= 0
    if kept.sum() < kept.size / 2:
        warnings.warn(
            f"{(~kept).sum():,} of {kept.size:,} tokens, such as {tokens[kept.argmin()]!r:.40}, "
            "are not in the vocabulary and were left out. Check their case and their splitting.",
            stacklevel=4,
        )
    entries = np.ones(kept.sum(), np.int64), (rows[kept], columns[kept])
    return sparse.csr_array(entries, shape=(len(lengths), len(words))), words


def _checked(matrix: Any) -> "csr_array":
    from scipy import sparse

    try:
        if not sparse.issparse(matrix):
            masked = np.ma.is_masked(matrix)
            matrix = matrix.astype(float).filled(np.nan) if masked else np.asarray(matrix)
            matrix = matrix if matrix.dtype.kind in "iu" else matrix.astype(float)
        entries = sparse.coo_array(matrix)
    except (TypeError, ValueError):
        raise TypeError(
            "A matrix of counts must hold numbers. Pass tokens as a list of lists."
        ) from None
    if entries.ndim != 2:
        raise ValueError(f"counts must be documents × words, but its shape is {entries.shape}.")
    values = entries.data.astype(float)
    if (bad := ~np.isfinite(values) | (values < 0) | (values != np.rint(values))).any():
        first = bad.argmax()
        raise ValueError(
            f"counts[{entries.row[first]}, {entries.col[first]}] is {values[first]:g}, but counts "
            "are whole numbers of at least 0. Pass raw counts, not tf-idf or frequencies."
        )
    if values.sum() > MOST_TOKENS:
        raise ValueError(f"counts holds {values.sum():.3g} tokens; the limit is {MOST_TOKENS:,}.")
    counts = sparse.csr_array((values.astype(np.int32), entries.coords), shape=entries.shape)
    counts.eliminate_zeros()
    return counts


def tokens_of(counts: "csr_array") -> tuple[np.ndarray, np.ndarray]:
    """The document and the word of every token, in the order of the documents."""
    rows = np.arange(counts.shape[0], dtype=np.int32)
    return np.repeat(rows, counts.sum(1)), np.repeat(counts.indices.astype(np.int32), counts.data)
