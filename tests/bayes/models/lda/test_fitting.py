import dataclasses
import itertools

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse

import jaxbayes as jb
from jaxbayes.models import lda
from jaxbayes.models.lda import baseline, fitting

KEY = jax.random.key(0)
GENERATOR = np.random.default_rng(0)
TOPICS = GENERATOR.dirichlet(np.full(200, 0.05), 4)
SHARES = GENERATOR.dirichlet([0.2, 0.2, 0.5, 0.5], 700)
COUNTS = GENERATOR.multinomial(100, SHARES @ TOPICS)
COUNTS[5] = 0
TRAIN, TEST = COUNTS[:600], COUNTS[600:]
WORDS = [f"$\\w{number}$ </script>" for number in range(200)]


def planted_order(fit):
    return optimize.linear_sum_assignment(TOPICS @ fit.topic_words.T, maximize=True)[1]


@pytest.fixture(scope="module")
def fit():
    return lda.fit(KEY, sparse.csc_matrix(TRAIN), 4, 100, 0.3, 0.05, vocabulary=WORDS, chains=2)


def test_planted_topics_and_shares_are_recovered(fit):
    order = planted_order(fit)
    assert abs(fit.topic_words[order] - TOPICS).sum(1).max() < 0.12
    assert abs(fit.document_topics[:, order] - SHARES[:600]).mean() < 0.04
    assert abs(fit.transform(KEY, TEST)[:, order] - SHARES[600:]).mean() < 0.04
    assert [words[0] for words in np.array(fit.top_words())[order]] == [
        WORDS[word] for word in TOPICS.argmax(1)
    ]
    assert fit.agreement.min() > 0.98
    np.testing.assert_allclose(fit.document_topics[5], 0.25)


def test_the_accelerators_blocks_recover_them_too(monkeypatch):
    monkeypatch.setattr(fitting, "gibbs", lambda **_: lda.gibbs(block_size=512))
    fit = lda.fit(KEY, TRAIN, 4, 100, 0.3, 0.05)
    assert abs(fit.topic_words[planted_order(fit)] - TOPICS).sum(1).max() < 0.12


def test_topics_that_only_fit_noise_lose_to_the_unigram_model(fit):
    noise = np.random.default_rng(1).multinomial(100, TOPICS.mean(0), 600) * TRAIN.any(1)[:, None]
    with pytest.warns(jb.SamplingWarning, match="unigram.*learn_alpha=True and learn_eta=True"):
        lost = lda.fit(KEY, noise, 4, 100, 0.01, 0.001, chains=2)
    assert [problem.kind for problem in lost.problems] == ["unigram"] and not fit.problems


def test_the_estimate_without_a_second_fit_is_near_the_held_out_perplexity():
    generator = np.random.default_rng(2)
    documents = np.repeat(np.arange(700), 100)
    topics = np.concatenate([generator.choice(4, 100, p=shares) for shares in SHARES])
    words = (generator.random(len(topics))[:, None] > TOPICS.cumsum(1)[topics]).sum(1)
    alpha = np.array([0.2, 0.2, 0.5, 0.5])
    tokens, ours, _ = baseline.held_out_scores(documents, words, topics, alpha, 0.05).sum(1)
    exact = lda.perplexity(KEY, TOPICS, TEST, alpha=alpha)
    assert np.exp(-ours / tokens) == pytest.approx(exact, rel=0.12)


def test_priors_are_learned():
    fit = lda.fit(KEY, TRAIN, 4, 200, 1.0, 1.0, learn_alpha=True, learn_eta=True)
    np.testing.assert_allclose(fit.alpha[planted_order(fit)], [0.2, 0.2, 0.5, 0.5], rtol=0.25)
    assert 0.035 < fit.eta < 0.07


def test_a_key_fixes_the_result_and_a_checkpoint_is_tied_to_its_data(fit, tmp_path):
    options = {"vocabulary": WORDS, "chains": 2, "checkpoint": tmp_path}
    for _ in range(2):
        again = lda.fit(KEY, TRAIN, 4, 100, 0.3, 0.05, **options)
        np.testing.assert_array_equal(again.topic_words, fit.topic_words)
    with pytest.raises(ValueError, match="data"):
        lda.fit(KEY, TRAIN[::-1], 4, 100, 0.3, 0.05, **options)


def test_switched_labels_do_not_blur_the_mean_and_the_log_joint_is_right():
    documents, words = np.array([[9, 0], [0, 4]]), np.array([[9, 0], [0, 4]])
    both = [np.stack([x, x[:, ::-1]]) for x in (documents, words)]
    mean = fitting._average(*both, np.full((2, 2), 0.1), np.full(2, 0.01))
    assert mean.word_topics.max(0).min() > 0.99 and mean.document_topics.max(1).min() > 0.97
    data, start = lda.prepare(KEY, documents, num_topics=2)
    expected = jax.jit(lda.logdensity)(start | {"topics": np.repeat([0, 1], [9, 4])}, data)
    np.testing.assert_allclose(mean.log_joint, expected, rtol=1e-4)


def test_new_documents_match_enumeration(fit):
    words = TOPICS.mean(0).argsort()[[-1, -9, -30]]
    total, mass = np.zeros(4), 0
    for topics in itertools.product(range(4), repeat=3):
        counts, chance = fit.alpha.copy(), 1
        for word, topic in zip(words, topics, strict=True):
            chance *= counts[topic] * fit.topic_words[topic, word]
            counts[topic] += 1
        total, mass = total + chance * counts / counts.sum(), mass + chance
    shares = fit.transform(KEY, [[WORDS[word] for word in words] + ["unknown"]] * 200)
    assert (abs(shares.mean(0) - total / mass) < 4.5 * shares.std(0) / 200**0.5 + 1e-3).all()


def test_perplexity_ranks_topics_and_is_exact_where_shares_do_not_matter(fit):
    assert lda.perplexity(KEY, np.ones((4, 200)), TEST, alpha=0.3) == pytest.approx(200)
    truth = lda.perplexity(KEY, TOPICS + 1e-9, TEST, alpha=0.3)
    assert 0.99 * truth < fit.perplexity(KEY, TEST) < 1.02 * truth


def test_perplexity_does_not_see_the_tokens_that_it_scores():
    one_of_each = np.tile([1, 1, 0, 0], (50, 1))
    chance = 0.3 / (1 + 4 * 0.3)
    found = lda.perplexity(KEY, np.eye(4), one_of_each, alpha=0.3)
    assert found == pytest.approx(1 / chance, rel=1e-4)


def test_coherence_is_normalised_mutual_information(fit):
    topics = np.array([[4, 3, 0, 0], [4, 0, 3, 0], [4, 0, 0, 3]])
    small = dataclasses.replace(fit, topic_words=topics, vocabulary=None)
    counts = np.array([[1, 2, 0, 1], [3, 1, 0, 0], [0, 0, 1, 1], [0, 0, 1, 0]])
    np.testing.assert_allclose(small.coherence(counts, count=2), [1, -1, 0], atol=1e-12)


def test_a_data_frames_columns_are_matched_by_name(fit):
    frame = pd.DataFrame(TEST, columns=WORDS)
    expected = fit.transform(KEY, TEST)
    np.testing.assert_array_equal(fit.transform(KEY, frame[WORDS[::-1]]), expected)
    with pytest.raises(ValueError, match="200 words"):
        fit.transform(KEY, TEST[:, :-1])


def test_save_export_and_plot(fit, tmp_path):
    fit.save(tmp_path / "topics")
    loaded = jb.load(tmp_path / "topics")
    assert loaded.top_words() == fit.top_words()
    exported = loaded.to_pyldavis()
    np.testing.assert_array_equal(exported["term_frequency"], TRAIN.sum(0))
    np.testing.assert_allclose(exported["topic_term_dists"].sum(1), 1)
    assert "start_index" not in exported  # To pyLDAvis's page, topic 0 means that none is chosen.
    assert not any("</" in word for word in exported["vocab"])
    figure = loaded.plot([0])
    figure.savefig(tmp_path / "topics.png")  # It would fail if the words were read as mathematics.
    plt.close(figure)


@pytest.mark.parametrize("num_topics", [1, 300])
def test_one_token_and_extreme_priors_leave_no_zeros(num_topics):
    fit = lda.fit(KEY, np.array([[1]]), num_topics, 4, 1e-8, 1e-8, exact=False)
    assert (fit.topic_words > 0).all() and (fit.document_topics > 0).all()
    np.testing.assert_allclose(fit.document_topics.sum(), 1)


def test_float64_gives_the_same_topics(x64):
    fit = lda.fit(KEY, TRAIN, 4, 100, 0.3, 0.05, learn_alpha=True)
    assert abs(fit.transform(KEY, TEST)[:, planted_order(fit)] - SHARES[600:]).mean() < 0.04


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        (np.array([[1, -1]]), {}, r"counts\[0, 1\] is -1"),
        (sparse.csr_array([[0.5, 1]]), {}, "tf-idf"),
        (np.array([[np.nan, 1]]), {}, "is nan"),
        (np.zeros((2, 2)), {}, "no tokens"),
        ([[], []], {}, "no tokens"),
        (["raw text"], {}, "Split text"),
        ([[(0, 2)], [(1, 1)]], {}, "pairs"),
        ([[0, 2], [1, 0]], {}, "rows of counts or lists of word ids"),
        ("ap.ldac", {}, "read_ldac"),
        (TEST, {"num_topics": 0}, "num_topics"),
        (TEST, {"num_topics": 2.5}, "num_topics"),
        (TEST, {"alpha": 0}, "alpha must be from"),
        (TEST, {"alpha": [1, 2]}, "alpha must be 1 number or 20"),
        (TEST, {"eta": np.nan}, "eta must be from"),
        (TEST, {"vocabulary": ["a"]}, "vocabulary has 1 words"),
    ],
)
def test_bad_input_is_refused(counts, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lda.fit(KEY, counts, **options)
