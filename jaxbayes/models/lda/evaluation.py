"""Fixed topics applied to new documents. The topics may come from any library."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbayes.core.keys import host_generator
from jaxbayes.core.noise import stream
from jaxbayes.models.lda.corpus import as_counts, tokens_of
from jaxbayes.models.lda.state import pad_alpha
from jaxbayes.models.lda.sweep import as_alpha, gibbs
from jaxbayes.models.lda.tokens import Corpus, Counts, Priors, check_table_size, padded_width
from jaxbayes.target.inputs import whole_number

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@functools.partial(jax.jit, static_argnames="size")
def _mean_counts(
    key: Array,
    corpus: Corpus,
    topics: Array,
    weights: Array,
    alpha: Array,
    sweeps: Array,
    size: int,
) -> Array:
    width, real = weights.shape[1], jnp.arange(len(topics)) < corpus.size
    documents = jnp.zeros((size, width), jnp.int32)
    documents = documents.at[corpus.documents, topics].add(real.astype(jnp.int32))
    priors = Priors(pad_alpha(alpha), jnp.float32(0), jnp.float32(1))
    warmup = sweeps // 5

    def sweep(number: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        topics, documents, total = carry
        counts = Counts(documents, weights, jnp.zeros(width, jnp.int32))
        topics, counts = gibbs().redraw(
            stream(key).fork(number), corpus, topics, counts, priors, frozen=True
        )
        return topics, counts.documents, total + (number >= warmup) * counts.documents

    start = topics, documents, jnp.zeros(documents.shape, jnp.float32)
    return lax.fori_loop(0, sweeps, sweep, start)[2] / (sweeps - warmup)


def _bucket(size: int, least: int) -> int:
    """Sizes are rounded up to powers of two, so that new documents rarely mean a new program."""
    return max(least, 2 ** (size - 1).bit_length())


def infer_documents(
    key: Array,
    topic_words: np.ndarray,
    alpha: np.ndarray,
    tokens: tuple[np.ndarray, np.ndarray],
    num_documents: int,
    sweeps: int,
) -> np.ndarray:
    """Each document's posterior mean share of each topic, by Gibbs sampling."""
    (num_topics, _), size = topic_words.shape, len(tokens[0])
    rows = _bucket(num_documents, 256)
    check_table_size(rows, num_topics)
    # Only a word's relative weights matter, and scaled to at most 1 they cannot all underflow.
    weights = np.maximum(topic_words / np.maximum(topic_words.max(0), 1e-300), 1e-20).T
    weights = np.pad(
        weights.astype(np.float32), ((0, 0), (0, padded_width(num_topics) - num_topics))
    )
    documents, words = (np.pad(ids, (0, _bucket(size, 2**14) - size)) for ids in tokens)
    topics = host_generator(key, 1).integers(num_topics, size=len(words), dtype=np.int32)
    corpus = Corpus(documents, words, np.int32(size), None, None)  # type: ignore[arg-type]
    sweeps = whole_number("sweeps", sweeps)
    counts = _mean_counts(key, corpus, topics, weights, alpha, sweeps, size=rows)
    shares = np.asarray(counts)[:num_documents, :num_topics] + alpha
    return shares / shares.sum(1, keepdims=True)


def counts_for(counts: Any, vocabulary: np.ndarray | None, num_words: int) -> "csr_array":
    """New documents as counts over the same columns as the topics."""
    matrix, words = as_counts(counts, vocabulary)
    if vocabulary is None and words is not None and not hasattr(counts, "columns"):
        if words.dtype.kind != "i":
            raise ValueError("These topics have no vocabulary, so pass counts and not tokens.")
        matrix = as_counts(counts, np.arange(num_words))[0]
    if matrix.shape[1] != num_words:
        raise ValueError(
            f"counts has {matrix.shape[1]} columns, but the topics are over {num_words} words. "
            "Count new documents with the same vocabulary."
        )
    return matrix


def perplexity(
    key: Array, topic_words: Any, counts: Any, *, alpha: Any, sweeps: int = 100
) -> float:
    """Perplexity of held-out documents, by document completion. Lower is better.

    A random half of each document's tokens gives its topic shares θ. The result is
    exp(−mean log θ·φ[:, word]) over the other halves. The halves depend only on `key` and
    `counts`, so one key compares topics from any source fairly.

    Args:
        topic_words: φ, topics × words. Each row is scaled to sum to 1.
        alpha: The prior that the topics were fitted with.
    """
    topics = np.asarray(topic_words, float)
    if (
        topics.ndim != 2
        or not (np.isfinite(topics) & (topics >= 0)).all()
        or not topics.any(1).all()
    ):
        raise ValueError("topic_words must be topics × words, each row a distribution over words.")
    topics = topics / topics.sum(1, keepdims=True)
    counts = counts_for(counts, None, topics.shape[1])
    documents, words = tokens_of(counts)
    words = words[np.lexsort((host_generator(key).random(len(words)), documents))]
    scored = (np.arange(len(words)) - np.searchsorted(documents, documents)) % 2 == 1
    if not scored.any():
        raise ValueError("No document has two tokens, so there is nothing to complete.")
    seen = documents[~scored], words[~scored]
    shares = infer_documents(
        key, topics, as_alpha(alpha, len(topics)), seen, counts.shape[0], sweeps
    )
    documents, words = documents[scored], words[scored]
    chances = sum(
        share[documents] * topic[words] for share, topic in zip(shares.T, topics, strict=True)
    )
    with np.errstate(divide="ignore"):
        return float(np.exp(-np.log(chances).mean()))


def coherence(top: np.ndarray, counts: "csr_array") -> np.ndarray:
    """Each topic's mean normalised pointwise mutual information over pairs of its `top` words."""
    present = (counts > 0).astype(float).tocsc()
    first, second = np.triu_indices(top.shape[1], 1)
    scores = []
    for words in top:
        together = (present[:, words].T @ present[:, words]).toarray() / counts.shape[0]
        joint, alone = together[first, second], together.diagonal()
        with np.errstate(divide="ignore", invalid="ignore"):
            pairs = np.log(alone[first] * alone[second]) / np.log(joint) - 1
        scores.append(np.select([joint == 0, joint == 1], [-1, 1], pairs).mean())
    return np.array(scores)
