"""Whether the topics predict a document better than the words' overall frequencies do.

The corpus that was fitted flatters the topics, and a second fit would double the time. So some
documents are taken out of the last sweep, and half of each predicts its other half. A rare word's
other tokens have followed it into those documents' topics, so they are assigned again without them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxbayes.core.problems import Problem

_CELLS = 400_000
"""The most tokens × topics that are worked on at once."""
_LONGEST = 200  # tokens of one document
_SHORT = 50  # tokens of one document
_RARE = 50  # tokens of one word
_ROUNDS = 100  # that are averaged, after every token has a topic
_LEAST_DOCUMENTS, _LEAST_TOKENS = 20, 300


def _summing(groups: np.ndarray, count: int) -> Callable[[np.ndarray], np.ndarray]:
    """A function that adds up the rows of each group."""
    from scipy.sparse import csr_array

    entries = np.ones(len(groups), np.float32), (groups, np.arange(len(groups)))
    return csr_array(entries, (count, len(groups))).__matmul__


def _expected_counts(weights: np.ndarray, groups: np.ndarray, count: int, prior: Any) -> np.ndarray:
    """Each group's tokens in each topic, by collapsed variational updates from the `weights`."""
    add, weights = _summing(groups, count), weights.astype(np.float32)
    shares = weights / weights.sum(1, keepdims=True)
    for _ in range(15):
        shares = weights * (np.maximum(add(shares)[groups] - shares, 0) + np.float32(prior))
        shares /= shares.sum(1, keepdims=True)
    return add(shares)


def _sampled_counts(
    generator: np.random.Generator,
    weights: np.ndarray,
    groups: np.ndarray,
    count: int,
    prior: float,
) -> np.ndarray:
    """The same by Gibbs sampling, which under a small prior sticks as the fit's sweep does.

    Each round redraws one token of every group.
    """
    weights, sizes = (
        weights[np.argsort(groups)].astype(np.float32),
        np.bincount(groups, None, count),
    )
    present = np.flatnonzero(sizes)
    firsts, sizes, rows = (
        (np.cumsum(sizes) - sizes)[present],
        sizes[present],
        np.arange(len(present)),
    )
    counts, topics = np.zeros((len(rows), weights.shape[1]), np.float32), np.full(len(weights), -1)
    total = np.zeros((count, weights.shape[1]))
    for number in range(_RARE + _ROUNDS):
        tokens = firsts + number % sizes
        counts[rows, topics[tokens]] -= topics[tokens] >= 0
        sums = np.cumsum(weights[tokens] * (counts + np.float32(prior)), 1)
        topics[tokens] = (sums < generator.random((len(rows), 1), np.float32) * sums[:, -1:]).sum(1)
        counts[rows, topics[tokens]] += 1
        if number >= _RARE:
            total[present] += counts
    return total / _ROUNDS


def held_out_scores(
    documents: np.ndarray, words: np.ndarray, topics: np.ndarray, alpha: np.ndarray, eta: float
) -> np.ndarray:
    """For some documents: the tokens scored, and their log chances under topics and unigrams.

    `documents`, `words` and `topics` have an entry for each token.
    """
    generator, size, lengths = np.random.default_rng(0), len(alpha), np.bincount(documents)
    order = generator.permutation(np.flatnonzero(lengths))[: len(lengths) // 8]
    room = np.cumsum(np.minimum(lengths[order], _LONGEST)) <= _CELLS // size
    order = np.sort(order[room | (np.arange(len(order)) < 2 * _LEAST_DOCUMENTS)])
    if len(order) < _LEAST_DOCUMENTS or size == 1:
        return np.zeros((3, 0))
    is_held = np.isin(documents, order)

    def table(ids: np.ndarray) -> np.ndarray:
        cells = (ids * size + topics)[~is_held]
        return np.bincount(cells, minlength=(ids.max() + 1) * size).reshape(-1, size)

    by_word, by_document = table(words), table(documents)
    frequencies, totals = by_word.sum(1), by_word.sum(0) + len(by_word) * eta
    # A word that no other document has would be outside the vocabulary.
    held = np.flatnonzero(is_held & (frequencies[words] > 0))
    held = generator.permutation(
        held[generator.random(len(held)) * lengths[documents[held]] < _LONGEST]
    )
    if len(held) < 2 * _LEAST_TOKENS:
        return np.zeros((3, 0))
    seen, scored = held[::2], held[1::2]
    weights = (by_word[words[seen]] + eta) / totals
    mixtures = alpha + _expected_counts(
        weights, order.searchsorted(documents[seen]), len(order), alpha
    )

    is_new = np.zeros(len(scored), bool)
    is_new[np.unique(words[scored], return_index=True)[1]] = True
    work = is_new * frequencies[words[scored]] * (frequencies[words[scored]] <= _RARE)
    scored = scored[np.cumsum(work) <= _CELLS // size]
    distinct, codes = np.unique(words[scored], return_inverse=True)
    is_rare = frequencies[distinct] <= _RARE
    others = np.flatnonzero(np.isin(words, distinct[is_rare]) & ~is_held)
    weights = by_document[documents[others]] - (topics[others, None] == np.arange(size)) + alpha
    again = _sampled_counts(
        generator, weights / totals, distinct.searchsorted(words[others]), len(distinct), eta
    )
    counts = np.where(is_rare[:, None], again, by_word[distinct])[codes]

    rows = order.searchsorted(documents[scored])
    chances = (mixtures[rows] * (counts + eta) / totals).sum(1) / mixtures.sum(1)[rows]
    unigrams = frequencies[words[scored]] / frequencies.sum()
    return np.stack([np.bincount(rows, x) for x in (None, np.log(chances), np.log(unigrams))])


def unigram_problems(scores: np.ndarray, length: float, learned: bool) -> list[Problem]:
    """A problem unless the topics gain more than the estimate can flatter them by.

    Under fixed priors a short document locks into a topic, which carries more of the held-out
    documents' influence than can be undone here. `length` is the mean length of a document.
    """
    tokens, *chances = scores.sum(1)
    ours, unigram = np.exp(-np.array(chances) / max(tokens, 1))
    margin = 0.15 if length < _SHORT and not learned else 0.05
    if tokens < _LEAST_TOKENS or ours < (1 - margin) * unigram:
        return []
    remedy = "Try" if learned else "Pass learn_alpha=True and learn_eta=True, or try"
    message = (
        "The topics may predict new documents no better than the unigram model, which has no "
        f"topics: the perplexity is {ours:.0f} against {unigram:.0f}, by an estimate that can be "
        f"{margin:.0%} too low. {remedy} another number of topics, more sweeps or longer documents."
    )
    return [Problem("unigram", message)]
