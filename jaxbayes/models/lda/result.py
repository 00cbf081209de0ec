"""Fitted topics, and what to do with them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxbayes.core import storage
from jaxbayes.core.storage import PathLike
from jaxbayes.models.common import drawing, running
from jaxbayes.models.lda import evaluation
from jaxbayes.models.lda.corpus import tokens_of
from jaxbayes.results.problems import Problem
from jaxbayes.target.inputs import whole_number

_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Posterior means, with the topics in order of size."""

    topic_words: np.ndarray
    """(topics, words). Each row sums to 1."""
    document_topics: np.ndarray
    """(documents, topics). Each row sums to 1; an empty document's is the prior mean."""
    alpha: np.ndarray
    eta: float
    vocabulary: np.ndarray | None
    document_lengths: np.ndarray
    word_frequencies: np.ndarray
    log_joint: np.ndarray
    """(chains, draws): log p(words, topics). While it still climbs, more sweeps will help."""
    agreement: np.ndarray | None
    """With several chains, each topic's mean overlap with its match in the others, from 0 to 1."""
    problems: list[Problem]

    def __repr__(self) -> str:
        topics, words = self.topic_words.shape
        return f"lda.Fit({topics} topics, {len(self.document_topics)} documents, {words} words)"

    def transform(self, key: jax.Array, counts: Any, *, sweeps: int = 100) -> np.ndarray:
        """The topic shares of new documents. Tokens outside the vocabulary are left out."""
        counts = self._counts(counts)
        return evaluation.infer_documents(
            key, self.topic_words, self.alpha, tokens_of(counts), counts.shape[0], sweeps
        )

    def perplexity(self, key: jax.Array, counts: Any) -> float:
        """`lda.perplexity` of these topics on held-out documents."""
        return evaluation.perplexity(key, self.topic_words, self._counts(counts), alpha=self.alpha)

    def top_words(self, count: int = 10) -> list[list[Any]]:
        """Each topic's most probable words, or their columns if there is no vocabulary."""
        return self._names()[self._top(count)].tolist()

    def coherence(self, counts: Any, *, count: int = 10) -> np.ndarray:
        """How much each topic's top words share documents of `counts` (NPMI).

        It is −1 if they never do, 0 if they do by chance, and 1 if they never part.
        """
        top = self._top(whole_number("count", count, 2))
        return evaluation.coherence(top, self._counts(counts))

    def to_pyldavis(self) -> dict[str, Any]:
        """The arguments of pyLDAvis: `pyLDAvis.prepare(**fit.to_pyldavis())`.

        Its page can only count from 1, so it shows topic k as k + 1.
        """
        # pyLDAvis pastes words into a script, which "</" could end. A zero-width space parts them.
        words = [re.sub("<(?=[/!])", "<\u200b", str(word)) for word in self._names()]
        return {
            "topic_term_dists": self.topic_words,
            "doc_topic_dists": self.document_topics,
            "doc_lengths": self.document_lengths,
            "vocab": words,
            "term_frequency": self.word_frequencies,
            "sort_topics": False,
        }

    def plot(self, topics: Sequence[int] | None = None, *, count: int = 8) -> Any:
        """A Matplotlib figure of the top words of `topics`, by default the largest 20."""
        chosen = list(range(min(20, len(self.alpha))) if topics is None else topics)
        if not chosen or not all(0 <= topic < len(self.alpha) for topic in chosen):
            raise ValueError(f"topics must list numbers from 0 to {len(self.alpha) - 1}.")
        top, columns = self._top(count), min(5, len(chosen))
        rows = -(-len(chosen) // columns)
        size = 2.8 * columns, (0.8 + 0.2 * top.shape[1]) * rows + 0.3
        figure, axes = drawing.subplots(rows, columns, figsize=size)
        shares = self.document_lengths @ self.document_topics / self.document_lengths.sum()
        for panel, topic in zip(axes, chosen, strict=False):
            names = [drawing.literal(word) for word in self._names()[top[topic]]]
            panel.barh(range(len(names)), self.topic_words[topic, top[topic]], tick_label=names)
            panel.set_title(f"Topic {topic}: {shares[topic]:.1%} of tokens", fontsize="medium")
            panel.invert_yaxis()
            panel.locator_params(axis="x", nbins=3)
            panel.spines[["top", "right"]].set_visible(False)
        for panel in axes[len(chosen) :]:
            panel.remove()
        figure.supxlabel("probability of the word in the topic", fontsize="medium")
        return figure

    def save(self, path: PathLike) -> None:
        """Write the fit atomically. `jaxbayes.load` reads it."""
        running.save(self, path, "lda", _VERSION)

    def _counts(self, counts: Any) -> Any:
        return evaluation.counts_for(counts, self.vocabulary, self.topic_words.shape[1])

    def _names(self) -> np.ndarray:
        return np.arange(self.topic_words.shape[1]) if self.vocabulary is None else self.vocabulary

    def _top(self, count: int) -> np.ndarray:
        return np.argsort(-self.topic_words, kind="stable")[:, : whole_number("count", count)]


def _check_stored(fit: Fit) -> None:
    arrays = [
        (fit.topic_words, "topics words"),
        (fit.document_topics, "documents topics"),
        (fit.alpha, "topics"),
        (np.asarray(fit.eta, float), ""),
        (fit.document_lengths, "documents"),
        (fit.word_frequencies, "words"),
        (fit.log_joint, "chains draws"),
    ]
    running.require_ids(fit._names(), storage.require_axes(arrays)["words"])


def load(path: PathLike) -> Fit:
    """Read what `Fit.save` wrote."""
    return running.load(Fit, _check_stored, path, "lda", _VERSION)
