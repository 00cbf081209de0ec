import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxbayes as jb
from jaxbayes.models import lda
from jaxbayes.models.lda import state, tokens

KEY = jax.random.key(0)
COUNTS = np.array([[2, 1, 0], [0, 1, 1]])
ALPHA, ETA = np.array([0.3, 0.8]), 0.2
STATES = np.array(list(itertools.product(range(2), repeat=5)), np.int32)


def exact_log_joint(topics):
    """By the chain rule of Pólya urns, which shares no formula with the library."""
    by_document, by_word, value = np.zeros((2, 2)), np.zeros((3, 2)), 0
    for d, w, k in zip([0, 0, 0, 1, 1], [0, 0, 1, 1, 2], topics, strict=True):
        value += np.log((by_document[d, k] + ALPHA[k]) / (by_document[d] + ALPHA).sum())
        value += np.log((by_word[w, k] + ETA) / (by_word[:, k] + ETA).sum())
        by_document[d, k] += 1
        by_word[w, k] += 1
    return value


POSTERIOR = special.softmax([exact_log_joint(topics) for topics in STATES])


def prepared():
    return lda.prepare(KEY, COUNTS, num_topics=2, alpha=ALPHA, eta=ETA)


def p_value(run_each, kernel, chains=20_000):
    """Of the final states of independent chains, against enumeration. Passing needs 1e-3."""
    data, start = jax.tree.map(lambda x: np.broadcast_to(x, (chains, *x.shape)), prepared())
    codes = run_each(kernel, data, start, 25)["topics"] @ 2 ** np.arange(5)[::-1]
    return stats.chisquare(np.bincount(codes, minlength=32), chains * POSTERIOR).pvalue


@pytest.mark.parametrize("options", [{"exact": True}, {"block_size": 1}])
def test_exact_sweeps_match_enumeration(run_each, options):
    assert p_value(run_each, lda.gibbs(**options)) > 1e-3


def test_a_shared_table_matches_enumeration_with_50_entries_for_each_read(run_each, monkeypatch):
    monkeypatch.setattr(tokens, "NOISE_TABLE", 512)
    assert p_value(run_each, lda.gibbs(exact=False)) > 1e-3


def test_enumeration_catches_the_bias_of_drawing_a_whole_corpus_at_once(run_each):
    assert p_value(run_each, lda.gibbs(block_size=5), 2000) < 1e-9


def test_logdensity_is_the_joint_probability():
    data, start = prepared()
    values = jax.jit(jax.vmap(lambda z: lda.logdensity(start | {"topics": z}, data)))(STATES)
    np.testing.assert_allclose(values, [exact_log_joint(topics) for topics in STATES], atol=1e-4)


@pytest.mark.parametrize("size", [8, 32, 104, 288])
def test_the_packed_maximum_is_the_argmax(size):
    scores = np.random.default_rng(0).permuted(np.tile(1.05 ** np.arange(size), (200, 1)), axis=1)
    found = jax.jit(jax.vmap(tokens._largest))(scores.astype(np.float32))
    np.testing.assert_array_equal(found, scores.argmax(1))


@pytest.mark.filterwarnings("ignore::jaxbayes.SamplingWarning")
def test_the_sweep_composes_with_a_users_kernel_for_the_priors():
    data, start = prepared()

    def logdensity(position, data):
        priors = np.append(ALPHA, ETA), jax.numpy.append(position["alpha"], position["eta"])
        pinned = -(((priors[1] - priors[0]) / 1e-2) ** 2).sum()
        return lda.logdensity(position, data) + pinned

    kernel = jb.gibbs({"topics": lda.gibbs(), ("alpha", "eta"): jb.random_walk()})
    supports = {"topics": jb.discrete, "alpha": jb.positive, "eta": jb.positive}
    fit = jb.sample(
        KEY, logdensity, start, data=data, supports=supports, kernel=kernel, chains=1, draws=8000
    )
    np.testing.assert_allclose(fit.draws["topics"].mean((0, 1)), POSTERIOR @ STATES, atol=0.05)


def test_cooling_ends_at_the_users_eta():
    corpus = lda.prepare(KEY, np.ones((2, 5), int))[0]._replace(cooling=4)
    found = jax.jit(lambda sweeps: state._cooled(corpus, np.float32(0.005), 4, sweeps))
    np.testing.assert_allclose(found(np.array([0, 2, 4, 9])), [0.5, 0.05, 0.005, 0.005], rtol=1e-5)


def test_no_table_is_copied_for_each_token(largest_copy_in_native_loops):
    data, start = lda.prepare(KEY, np.ones((300, 400), int), num_topics=100)
    assert largest_copy_in_native_loops(lda.gibbs(), data, start) <= 104


def test_it_lowers_for_accelerators(lower_for):
    data, start = lda.prepare(KEY, np.ones((300, 400), int))
    assert "scatter" in lower_for(lda.gibbs(learn_alpha=True), data, start)
