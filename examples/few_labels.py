"""CPC features from unlabelled digits, then a Bayesian classifier on five labels a digit.

With so few labels a point estimate is sure of too much. Averaging over the posterior of the same
model keeps its accuracy and gives probabilities that are nearer the truth. The data are
scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak).
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from flax import nnx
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

encoder = jaxcpc.ImageCPC(image_shape=(8, 8), rngs=nnx.Rngs(0))
jaxcpc.train(key, encoder, images[train], steps=30 if options.quick else 1000)
features = jaxcpc.embed(encoder, images).features
features = (features - features[train].mean(0)) / (features[train].std(0) + 1e-6)
features = PCA(10 if options.quick else 30, random_state=0).fit(features[train]).transform(features)
features /= np.sqrt(features[train].var(0).sum())


def probabilities(weights: jax.Array, x: jax.Array) -> jax.Array:
    return jax.nn.softmax(x @ weights)


def log_likelihood(weights: jax.Array, data: dict[str, Any]) -> jax.Array:
    return jnp.sum(jax.nn.log_softmax(data["x"] @ weights) * jax.nn.one_hot(data["y"], 10), -1)


model = jb.Model(lambda weights: -jnp.sum((weights / 20) ** 2) / 2, log_likelihood)
init, data = np.zeros((features.shape[1], 10)), {"x": features[few], "y": labels[few]}
point = jb.map_estimate(model, init, data=data)
fit = jb.sample(key, model, init, data=data, draws=300 if options.quick else 1000)
predictions = {
    "MAP": np.asarray(probabilities(point.params, features[test])),
    "posterior": jb.predict(probabilities, fit, features[test]).mean((0, 1)),
}

figure, axes = plt.subplots(figsize=(5, 5), layout="constrained")
axes.plot([0, 1], [0, 1], color="grey", linewidth=1)
print(f"{'':10} accuracy    NLL    ECE")
for name, chances in predictions.items():
    sure, right = chances.max(1), chances.argmax(1) == labels[test]
    bins = np.array_split(np.argsort(sure), 8)
    claimed, actual = (np.array([values[b].mean() for b in bins]) for values in (sure, right))
    loss = -np.log(chances[np.arange(len(test)), labels[test]]).mean()
    print(f"{name:10} {right.mean():8.3f} {loss:6.3f} {abs(claimed - actual).mean():6.3f}")
    axes.plot(claimed, actual, "o-", label=name)
axes.set(xlabel="confidence", ylabel="accuracy", title="CPC features, five labels a digit")
axes.legend()
options.out.mkdir(parents=True, exist_ok=True)
figure.savefig(options.out / "few_labels.png")
