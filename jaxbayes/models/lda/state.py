"""The state of a chain of LDA, and the priors that each sweep uses."""

from typing import Any, NamedTuple

import numpy as np

from jaxbayes.core.trees import Array, namespace
from jaxbayes.models.lda.tokens import Corpus, Counts, Priors, padded_width

LEARN_EVERY = 10
"""Sweeps between two updates of a learned prior."""


class State(NamedTuple):
    position: Any
    counts: Counts
    sweeps: Array


def priors_at(corpus: Corpus, alpha: Array, eta: Array, sweeps: Array) -> Priors:
    """For the sweep after so many others, in NumPy or in JAX."""
    eta = _cooled(corpus, eta, len(alpha), sweeps)
    return Priors(pad_alpha(alpha), eta, eta * len(corpus.word_frequencies))


def _cooled(corpus: Corpus, eta: Array, num_topics: int, sweeps: Array) -> Array:
    """η during warm-up. Under a small one, rare words stick in the topics where they start.

    So it starts at the mean count of a word in a topic, at most 1, and falls geometrically.
    """
    xp = namespace(corpus.size, eta, sweeps)
    warm = xp.minimum(corpus.size / float(len(corpus.word_frequencies) * num_topics), 1)
    left = xp.maximum(corpus.cooling - sweeps, 0) / xp.maximum(corpus.cooling, 1)
    return (eta * xp.maximum(warm / eta, 1) ** left).astype(np.float32)


def pad_alpha(alpha: Array) -> Array:
    padding = padded_width(len(alpha)) - len(alpha)
    return namespace(alpha).pad(alpha.astype(np.float32), (0, padding))
