"""Learn features of handwritten digits without labels, then classify from a few labels.

The data are scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak): 1,797 images
of 8 × 8 pixels.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from rich.console import Console
from rich.table import Table
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import jaxcpc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out"), help="where the plots go")
parser.add_argument("--quick", action="store_true", help="train too briefly to learn much")
parser.add_argument("--seed", type=int, default=0, help="for the weights and the training")
options = parser.parse_args()
budgets, draws = ((5,), 2) if options.quick else ((2, 5, 20), 5)

digits = load_digits()
images, labels = digits.images / 16, digits.target
order = np.random.default_rng(0).permutation(len(images))
train, test = order[:1200], order[1200:]

model = jaxcpc.ImageCPC("tiny", image_shape=(8, 8), rngs=nnx.Rngs(options.seed))
features = {
    "pixels": images.reshape(len(images), -1),
    "untrained network": jaxcpc.embed(model, images).features,
}
steps, validation = (30, None) if options.quick else (None, 0.05)
run = jaxcpc.train(
    jax.random.key(options.seed), model, images[train], steps=steps, validation=validation
)
embeddings = jaxcpc.embed(model, images)
features["CPC"] = embeddings.features


def accuracy(name: str, each: int, draw: int) -> float:
    """Of a linear classifier that sees `each` labelled images of every digit."""
    shuffled = np.random.default_rng(draw).permutation(train)
    few = np.concatenate([shuffled[labels[shuffled] == digit][:each] for digit in range(10)])
    rows = features[name]
    if name == "pixels":  # They do better without the standardising that `probe` does.
        weights = np.full(len(few), 10)  # a tenth of the default penalty
        classifier = LogisticRegression(max_iter=1000).fit(rows[few], labels[few], weights)
        return classifier.score(rows[test], labels[test])
    return jaxcpc.probe(rows[few], labels[few], rows[test], labels[test]).accuracy


table = Table(
    "features",
    *(f"{each} labels a digit" for each in budgets),
    title=f"Accuracy (%) on {len(test)} unseen digits",
    caption=f"mean ± standard error over {draws} draws of the labelled images",
)
for name in features:
    scores = 100 * np.array([[accuracy(name, each, n) for n in range(draws)] for each in budgets])
    table.add_row(name, *(f"{s.mean():.1f} ± {s.std(ddof=1) / draws**0.5:.1f}" for s in scores))
print(run)
Console().print(table)

options.out.mkdir(parents=True, exist_ok=True)
run.plot().savefig(options.out / "cpc_digits_curves.png")
embeddings.plot(labels).savefig(options.out / "cpc_digits_features.png")
print(f"The plots are in {options.out}.")
