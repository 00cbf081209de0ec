"""How good the sentence features are: MR and Subj probes, and finding the next sentence.

python -m benchmarks run cpc_text --data DATA
"""

import gzip
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxcpc
from benchmarks.cpc import common
from jaxcpc.data.source import Reading
from jaxcpc.data.text import Texts, tokenise

HELD_OUT_FROM, CONTEXT, CANDIDATES = 284, 6, 100


def read(path: Path) -> str:
    return gzip.decompress(path.read_bytes()).decode().strip()


def logistic(penalty: float) -> LogisticRegression:
    """From 1.10, scikit-learn takes the L2 penalty as `alpha`, and deprecates its inverse `C`."""
    classifier = LogisticRegression(max_iter=500)
    if "alpha" in classifier.get_params():
        return classifier.set_params(alpha=penalty)
    return classifier.set_params(C=1 / penalty)


def retrieval(scores: np.ndarray) -> list[str]:
    """Row i should pick column i, among it and 99 other sentences of the book."""
    generator, size = np.random.default_rng(0), len(scores)
    shifts = np.stack([generator.choice(size - 1, CANDIDATES - 1, False) + 1 for _ in scores])
    others = np.take_along_axis(scores, (np.arange(size)[:, None] + shifts) % size, 1)
    ranks = (others >= np.diag(scores)[:, None]).sum(1)
    return [common.percent([np.mean(ranks < top)]) for top in (1, 10)]


def main(folder: Path, quick: bool) -> None:
    chapters = [chapter.splitlines() for chapter in read(folder / "books.txt.gz").split("\n\n")]
    books, held_out = chapters[:HELD_OUT_FROM], chapters[HELD_OUT_FROM:]
    runs = [c[n : n + CONTEXT + 1] for c in held_out for n in range(len(c) - CONTEXT)]
    tasks = {}
    for name in ("mr", "subj"):
        rows = [line.split("\t", 1) for line in read(folder / f"{name}.tsv.gz").split("\n")[1:]]
        tasks[name] = [text for _, text in rows], [int(label) for label, _ in rows]

    def probes(features: Any, *steps: Any) -> list[str]:
        folds = StratifiedKFold(2 if quick else 10, shuffle=True, random_state=0)
        classifier = make_pipeline(*steps)
        return [
            common.percent(cross_val_score(classifier, features(texts), labels, cv=folds))
            for texts, labels in tasks.values()
        ]

    def report(title: str) -> None:
        def features(texts: list[str]) -> np.ndarray:
            return jaxcpc.embed(model, [[text] for text in texts]).features

        cells = probes(features, StandardScaler(), logistic(penalty=100))
        source = Texts(runs, Reading(version=1))
        source.number(model.words)
        ids = np.stack([source.read(n, 0, CONTEXT + 1) for n in range(len(runs))])
        latents, contexts = nnx.jit(jaxcpc.TextCPC.encode)(model, ids)
        scores = model.predictor(contexts[:, -2])[:, 0] @ latents[:, -1].T
        common.row(title, *cells, *retrieval(np.asarray(scores)))

    common.header("text, %", "MR", "Subj", "next sentence first of 100", "in the top ten")
    cells = probes(list, TfidfVectorizer(), logistic(penalty=1 / 3))
    tfidf = TfidfVectorizer(analyzer=tokenise).fit([line for book in books for line in book])
    before = sum(tfidf.transform([run[n] for run in runs]) for n in range(CONTEXT))
    scores = (before @ tfidf.transform([run[-1] for run in runs]).T).toarray()
    common.row("tf-idf", *cells, *retrieval(scores))

    model = jaxcpc.TextCPC(8002, words=Texts(books).vocabulary(8002), rngs=nnx.Rngs(0))
    report("untrained")
    common.train(0, model, books, steps=50 if quick else None)
    report("trained")


if __name__ == "__main__":
    given = common.parser(__doc__).parse_args()
    if path := common.found(given.data, "text"):
        main(path, given.quick)
