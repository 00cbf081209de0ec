"""One pass over the tokens: in turn on a CPU, and in blocks on an accelerator.

A token takes the topic k with the largest weight(k) / E(k), where each E is an exponential
draw. That is a draw in proportion to the weights, and unlike a cumulative sum it vectorises.

Making K exponentials costs more than the rest of a token's update, so unless it must be exact,
the pass in turn reads them from a table that all tokens share.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.core.native import native
from jaxbayes.core.noise import Stream
from jaxbayes.core.trees import Array, row, set_row
from jaxbayes.models.common.loops import window

NOISE_TABLE = 2**16
"""Fresh exponentials each sweep. A token reads K of them from a random place."""
_MOST_PACKED_TOPICS = 4096


class Corpus(NamedTuple):
    """The document and the word of each token. Only the first `size` tokens are real."""

    documents: Array
    words: Array
    size: Array
    document_lengths: Array
    word_frequencies: Array
    cooling: Array | int = 0
    """The first sweeps, over which η falls to its value. As data, it compiles nothing."""


class Counts(NamedTuple):
    """Tokens by topic, in rows that are padded to whole vectors."""

    documents: Array
    words: Array
    totals: Array


class Priors(NamedTuple):
    alpha: Array
    """Padded with zeros, so that no token takes a padding topic."""
    eta: Array
    eta_total: Array


def padded_width(num_topics: int) -> int:
    lanes = _lanes(num_topics)
    return -(-num_topics // lanes) * lanes


def check_table_size(rows: int, num_topics: int) -> None:
    if rows * padded_width(num_topics) >= 2**31:
        raise ValueError(
            f"{rows:,} documents or words × {num_topics} topics is over the limit of 2³¹ counts. "
            "Use fewer topics, or drop unused columns and rare words."
        )


def _lanes(num_topics: int) -> int:
    return 8 if num_topics <= 256 else 32


def _weights(in_document: Array, of_word: Array, totals: Array, priors: Priors) -> Array:
    # Counts stay integers until here: float32 stops counting at 16.7 million.
    document, word, total = (x.astype(jnp.float32) for x in (in_document, of_word, totals))
    alpha = jnp.broadcast_to(priors.alpha, document.shape)
    return (document + alpha) * (word + priors.eta) / (total + priors.eta_total)


def _largest(scores: Array) -> Array:
    """The place of the largest score, found by one vectorised maximum.

    Positive floats order as their bits do, so the lowest bits can carry the index. XLA leaves a
    reduction over more than 32 values scalar, so the scores are first folded into one vector.
    """
    size = len(scores)
    lanes = size if size <= 32 else _lanes(size)
    mask = np.uint32(2 ** (size - 1).bit_length() - 1)
    packed = (lax.bitcast_convert_type(scores, jnp.uint32) & ~mask) | lax.iota(jnp.uint32, size)
    folded = functools.reduce(jnp.maximum, [packed[i : i + lanes] for i in range(0, size, lanes)])
    return folded.max() & mask


def _visit(
    noise: Stream,
    table: Array | None,
    corpus: Corpus,
    topics: Array,
    counts: Counts,
    priors: Priors,
    *,
    frozen: bool,
) -> tuple[Array, Counts]:
    width = len(priors.alpha)

    def bump(counts: Array, index: Array, change: int) -> Array:
        return set_row(counts, index, row(counts, index) + change)

    def count(counts: Counts, document: Array, word: Array, topic: Array, change: int) -> Counts:
        topic = topic.astype(jnp.uint32)
        documents = bump(counts.documents, document + topic, change)
        if frozen:
            return counts._replace(documents=documents)
        words = bump(counts.words, word + topic, change)
        return Counts(documents, words, bump(counts.totals, topic, change))

    def draw(weights: Array, index: Array) -> Array:
        if table is None:
            return (weights / noise.fork(index).exponential((width,))).argmax()
        scores = weights * window(table, noise.bits_at(index) % (len(table) - width), width)
        return _largest(scores) if width <= _MOST_PACKED_TOPICS else scores.argmax()

    def update(index: Array, carry: tuple[Array, Counts]) -> tuple[Array, Counts]:
        topics, counts = carry
        document, word = (row(ids, index).astype(jnp.uint32) * width for ids in corpus[:2])
        counts = count(counts, document, word, row(topics, index), -1)
        rows = window(counts.documents, document, width), window(counts.words, word, width)
        topic = draw(_weights(*rows, counts.totals, priors), index).astype(topics.dtype)
        return set_row(topics, index, topic), count(counts, document, word, topic, 1)

    return lax.fori_loop(jnp.uint32(0), corpus.size.astype(jnp.uint32), update, (topics, counts))


def in_turn(
    noise: Stream,
    corpus: Corpus,
    topics: Array,
    counts: Counts,
    priors: Priors,
    *,
    exact: bool,
    frozen: bool,
) -> tuple[Array, Counts]:
    """Redraw each token's topic in turn. With `frozen`, `counts.words` holds fixed weights."""
    width = len(priors.alpha)
    table = None if exact else 1 / noise.fork(0).exponential((NOISE_TABLE + width,))
    flat = Counts(*(part.ravel() for part in counts))
    new, (documents, words, totals) = native(functools.partial(_visit, frozen=frozen))(
        noise.fork(1), table, corpus, topics, flat, priors
    )
    return new, Counts(documents.reshape(-1, width), words.reshape(-1, width), totals)


def in_blocks(
    noise: Stream,
    corpus: Corpus,
    topics: Array,
    counts: Counts,
    priors: Priors,
    *,
    block_size: int,
    frozen: bool,
) -> tuple[Array, Counts]:
    """Redraw `block_size` tokens at a time, each from counts that lack only itself.

    A block takes tokens that lie evenly through the corpus, so few of them share a document.
    """
    width, size = len(priors.alpha), len(topics)
    steps = -(-size // block_size)

    def lay(values: Array) -> Array:
        return jnp.pad(values, (0, steps * block_size - size)).reshape(-1, steps).T

    def update(counts: Counts, block: tuple) -> tuple[Counts, Array]:
        (documents, words, totals), (number, document, word, old, real) = counts, block
        own = (jnp.arange(width)[None] == old[:, None]) & real[:, None]
        own_word = own & (not frozen)
        weights = _weights(
            documents[document] - own, words[word] - own_word, totals[None] - own_word, priors
        )
        scores = weights / noise.fork(number).exponential(weights.shape)
        new = jnp.where(real, scores.argmax(1).astype(old.dtype), old)
        documents = documents.at[document, old].add(-1).at[document, new].add(1)
        if not frozen:
            words = words.at[word, old].add(-1).at[word, new].add(1)
            totals = totals.at[old].add(-1).at[new].add(1)
        return Counts(documents, words, totals), new

    real = jnp.arange(size) < corpus.size
    blocks = jnp.arange(steps), *map(lay, (corpus.documents, corpus.words, topics, real))
    counts, new = lax.scan(update, counts, blocks)
    return new.T.ravel()[:size], counts
