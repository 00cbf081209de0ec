"""A Bayesian LSTM and a Bayesian Transformer against the same networks when they are optimised.

python -m benchmarks run nn_text --data DATA [--sets mr] [--networks Transformer]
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
import optax
from flax import nnx
from scipy import special

from jaxbayes import nn

WORDS, STEPS, WIDTH = 5000, 32, 16
NETWORKS = {
    "LSTM": lambda rngs: nn.LSTM(WORDS, [WIDTH], 2, tokens=True, pooling="mean", rngs=rngs),
    "Transformer": lambda rngs: nn.Transformer(
        WORDS, 2, tokens=True, width=WIDTH, layers=1, heads=2, rngs=rngs
    ),
}
METHODS = {"MAP": nn.MAP(), "short": nn.MAP(steps=200), "IVON": nn.IVON(), "SGHMC": nn.SGHMC()}
LABELS = {"short": "MAP, stopped after 200 steps", "Adam": "Adam, stopped early"}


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


def early_stopped(module: nnx.Module, x: Any, y: np.ndarray) -> nnx.Module:
    """Plain Adam, at the learning rate and the step that best predict a tenth of the rows."""
    (graph, start), held, adam = nnx.split(module), np.arange(len(y) // 10), optax.scale_by_adam()

    @jax.jit
    def loss(params: Any, rows: jax.Array) -> jax.Array:
        *inputs, labels = (jax.numpy.asarray(array)[rows] for array in (*x, y))
        logits = nnx.merge(graph, params)(*inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(params: Any, state: Any, rows: jax.Array, rate: float) -> Any:
        directions, state = adam.update(jax.grad(loss)(params, rows), state)
        return jax.tree.map(lambda p, d: p - rate * d, params, directions), state

    best, generator = (np.inf, start), np.random.default_rng(0)
    for rate in (1e-3, 3e-3, 1e-2):
        params, state, losses = start, adam.init(start), [np.inf]
        while len(losses) - np.argmin(losses) <= 8:
            for rows in generator.choice(np.arange(len(held), len(y)), (10, 128), replace=False):
                params, state = step(params, state, rows, rate)
            losses.append(float(loss(params, held)))
            best = min(best, (losses[-1], params), key=lambda pair: pair[0])
    return nnx.merge(graph, best[1])


def scores(method: str, module: nnx.Module, train: Any, test: Any) -> dict[str, float]:
    start, (x, y) = time.process_time(), test
    if method == "Adam":
        logits = nnx.jit(type(module).__call__)(early_stopped(module, *train), *x)
        probabilities = special.softmax(np.float64(logits), axis=1)
    else:
        posterior = nn.fit(jax.random.key(0), module, *train, "categorical", METHODS[method])
        probabilities = posterior.predict(x).probabilities
    return {
        "accuracy": np.mean(probabilities.argmax(1) == y),
        "nll": nn.metrics.nll(probabilities, y),
        "ece": nn.metrics.ece(probabilities, y),
        "seconds": time.process_time() - start,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--sets", nargs="+", default=["mr", "subj"])
    for option, names in (("--networks", [*NETWORKS]), ("--methods", ["Adam", *METHODS])):
        parser.add_argument(option, nargs="+", choices=names, default=names)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    if options.data is None or options.quick:
        print("Skipped: this needs --data, and takes minutes.")
        return
    print("| data | network | method | accuracy | NLL | ECE | CPU s |\n" + "|---" * 7 + "|")
    failed = False
    for name in options.sets:
        train, test = split(options.data / "text" / f"{name}.tsv.gz")
        for network in options.networks:
            found = {}
            for method in options.methods:
                found[method] = scores(method, NETWORKS[network](nnx.Rngs(0)), train, test)
                cells = "{accuracy:.3f} | {nll:.3f} | {ece:.3f} | {seconds:.0f}"
                label = f"{name} | {network} | {LABELS.get(method, method)}"
                print(f"| {label} | {cells.format(**found[method])} |", flush=True)
            if {"SGHMC", "MAP"} <= found.keys():
                ours, theirs = found["SGHMC"], found["MAP"]
                failed |= ours["nll"] >= theirs["nll"] or ours["ece"] >= theirs["ece"]
                failed |= ours["accuracy"] < theirs["accuracy"] - 0.01
            if {"IVON", "Adam"} <= found.keys():
                failed |= found["IVON"]["nll"] >= found["Adam"]["nll"]
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
