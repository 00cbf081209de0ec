"""CPC features from unlabelled digits, then a Bayesian classifier on five labels a digit.

Each digit is a Gaussian in the features' leading components, with means and scales of its own. A
point estimate of those from five examples is sure of too much. The posterior allows for how little
five examples say, and gives probabilities that are nearer the truth. That is not so for every
model: the posterior of a softmax regression can be too timid, and its MAP the better calibrated.
The data are scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak).
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from flax import nnx
from jax.scipy.stats import norm
from scipy.special import log_softmax, logsumexp
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import jaxbayes as jb
import jaxcpc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the plot")
parser.add_argument("--quick", action="store_true", help="train too briefly to learn much")
options, key = parser.parse_args(), jax.random.key(0)

digits = load_digits()
images, labels = digits.images / 16, digits.target
train, test = np.split(np.random.default_rng(0).permutation(len(images)), [1200])
few = np.concatenate([train[labels[train] == digit][:5] for digit in range(10)])

encoder = jaxcpc.ImageCPC("tiny", image_shape=(8, 8), rngs=nnx.Rngs(0))
jaxcpc.train(key, encoder, images[train], steps=30 if options.quick else 1000)
features = jaxcpc.embed(encoder, images).features
features = (features - features[train].mean(0)) / (features[train].std(0) + 1e-6)
size = 10 if options.quick else 20
features = PCA(size, whiten=True, random_state=0).fit(features[train]).transform(features)


def log_prior(p: dict[str, jax.Array]) -> jax.Array:
    """The features have unit variance, which a digit's mean and its scatter share."""
    return norm.logpdf(p["mean"], 0, 0.7).sum() + norm.logpdf(p["log_scale"], -0.35, 0.5).sum()


def by_digit(p: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    """The log-density of each row under each digit."""
    return norm.logpdf(x[:, None], p["mean"], jnp.exp(p["log_scale"])).sum(-1)


def log_likelihood(p: dict[str, jax.Array], data: dict[str, Any]) -> jax.Array:
    return norm.logpdf(data["x"], p["mean"][data["y"]], jnp.exp(p["log_scale"])[data["y"]]).sum(-1)


model, data = jb.Model(log_prior, log_likelihood), {"x": features[few], "y": labels[few]}
init = {"mean": np.zeros((10, size)), "log_scale": np.zeros((10, size))}
point = jb.map_estimate(model, init, data=data)
fit = jb.sample(key, model, init, data=data, draws=300 if options.quick else 1000)
predictions = {
    "MAP": log_softmax(by_digit(point.params, features[test]), 1),
    "posterior": log_softmax(logsumexp(jb.predict(by_digit, fit, features[test]), (0, 1)), 1),
}

figure, axes = plt.subplots(figsize=(5, 5), layout="constrained")
axes.plot([0, 1], [0, 1], color="grey", linewidth=1)
print(f"{'':10} accuracy    NLL    ECE")
for name, log_chances in predictions.items():
    sure, right = np.exp(log_chances.max(1)), log_chances.argmax(1) == labels[test]
    bins = np.array_split(np.argsort(sure), 8)
    claimed, actual = (np.array([values[b].mean() for b in bins]) for values in (sure, right))
    loss = -log_chances[np.arange(len(test)), labels[test]].mean()
    print(f"{name:10} {right.mean():8.3f} {loss:6.3f} {abs(claimed - actual).mean():6.3f}")
    axes.plot(claimed, actual, "o-", label=name)
axes.set(xlabel="confidence", ylabel="accuracy", title="CPC features, five labels a digit")
axes.legend()
options.out.mkdir(parents=True, exist_ok=True)
figure.savefig(options.out / "few_labels.png")
