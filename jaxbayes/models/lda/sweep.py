"""LDA's collapsed Gibbs sweep (Griffiths and Steyvers 2004), as a kernel."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import digamma, gammaln

from jaxbayes.core.backend import on_cpu
from jaxbayes.core.noise import Stream, stream
from jaxbayes.kernels import Kernel
from jaxbayes.kernels.program import ChainProgram, Job
from jaxbayes.models.common.blocks import data_of, names_in, restrict, whole_of
from jaxbayes.models.common.running import positive_number
from jaxbayes.models.lda import partition, tokens
from jaxbayes.models.lda.state import LEARN_EVERY, State, priors_at
from jaxbayes.models.lda.threads import ThreadedSweeps
from jaxbayes.models.lda.tokens import Corpus, Counts, Priors
from jaxbayes.target.inputs import whole_number

LEAST_PRIOR, MOST_PRIOR = 1e-8, 1e6
"""Within these, no weight of a token underflows or overflows in float32."""
SMALL_CORPUS = 50_000
"""Below this many tokens an exact sweep takes milliseconds, so no short cut is worth taking."""


class Info(NamedTuple):
    moved: Array
    """The share of tokens that changed topic."""


@dataclass(frozen=True)
class Gibbs(Kernel):
    exact: bool | None
    block_size: int | None
    learn_alpha: bool
    learn_eta: bool

    def init(self, logdensity: Any, position: Any) -> State:
        corpus = data_of(logdensity, Corpus, "lda")
        whole = whole_of(logdensity, position)
        if "topics" not in names_in(logdensity, position):
            raise ValueError('lda.gibbs() moves "topics", so its block must include that name.')
        return State(position, _count(corpus, whole), jnp.zeros((), jnp.int32))

    def refresh(self, logdensity: Any, state: State, position: Any) -> State:
        return self.init(logdensity, position)._replace(sweeps=state.sweeps)

    def step(self, key: Array, logdensity: Any, state: State) -> tuple[State, Info]:
        corpus = data_of(logdensity, Corpus, "lda")
        whole = whole_of(logdensity, state.position)
        priors = priors_at(corpus, whole["alpha"], whole["eta"], state.sweeps)
        topics, counts = self.redraw(stream(key), corpus, whole["topics"], state.counts, priors)
        moved = (topics != whole["topics"]).sum(dtype=jnp.int32) / corpus.size
        whole, sweeps = {**whole, "topics": topics}, state.sweeps + 1
        if self.learn_alpha or self.learn_eta:
            alpha, eta = lax.cond(
                sweeps % LEARN_EVERY == 0,
                lambda: self._learn(corpus, counts, whole["alpha"], whole["eta"]),
                lambda: (whole["alpha"], whole["eta"]),
            )
            whole |= {"alpha": alpha, "eta": eta}
        return State(restrict(logdensity, state.position, whole), counts, sweeps), Info(moved)

    def redraw(
        self,
        noise: Stream,
        corpus: Corpus,
        topics: Array,
        counts: Counts,
        priors: Priors,
        frozen: bool = False,
    ) -> tuple[Array, Counts]:
        exact = topics.size < SMALL_CORPUS if self.exact is None else self.exact
        arguments = noise, corpus, topics, counts, priors
        if self.block_size is None and on_cpu():
            return tokens.in_turn(*arguments, exact=exact, frozen=frozen)
        size = self.block_size or (1 if self.exact else min(8192, max(1, topics.size // 128)))
        return tokens.in_blocks(*arguments, block_size=size, frozen=frozen)

    def _program(self, job: Job) -> ChainProgram | None:
        """Threads serve a lone chain of `fit`. Several chains have a thread each already."""
        is_lone = job.logdensity is None and job.placement.threaded and job.placement.chains == 1
        if not is_lone or self.exact or self.block_size is not None:
            return None
        if len(job.data.words) < partition.LEAST_TOKENS:
            return None
        return ThreadedSweeps(job, self._learn if self.learn_alpha or self.learn_eta else None)

    def _learn(self, corpus: Corpus, counts: Counts, alpha: Array, eta: Array) -> tuple:
        by_document, by_word = counts.documents[:, : len(alpha)], counts.words

        def gain(counts: Array, prior: Array, axis: int | None = None) -> Array:
            prior = jnp.broadcast_to(prior, counts.shape)
            return jnp.where(counts > 0, digamma(counts + prior) - digamma(prior), 0).sum(axis)

        def improve(_: Array, priors: tuple[Array, Array]) -> tuple[Array, Array]:
            alpha, eta = priors
            if self.learn_alpha:
                alpha *= gain(by_document, alpha, 0) / gain(corpus.document_lengths, alpha.sum())
            if self.learn_eta:
                size = len(by_word)
                eta *= gain(by_word, eta) / (size * gain(counts.totals, size * eta))
            # An empty topic's estimate is 0, from which it could never return.
            floor = jnp.maximum(LEAST_PRIOR, 1e-4 * alpha.mean() * self.learn_alpha)
            return jnp.clip(alpha, floor, MOST_PRIOR), jnp.clip(eta, LEAST_PRIOR, MOST_PRIOR)

        return lax.fori_loop(0, 5, improve, (alpha, eta))


def gibbs(
    *,
    exact: bool | None = None,
    block_size: int | None = None,
    learn_alpha: bool = False,
    learn_eta: bool = False,
) -> Gibbs:
    """A kernel that redraws every token's topic from its collapsed conditional,

        p(z = k | the rest) ∝ (n[document, k] + α[k]) (n[word, k] + η) / (n[k] + V η).

    It needs the data and the position that `prepare` returns.

    Args:
        exact: Whether to forgo every short cut. By default only small corpora on a CPU do.
            Without it, `fit` also spreads a lone chain on a large corpus over several cores.
        block_size: Draw this many tokens at once, from the same counts. By default a CPU draws
            them in turn, and an accelerator draws a 128th of the corpus, up to 8,192.
        learn_alpha, learn_eta: Every tenth sweep, move that prior towards its maximum likelihood
            given the topics (Minka's fixed point). This is stochastic EM, not a draw.
    """
    if block_size is not None and whole_number("block_size", block_size) > 1 and exact:
        raise ValueError("Blocks of tokens are not exact. Leave out block_size, or exact=True.")
    return Gibbs(exact, block_size, bool(learn_alpha), bool(learn_eta))


def as_alpha(alpha: Any, num_topics: int) -> np.ndarray:
    """A checked α for each topic."""
    values = positive_number("alpha", alpha, LEAST_PRIOR, MOST_PRIOR)
    if values.shape not in ((), (num_topics,)):
        raise ValueError(
            f"alpha must be 1 number or {num_topics}, but its shape is {values.shape}."
        )
    return np.broadcast_to(values, num_topics)


def _count(corpus: Corpus, position: dict[str, Array]) -> Counts:
    width, topics = tokens.padded_width(len(position["alpha"])), position["topics"]

    def tally(ids: Array, size: int) -> Array:
        return jnp.zeros((size, width), jnp.int32).at[ids, topics].add(1)

    documents = tally(corpus.documents, len(corpus.document_lengths))
    words = tally(corpus.words, len(corpus.word_frequencies))
    return Counts(documents, words, documents.sum(0, dtype=jnp.int32))


def logdensity(position: dict[str, Array], data: Corpus) -> Array:
    """log p(words, topics | α, η). Add your own prior to sample α or η."""
    alpha, eta = position["alpha"], position["eta"]
    by_document, by_word = (part[:, : len(alpha)] for part in _count(data, position)[:2])

    def log_marginal(counts: Array, prior: Array) -> Array:
        cells = gammaln(counts + prior[None]) - gammaln(prior)[None]
        return cells.sum() - (gammaln(counts.sum(1) + prior.sum()) - gammaln(prior.sum())).sum()

    return log_marginal(by_document, alpha) + log_marginal(by_word.T, jnp.full(len(by_word), eta))
