"""LDA: time to tomotopy's held-out perplexity, the bias of our short cuts, and growth.

The target is 2% above the perplexity of tomotopy's topics after 500 sweeps on every core. Each
library's row is its first run or snapshot that reaches it, or else its last. Ours is a first call
in a fresh process, compilation included. tomotopy's topics are also scored averaged over the
second half of its sweeps, as ours are, though it has no such option. scikit-learn and gensim get
the CPU time of tomotopy's whole run. One evaluator, with one key, scores them all.
"""

import functools
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import sparse

from benchmarks.bayes.models import common
from benchmarks.suite.tables import table
from jaxbayes.core import storage
from jaxbayes.core.trees import take
from jaxbayes.models import lda

ALPHA, ETA, PEER_SWEEPS = 0.1, 0.01, 500
LADDER = [30, 40, 50, 60, 80, 100, 130, 160, 200, 250, 300, 400, 500]


def simulate(tokens: int, words: int, topics: int = 20) -> sparse.csr_array:
    generator, documents = np.random.default_rng(0), tokens // 200
    by_topic = generator.multinomial(200, generator.dirichlet(np.full(topics, ALPHA), documents))
    counts = sparse.csr_array((documents, words), dtype=np.int32)
    for column in by_topic.T:
        rows = np.repeat(np.arange(documents), column)
        drawn = generator.choice(words, len(rows), p=generator.dirichlet(np.full(words, 0.05)))
        counts += sparse.csr_array((np.ones(len(rows), np.int32), (rows, drawn)), counts.shape)
    return counts


def corpus(root: Path | None, name: str) -> tuple[sparse.csr_array, sparse.csr_array]:
    if root is None:
        counts = simulate(
            *{"ap": (440_000, 10_000), "nips": (1_870_000, 7600)}.get(name, (60_000, 500))
        )
        return counts[counts.shape[0] // 10 :], counts[: counts.shape[0] // 10]
    counts = lda.read_ldac(root / "corpora" / f"{name}.ldac.gz")
    test = np.loadtxt(root / "corpora" / f"{name}.test_docs.txt", dtype=int)
    return counts[np.setdiff1d(np.arange(counts.shape[0]), test)], counts[test]


def ours(counts: Any, topics: int, seed: int, sweeps: int) -> dict:
    with (clock := common.Clock()).running():
        fit = lda.fit(jax.random.key(seed), counts, topics, sweeps, ALPHA, ETA, progress=False)
    return {"snapshots": [clock.read() | {"passes": sweeps, "topics": fit.topic_words}]}


def tomotopy(counts: Any, topics: int, seed: int) -> dict:
    import tomotopy

    warnings.filterwarnings("ignore", "The training result may differ")
    model, clock = tomotopy.LDAModel(k=topics, alpha=ALPHA, eta=ETA, seed=seed + 1), common.Clock()
    model.optim_interval = 0
    for start, end in zip(counts.indptr, counts.indptr[1:], strict=False):
        model.add_doc(
            np.repeat(counts.indices[start:end], counts.data[start:end]).astype(str).tolist()
        )
    history, last, averaged = [], [], []
    for done in range(10, PEER_SWEEPS + 1, 10):
        with clock.running():
            model.train(10, workers=common.CORES)
        found = np.array([model.get_topic_word_dist(k, normalize=False) for k in range(topics)])
        full = np.full((topics, counts.shape[1]), ETA, np.float32)
        full[:, list(map(int, model.used_vocabs))] = found
        history.append(full / full.sum(1, keepdims=True))
        if done in LADDER:
            last.append(clock.read() | {"passes": done, "topics": history[-1]})
            averaged.append(last[-1] | {"topics": np.mean(history[len(history) // 2 :], 0)})
    return {"snapshots": last, "averaged": averaged}


def variational(counts: Any, topics: int, seed: int, library: str, budget: float) -> dict:
    """Online variational Bayes, which in this time gets further than the batch form."""
    if library == "sklearn":
        from sklearn.decomposition import LatentDirichletAllocation

        model = LatentDirichletAllocation(
            topics,
            doc_topic_prior=ALPHA,
            topic_word_prior=ETA,
            total_samples=counts.shape[0],
            random_state=seed,
        )
        step, read = functools.partial(model.partial_fit, counts), lambda: model.components_
    else:
        from gensim import matutils, models

        documents = list(matutils.Sparse2Corpus(sparse.csr_matrix(counts), documents_columns=False))
        words = {word: str(word) for word in range(counts.shape[1])}
        options = {"alpha": ALPHA, "eta": ETA, "chunksize": 256, "eval_every": None}
        model = models.LdaModel(None, topics, words, random_state=seed, **options)
        step, read = functools.partial(model.update, documents), model.get_topics
    clock, snapshots, passes = common.Clock(), [], 0
    while clock.cpu < budget:
        with clock.running():
            step()
        passes += 1
        if passes.bit_count() == 1 or clock.cpu >= budget:
            snapshots.append(clock.read() | {"passes": passes, "topics": np.array(read())})
    return {"snapshots": snapshots}


def compare(options: Any, name: str, topics: int) -> tuple[list[list], bool]:
    train, test = corpus(options.data, name)

    def run(library: str, job: Any, *arguments: Any) -> dict:
        path = options.out / f"{name}-{topics}-{options.seed}-{library}"
        if not path.exists() and library.split("-")[0] in options.libraries:
            result = common.fresh(job, train, topics, options.seed, *arguments)
            storage.write(path, "benchmark", 1, result)
        return storage.read(path, "benchmark", 1)[1] if path.exists() else {}

    def score(snapshot: dict) -> float:
        return lda.perplexity(jax.random.key(0), snapshot["topics"], test, alpha=ALPHA, sweeps=50)

    def first_good(label: str, snapshots: Any) -> list[list]:
        row = []
        for snapshot in snapshots:
            value = score(snapshot)
            row = [name, topics, label, snapshot["passes"], f"{value:.0f}", value <= target]
            row += [snapshot["seconds"], snapshot["cpu"]]
            if value <= target:
                break
        return [row] if row else []

    peer = run("tomotopy", tomotopy)
    if options.no_scores:
        return [], True
    target = 1.02 * score(peer["snapshots"][-1]) if peer else 0
    ladder = options.ladder if peer else options.ladder[-1:]
    runs = (x for n in ladder for x in run(f"jaxbayes-{n}", ours, n).get("snapshots", []))
    rows = first_good("jaxbayes", runs)
    sound = not (peer and rows) or rows[0][5]
    if peer and not options.only_ours:
        rows += first_good("tomotopy, whole run", peer["snapshots"][-1:])
        rows += first_good("tomotopy", peer["snapshots"])
        rows += first_good("tomotopy, averaged", peer["averaged"])
        for library in ("sklearn", "gensim"):
            result = run(library, variational, library, peer["snapshots"][-1]["cpu"])
            rows += first_good(library, result.get("snapshots", []))
    return [
        [*row[:5], "yes" if row[5] else "no", *row[6:], row[6] / rows[0][6]] for row in rows
    ], sound


def bias(options: Any) -> None:
    """Each form of the sweep continues from one settled state, so they explore the same mode."""
    from jaxbayes.run.driver import run_kernel

    train = corpus(options.data, options.corpora[0])[0][:600]
    data, start = lda.prepare(jax.random.key(0), train, num_topics=20)
    density = jax.jit(lda.logdensity)
    starts = jax.tree.map(lambda leaf: leaf[None], start)
    settled = run_kernel(
        jax.random.key(0), lda.gibbs(), starts, data=data, warmup=600, draws=1
    ).states

    def chain_means(key: jax.Array, kernel: Any, chains: int) -> np.ndarray:
        starts = jax.tree.map(lambda leaf: np.repeat(leaf, chains, 0), settled.position)
        run = run_kernel(key, kernel, starts, data=data, warmup=20, draws=10, thin=6)
        values = [density(take(run.draws, index), data) for index in np.ndindex(chains, 10)]
        return np.mean([np.reshape(values, (chains, 10)) / data.size, run.stats["moved"]], -1)

    rows = []
    for label, (kernel, together) in {
        "exact": (lda.gibbs(exact=True), 4),
        "shared table (CPU)": (lda.gibbs(exact=False), 4),
        "shared table, on threads (CPU, a lone chain)": (lda.gibbs(exact=False), 1),
        "blocks (accelerators)": (lda.gibbs(block_size=int(data.size) // 128), 4),
    }.items():
        keys = jax.random.split(jax.random.key(1), 4 // together)
        means = np.hstack([chain_means(key, kernel, together) for key in keys])
        rows.append([label, *(f"{x.mean():.4f} ± {x.std(ddof=1) / 2:.4f}" for x in means)])
    print(table(["sweep", "log joint per token", "share of tokens moved"], rows), end="\n\n")


def growth(tokens: int) -> dict:
    counts = simulate(tokens, 50_000)
    return common.sweep_cost(lambda n: lda.fit(jax.random.key(0), counts, 100, n, draws=1))


def main() -> int:
    parser = common.parser(__doc__, ["peers", "bias", "growth"])
    libraries = ["jaxbayes", "tomotopy", "sklearn", "gensim"]
    parser.add_argument("--libraries", nargs="*", choices=libraries, default=libraries)
    parser.add_argument("--corpora", nargs="+", default=["ap", "nips"])
    parser.add_argument("--topics", nargs="+", type=int, default=[20, 100])
    parser.add_argument("--ladder", nargs="+", type=int, default=LADDER, help="our sweeps to try")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep runs here, and reuse those it has")
    parser.add_argument("--no-scores", action="store_true", help="only run tomotopy, into --out")
    parser.add_argument("--only-ours", action="store_true", help="leave out the peers' rows")
    options = parser.parse_args()
    if options.quick:
        options.data, options.corpora, options.topics = None, ["small"], [20]
        options.parts = ["peers"]
    options.libraries = list(filter(common.installed, options.libraries))
    sound = True
    if "peers" in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            options.out = options.out or Path(folder)
            results = [
                compare(options, name, k) for name in options.corpora for k in options.topics
            ]
        header = [
            "corpus",
            "K",
            "library",
            "passes",
            "perplexity",
            "reached",
            "s",
            "CPU s",
            "× ours",
        ]
        print(table(header, [row for rows, _ in results for row in rows]), end="\n\n")
        sound = all(passed for _, passed in results)
    if "bias" in options.parts:
        bias(options)
    if "growth" in options.parts:
        common.print_growth("tokens, K = 100", growth, 20_000_000)
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
