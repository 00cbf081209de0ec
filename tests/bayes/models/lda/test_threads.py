import jax
import numpy as np
import pytest

from jaxbayes.models import lda
from jaxbayes.models.lda import partition, threads
from jaxbayes.run import loop
from jaxbayes.run.driver import run_kernel

KEY, TOPICS = jax.random.key(0), 3
pytestmark = pytest.mark.filterwarnings("ignore::jaxbayes.SamplingWarning")


@pytest.fixture(scope="module")
def counts():
    """Neither the documents nor the words divide evenly into parts."""
    generator = np.random.default_rng(0)
    chances = generator.dirichlet([0.3] * TOPICS, 203) @ generator.dirichlet([0.1] * 61, TOPICS)
    return generator.multinomial(100, chances)


@pytest.fixture
def sweeps(monkeypatch):
    """Let this small corpus go to threads, and list the sweeps that they make."""
    made, sweep = [], threads.ThreadedSweeps._sweep
    monkeypatch.setattr(partition, "LEAST_TOKENS", 0)
    monkeypatch.setattr(threads.ThreadedSweeps, "_sweep", lambda *x: made.append(1) or sweep(*x))
    return made


def run(counts, kernel, start=None, **options):
    data, random = lda.prepare(KEY, counts, num_topics=TOPICS)
    starts = jax.tree.map(lambda leaf: leaf[None], random) if start is None else start
    return data, run_kernel(KEY, kernel, starts, data=data, devices=jax.devices()[:1], **options)


@pytest.mark.parametrize("parts", [2, 4])
def test_the_counts_are_those_of_the_topics(counts, sweeps, monkeypatch, parts):
    monkeypatch.setattr(threads, "parts_for", lambda tokens: parts)
    data, result = run(counts, lda.gibbs(), warmup=3, draws=2)
    before, topics = result.draws["topics"][0]
    for ids, table in zip(data[:2], result.states.counts, strict=False):
        expected = np.zeros_like(table[0])
        np.add.at(expected, (ids, topics), 1)
        np.testing.assert_array_equal(table[0], expected)
    np.testing.assert_array_equal(result.states.counts.totals[0], np.bincount(topics, None, 8))
    assert result.stats["moved"][0, -1] == pytest.approx(np.mean(before != topics))
    assert len(sweeps) == 5


@pytest.mark.long
def test_threads_sample_what_the_exact_sweep_does(counts, sweeps):
    data, settled = run(counts, lda.gibbs(), warmup=100, draws=1)
    density = jax.jit(jax.vmap(lambda position: lda.logdensity(position, data)))
    means = []
    for kernel in (lda.gibbs(), lda.gibbs(exact=True)):
        result = run(counts, kernel, settled.states.position, warmup=0, draws=200, thin=3)[1]
        values = density(jax.tree.map(lambda leaf: leaf[0], result.draws)), result.stats["moved"][0]
        means.append(np.reshape(values, (2, 10, -1)).astype(float).mean(-1))
    gaps = means[0] - means[1]
    # Ten batch means: a false alarm has a chance of 0.3% for each of the two.
    assert (abs(gaps.mean(1)) < 4 * gaps.std(1, ddof=1) / 10**0.5).all()
    assert len(sweeps) == 701


def test_draws_do_not_depend_on_chunks_or_on_a_stop(counts, sweeps, monkeypatch, tmp_path):
    kernel, lengths = lda.gibbs(learn_alpha=True, learn_eta=True), {"warmup": 15, "draws": 10}
    whole = run(counts, kernel, **lengths)[1]
    monkeypatch.setattr(loop, "_CHUNK_SECONDS", 0)
    sweep = threads.ThreadedSweeps._sweep

    def stopping(*arguments):
        if len(sweeps) == 25 + 18:
            sweeps.append(1)
            raise KeyboardInterrupt
        return sweep(*arguments)

    monkeypatch.setattr(threads.ThreadedSweeps, "_sweep", stopping)
    assert run(counts, kernel, checkpoint=tmp_path, **lengths)[1].interrupted
    resumed = run(counts, kernel, checkpoint=tmp_path, **lengths)[1]
    jax.tree.map(np.testing.assert_array_equal, whole[:3], resumed[:3])
    assert len(np.unique(whole.draws["eta"])) == 2


def test_a_checkpoint_of_one_core_goes_on_in_threads(counts, sweeps, monkeypatch, tmp_path):
    def fit(**options):
        return lda.fit(KEY, counts, TOPICS, 120, learn_eta=True, **options)

    def stop(self, bar):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(partition, "LEAST_TOKENS", np.inf)
        serial = fit()
        patch.setattr(loop.Loop, "_draw", stop)
        with pytest.raises(KeyboardInterrupt):
            fit(checkpoint=tmp_path)
    resumed = fit(checkpoint=tmp_path)
    assert len(sweeps) == 60
    np.testing.assert_allclose(resumed.topic_words, serial.topic_words, atol=0.01)
    assert resumed.eta == pytest.approx(serial.eta, rel=0.3)


def test_larger_corpora_get_more_parts():
    sizes = 100_000, 3_900_000, 4_000_000, 16_000_000, 10**9
    assert list(map(partition.parts_for, sizes)) == [2, 2, 4, 8, 8]
