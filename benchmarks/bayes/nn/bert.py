"""Bayesian MiniLM on 200 labelled film reviews, against logistic regression on its states.

python -m benchmarks run nn_bert --data ../shared/data [--adapters]
"""

import argparse
import gzip
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from scipy import special

from benchmarks.bayes.nn.text import read_sentences
from jaxbayes import nn

LABELS, TESTS, OTHERS, STEPS = 200, 2000, 500, 48


def mean_states(bert: nn.Bert, inputs: tuple[np.ndarray, ...]) -> np.ndarray:
    run = nnx.jit(lambda bert, ids, mask: (bert(ids, mask) * mask[..., None]).sum(1))
    ids, mask = inputs
    sums = [run(bert, ids[i : i + 50], mask[i : i + 50]) for i in range(0, len(ids), 50)]
    return np.concatenate(sums) / mask.sum(1, keepdims=True)


def scores(probabilities: np.ndarray, doubt: np.ndarray, labels: np.ndarray) -> list[float]:
    """The first rows are reviews, and the rest are from novels."""
    from sklearn.metrics import roc_auc_score

    entropy, reviews = special.entr(probabilities).sum(1), probabilities[:TESTS]
    return [
        np.mean(reviews.argmax(1) == labels),
        nn.metrics.nll(reviews, labels),
        nn.metrics.ece(reviews, labels),
        entropy[:TESTS].mean(),
        entropy[TESTS:].mean(),
        doubt[:TESTS].mean(),
        doubt[TESTS:].mean(),
        roc_auc_score(np.arange(len(doubt)) >= TESTS, doubt if doubt.any() else entropy),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--repeats", type=int, default=5, help="draws of the 200 labels")
    parser.add_argument("--adapters", action="store_true", help="also adapters, on the first draw")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    if options.data is None or options.quick:
        print("Skipped: this needs --data and a download, and takes minutes.")
        return
    from sklearn.linear_model import LogisticRegression, LogisticRegressionCV

    generator = np.random.default_rng(0)
    texts, labels = read_sentences(options.data / "text" / "mr.tsv.gz")
    order = generator.permutation(len(texts))
    with gzip.open(options.data / "text" / "books.txt.gz", "rt") as file:
        novels = generator.choice([line for line in file if line.strip()], OTHERS, replace=False)
    bert = nn.Bert.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    test = bert.tokenize([*texts[order[:TESTS]], *novels], max_length=STEPS, truncate=True)
    test_states, truth = mean_states(bert, test), labels[order[:TESTS]]

    results: dict[str, list[Any]] = {}
    for repeat in range(options.repeats):
        rows = order[TESTS + repeat * LABELS :][:LABELS]
        train = bert.tokenize(texts[rows], max_length=STEPS, truncate=True)
        states, key, rngs = mean_states(bert, train), jax.random.key(repeat), nnx.Rngs(repeat)
        tuned = LogisticRegressionCV(scoring="neg_log_loss", l1_ratios=(0,), max_iter=1000)
        # Before 1.10, scikit-learn warns without this option; from then on, with it.
        if tuned.get_params().get("use_legacy_attributes") == "warn":
            tuned.set_params(use_legacy_attributes=False)
        for name, peer in (("C = 1", LogisticRegression()), ("C cross-validated", tuned)):
            probabilities = peer.fit(states, labels[rows]).predict_proba(test_states)
            result = scores(probabilities, np.zeros(len(probabilities)), truth)
            results.setdefault(f"logistic regression, {name}", []).append(result)
        # This is `BertClassifier(bert, 2)`, less the time to encode the test set again.
        head = nnx.Linear(bert.width, 2, rngs=rngs)
        fits = {
            f"Bayesian head, {method or 'default'}": nn.fit(
                key, head, states, labels[rows], "categorical", method, standardize=False
            ).predict(test_states)
            for method in (None, "laplace")
        }
        if options.adapters and repeat == 0:
            module = nn.BertClassifier(bert, 2, adapter_rank=4, adapter_layers=1, rngs=rngs)
            posterior = nn.fit(key, module, train, labels[rows], "categorical", nn.VI(draws=10))
            fits["head and adapters in the last layer, VI"] = posterior.predict(test)
        for name, prediction in fits.items():
            result = scores(prediction.probabilities, prediction.epistemic, truth)
            results.setdefault(name, []).append(result)

    print(
        "| model | label sets | accuracy | NLL | ECE | entropy, reviews | entropy, novels | "
        "epistemic, reviews | epistemic, novels | AUROC |\n" + "|---" * 10 + "|"
    )
    for name, table in results.items():
        for part in [table, table[:1]] if options.adapters and len(table) > 1 else [table]:
            print(f"| {name} | {len(part)} |", *(f"{v:.3f} |" for v in np.mean(part, 0)))
    ours = np.mean(results["Bayesian head, default"], 0)
    theirs = np.mean(results["logistic regression, C = 1"], 0)
    sys.exit(int(any(ours[1:3] >= theirs[1:3]) or ours[4] <= ours[3]))


if __name__ == "__main__":
    main()
