"""The data sets and the few-label protocol that the CPC benchmarks share."""

import argparse
import gzip
import io
import sys
import tarfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import soundfile

import jaxcpc

FASHION = Path("/usr/share/datasets/fashion-mnist")
"""Where Debian's dataset-fashion-mnist installs."""


class Part(NamedTuple):
    examples: Any
    labels: np.ndarray
    speakers: np.ndarray | None = None


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--data", type=Path, help="the folder of fsdd/, librispeech/ and text/")
    options.add_argument("--fashion", type=Path, default=FASHION, help="Fashion-MNIST's folder")
    options.add_argument("--quick", action="store_true", help="a rough run, to see that it works")
    return options


def found(root: Path | None, name: str) -> Path | None:
    if root is not None and (root / name).exists():
        return root / name
    print(f"Skipped: {name} is missing. Name its folder with --data or --fashion.")
    return None


def header(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def fsdd(archive: Path) -> tuple[Part, Part]:
    """The Free Spoken Digit Dataset, split its own way: takes 0 to 4 are the test."""
    rows: tuple[list, list] = [], []
    with tarfile.open(archive) as files:
        for member in sorted(files, key=lambda member: member.name):
            digit, speaker, take = Path(member.name).stem.split("_")
            wave, _ = soundfile.read(io.BytesIO(files.extractfile(member).read()), dtype="float32")
            rows[int(take) < 5].append((wave, int(digit), speaker))
    columns = (zip(*part, strict=True) for part in rows)
    train, test = (Part(list(w), np.array(d), np.array(s)) for w, d, s in columns)
    return train, test


def fashion(folder: Path) -> tuple[Part, Part]:
    def read(name: str, offset: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=offset)

    train, test = (
        Part(
            read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28),
            read(f"{part}-labels-idx1-ubyte.gz", 8),
        )
        for part in ("train", "t10k")
    )
    return train, test


def choose(labels: np.ndarray, each: int, draw: int) -> np.ndarray:
    """`each` random examples of every class."""
    generator = np.random.default_rng(draw)
    classes = (np.flatnonzero(labels == label) for label in np.unique(labels))
    return np.concatenate([generator.choice(rows, each, replace=False) for rows in classes])


def few_label_scores(train: Part, test: Part, each: int, draws: int) -> list[float]:
    """Probe accuracies on features, for several draws of the labelled examples."""
    chosen = (choose(train.labels, each, draw) for draw in range(draws))
    return [
        jaxcpc.probe(train.examples[rows], train.labels[rows], *test[:2]).accuracy
        for rows in chosen
    ]


def embedded(model: jaxcpc.CPC, *parts: Part) -> list[Part]:
    return [part._replace(examples=jaxcpc.embed(model, part.examples).features) for part in parts]


def percent(scores: Any) -> str:
    """The mean, and its standard error."""
    error = f" ± {100 * np.std(scores, ddof=1) / len(scores) ** 0.5:.1f}" if len(scores) > 1 else ""
    return f"{100 * np.mean(scores):.1f}{error}"


def train(seed: int, model: jaxcpc.CPC, data: Any, **options: Any) -> jaxcpc.Run:
    start = time.process_time()
    run = jaxcpc.train(jax.random.key(seed), model, data, **options)
    print(f"{run}\nin {time.process_time() - start:.0f} CPU seconds", file=sys.stderr)
    return run
