"""A Bayesian LSTM and a Bayesian Transformer against the same networks at their MAP.

python -m benchmarks run nn_text --data ../shared/data
"""

import argparse
import collections
import gzip
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxbayes import nn

WORDS, STEPS, WIDTH = 5000, 32, 16
NETWORKS = {
    "LSTM": lambda rngs: nn.LSTM(WORDS, [WIDTH], 2, tokens=True, pooling="mean", rngs=rngs),
    "Transformer": lambda rngs: nn.Transformer(
        WORDS, 2, tokens=True, width=WIDTH, layers=1, heads=2, rngs=rngs
    ),
}
METHODS = {"MAP": nn.MAP(), "MAP, stopped after 200 steps": nn.MAP(steps=200)}
METHODS |= {"SGHMC": nn.SGHMC(), "IVON": nn.IVON()}


def read_sentences(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        rows = [line.rstrip("\n").split("\t", 1) for line in file][1:]
    return np.array([text for _, text in rows], object), np.array([int(y) for y, _ in rows])


def split(path: Path) -> list[tuple[Any, np.ndarray]]:
    """A stratified tenth for testing, with the vocabulary of the rest."""
    from sklearn.model_selection import train_test_split

    texts, labels = read_sentences(path)
    parts = train_test_split(np.arange(len(labels)), test_size=0.1, stratify=labels, random_state=0)
    counts = collections.Counter(word for text in texts[parts[0]] for word in text.split())
    number = {word: i + 2 for i, (word, _) in enumerate(counts.most_common(WORDS - 2))}
    ids = np.zeros((len(texts), STEPS), np.int32)
    for row, text in zip(ids, texts, strict=True):
        words = text.split()[:STEPS]
        row[: len(words)] = [number.get(word, 1) for word in words]
    return [((ids[part], ids[part] > 0), labels[part]) for part in parts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--sets", nargs="+", default=["mr", "subj"])
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    if options.data is None or options.quick:
        print("Skipped: this needs --data, and takes minutes.")
        return
    print("| data | network | method | accuracy | NLL | ECE | CPU s |\n" + "|---" * 7 + "|")
    failed = False
    for name in options.sets:
        train, test = split(options.data / "text" / f"{name}.tsv.gz")
        for network, build in NETWORKS.items():
            scores = {}
            for label, method in METHODS.items():
                start = time.process_time()
                posterior = nn.fit(
                    jax.random.key(0), build(nnx.Rngs(0)), *train, "categorical", method
                )
                score = scores[label] = posterior.evaluate(*test)
                print(
                    f"| {name} | {network} | {label} | {score['accuracy']:.3f} | {score['nll']:.3f}"
                    f" | {score['ece']:.3f} | {time.process_time() - start:.0f} |",
                    flush=True,
                )
            ours, theirs = scores["SGHMC"], scores["MAP"]
            failed |= ours["nll"] >= theirs["nll"] or ours["ece"] >= theirs["ece"]
            failed |= ours["accuracy"] < theirs["accuracy"] - 0.01
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
