"""Your own Flax network on 200 digits: its calibration, and its doubt about an unseen class."""

import argparse
from pathlib import Path

import jax
import matplotlib.pyplot as plt
from flax import nnx
from sklearn.datasets import load_digits

from jaxbayes import nn


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(64, 32, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(32, 9, rngs=rngs)

    def __call__(self, pixels: jax.Array) -> jax.Array:
        return self.head(self.dropout(nnx.relu(self.hidden(pixels / 16))))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out"))
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()

pixels, digits = load_digits(return_X_y=True)
x, y, nines = pixels[digits < 9], digits[digits < 9], pixels[digits == 9]
module = Classifier(nnx.Rngs(0))
methods = {"MAP": nn.MAP(), "Posterior": nn.MCLMC(chains=2) if options.quick else None}
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.5), layout="constrained")
for name, method in methods.items():
    # The module scales the pixels itself.
    posterior = nn.fit(
        jax.random.key(0), module, x[:200], y[:200], "categorical", method, standardize=False
    )
    print(name, {k: round(v, 3) for k, v in posterior.evaluate(x[200:], y[200:]).items()})
    posterior.plot_reliability(x[200:], y[200:], label=name, ax=left)
for name, images in (("new digits 0 to 8", x[200:]), ("nines, never seen", nines)):
    right.hist(posterior.predict(images).epistemic, 25, density=True, alpha=0.6, label=name)
right.set(xlabel="Epistemic uncertainty, nats", ylabel="Density")
right.legend()
options.out.mkdir(parents=True, exist_ok=True)
figure.savefig(options.out / "nn_digits.png", dpi=120)
