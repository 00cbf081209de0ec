"""From documents to topics."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core.backend import float_dtype
from jaxbayes.core.keys import host_generator
from jaxbayes.core.storage import PathLike
from jaxbayes.core.trees import take, to_host
from jaxbayes.models.common import labels, running
from jaxbayes.models.lda import baseline
from jaxbayes.models.lda.corpus import as_counts, tokens_of
from jaxbayes.models.lda.result import Fit
from jaxbayes.models.lda.state import State
from jaxbayes.models.lda.sweep import LEAST_PRIOR, MOST_PRIOR, as_alpha, gibbs
from jaxbayes.models.lda.tokens import Corpus, check_table_size
from jaxbayes.results.problems import warn
from jaxbayes.target.inputs import whole_number

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def fit(
    key: jax.Array,
    counts: Any,
    num_topics: int = 20,
    sweeps: int = 500,
    alpha: Any = 0.1,
    eta: float = 0.01,
    *,
    vocabulary: Any = None,
    learn_alpha: bool = False,
    learn_eta: bool = False,
    exact: bool | None = None,
    chains: int = 1,
    warmup: int | None = None,
    draws: int | None = None,
    progress: bool | None = None,
    checkpoint: PathLike | None = None,
) -> Fit:
    """Find the topics of a corpus.

    Args:
        counts: A sparse matrix or an array (documents × words), or one list of tokens a document.
        sweeps: Passes over the tokens, warm-up included.
        alpha: The Dirichlet prior of a document's topics: one number, or one for each topic.
        eta: The Dirichlet prior of a topic's words.
        vocabulary: The word of each column.
        learn_alpha, learn_eta, exact: See `gibbs`.
        chains: Chains find different topics, and an average would blur them. So the fit reports
            the chain of highest density, and in `agreement` how well the others match it.
        warmup: Sweeps before the first draw; by default half of them. They start from a
            larger η, under which topics form sooner.
        draws: How many sweeps are averaged, evenly spaced; by default up to 20.
        progress, checkpoint: As in `jaxbayes.sample`.

    >>> documents = [["cat", "dog"] * 20, ["bond", "stock"] * 20, ["dog", "cat"] * 20]
    >>> topics = fit(jax.random.key(0), documents, num_topics=2, sweeps=50)
    >>> [sorted(words) for words in topics.top_words(2)]
    [['cat', 'dog'], ['bond', 'stock']]
    """
    counts, words = as_counts(counts, vocabulary)
    chains, generator = whole_number("chains", chains), host_generator(key)
    starts = [_start(generator, counts, num_topics, alpha, eta) for _ in range(chains)]
    size = 4 * chains * sum(counts.shape) * num_topics
    plan = running.plan(sweeps, warmup, draws, share=0.5, most=20, draw_bytes=size)
    corpus = _corpus(counts, cooling=int(0.9 * plan["warmup"]))
    run, problems = running.run_sweeps(
        key,
        gibbs(exact=exact, learn_alpha=learn_alpha, learn_eta=learn_eta),
        starts,
        _keep,
        data=corpus,
        progress=progress,
        checkpoint=checkpoint,
        label="LDA",
        **plan,
    )
    means = [_average(*(leaf[chain] for leaf in run.draws)) for chain in range(chains)]
    log_joint = np.stack([mean.log_joint for mean in means])
    best = means[log_joint.mean(1).argmax()]
    agreement = None
    if others := [np.sqrt(mean.word_topics) for mean in means if mean is not best]:
        agreement = np.mean([labels.match(np.sqrt(best.word_topics), x)[1] for x in others], 0)
    shares = corpus.document_lengths @ best.document_topics
    order = np.argsort(-shares, kind="stable")
    last = take(run.states.position, int(log_joint.mean(1).argmax()))
    documents, words_used = to_host((corpus.documents, corpus.words))
    scores = baseline.held_out_scores(
        documents, words_used, last["topics"], last["alpha"], float(last["eta"])
    )
    length, learned = len(documents) / counts.shape[0], learn_alpha and learn_eta
    warn(problems := problems + baseline.unigram_problems(scores, length, learned))
    return Fit(
        topic_words=np.ascontiguousarray(best.word_topics.T[order]),
        document_topics=best.document_topics[:, order],
        alpha=best.alpha[order],
        eta=best.eta,
        vocabulary=words,
        document_lengths=np.asarray(corpus.document_lengths),
        word_frequencies=np.asarray(corpus.word_frequencies),
        log_joint=log_joint,
        agreement=None if agreement is None else agreement[order],
        problems=problems,
    )


def prepare(
    key: jax.Array, counts: Any, *, num_topics: int = 20, alpha: Any = 0.1, eta: float = 0.01
) -> tuple[Corpus, dict[str, np.ndarray]]:
    """The data and a random start, for running `gibbs` under `jaxbayes.sample`.

    The position holds `topics` (one for each token, document by document), `alpha` and `eta`.
    """
    counts = as_counts(counts)[0]
    start = _start(host_generator(key), counts, num_topics, alpha, eta)
    return _corpus(counts, cooling=0), start


def _corpus(counts: "csr_array", cooling: int) -> Corpus:
    documents, words = tokens_of(counts)
    sizes = (np.asarray(x, np.int32) for x in (len(words), counts.sum(1), counts.sum(0), cooling))
    return Corpus(documents, words, *sizes)


def _start(
    generator: np.random.Generator, counts: "csr_array", num_topics: int, alpha: Any, eta: float
) -> dict[str, np.ndarray]:
    num_topics = whole_number("num_topics", num_topics)
    if not counts.nnz:
        raise ValueError(f"counts holds no tokens: its {counts.shape[0]} documents are all empty.")
    check_table_size(max(counts.shape), num_topics)
    if np.ndim(eta):
        raise ValueError(f"eta must be one number, but its shape is {np.shape(eta)}.")
    return {
        "topics": generator.integers(num_topics, size=counts.sum(), dtype=np.int32),
        "alpha": as_alpha(alpha, num_topics).astype(float_dtype()),
        "eta": running.positive_number("eta", eta, LEAST_PRIOR, MOST_PRIOR).astype(float_dtype()),
    }


def _keep(state: State) -> tuple[jax.Array, ...]:
    alpha, eta = state.position["alpha"], state.position["eta"]
    return state.counts.documents[:, : len(alpha)], state.counts.words[:, : len(alpha)], alpha, eta


class _Mean(NamedTuple):
    document_topics: np.ndarray
    word_topics: np.ndarray
    alpha: np.ndarray
    eta: float
    log_joint: np.ndarray


def _average(documents: np.ndarray, words: np.ndarray, alpha: np.ndarray, eta: np.ndarray) -> _Mean:
    """Posterior means over one chain's draws of the counts."""
    orders = labels.align(lambda i: np.sqrt(words[i], dtype=np.float32), len(words))
    alpha = np.take_along_axis(alpha.astype(float), orders, 1)
    lengths = documents[0].sum(1)
    document_topics, word_topics = np.zeros(documents.shape[1:]), np.zeros(words.shape[1:])
    log_joint = np.zeros(len(orders))
    for i, (order, smoothing) in enumerate(zip(orders, eta.astype(float), strict=True)):
        by_document, by_word = labels.reorder(documents[i], order), labels.reorder(words[i], order)
        totals, total_eta = by_document.sum(0), smoothing * len(by_word)
        document_topics += (by_document + alpha[i]) / (lengths + alpha[i].sum())[:, None]
        word_topics += (by_word + smoothing) / (totals + total_eta)
        log_joint[i] = _log_rising(by_document, alpha[i]) - _log_rising(lengths, alpha[i].sum())
        log_joint[i] += _log_rising(by_word, smoothing) - _log_rising(totals, total_eta)
    means = document_topics / len(orders), word_topics / len(orders)
    return _Mean(*means, alpha.mean(0), float(eta.mean()), log_joint)


def _log_rising(counts: np.ndarray, prior: np.ndarray) -> float:
    """The sum of log Γ(count + prior) − log Γ(prior). Most counts are 0, and add nothing."""
    from scipy.special import gammaln

    cells = np.flatnonzero(counts > 0)
    prior = prior[cells % len(prior)] if prior.ndim else prior
    return (gammaln(counts.ravel()[cells] + prior) - gammaln(prior)).sum()
