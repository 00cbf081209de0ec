"""Train a two-tower model as CLIP is trained, on handwritten digits, and retrieve with it.

One tower embeds the left half of a digit and the other its right half. Each half must pick its
partner, in both directions, under a learned temperature. The towers run in chunks, so their
activations never exist for the whole batch, and the gradient is still the whole batch's.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from matplotlib.figure import Figure
from sklearn.cross_decomposition import CCA
from sklearn.datasets import load_digits

import jaxcpc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out"), help="where the plot goes")
parser.add_argument("--quick", action="store_true", help="train briefly")
options = parser.parse_args()

images = np.random.default_rng(0).permutation(load_digits().images.astype(np.float32) / 16)
held_out, images = images[:300], images[300:]


def halves(images: Array) -> tuple[Array, Array]:
    return images[:, :, :4].reshape(-1, 32), images[:, :, 4:].reshape(-1, 32)


def unit(rows: Array) -> Array:
    return rows / jnp.linalg.norm(rows, axis=1, keepdims=True)


class Towers(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.left, self.right = (
            nnx.Sequential(nnx.Linear(32, 128, rngs=rngs), nnx.relu, nnx.Linear(128, 32, rngs=rngs))
            for _ in range(2)
        )
        self.log_temperature = nnx.Param(jnp.log(jnp.float32(0.07)))

    def __call__(self, images: Array) -> tuple[Array, Array]:
        left, right = halves(images)
        return unit(self.left(left)), unit(self.right(right))


@nnx.jit
def train_step(key: Array, model: Towers, optimizer: nnx.Optimizer, images: Array) -> Array:
    noisy = images + 0.1 * jax.random.normal(key, images.shape)

    def objective(model: Towers) -> Array:
        left, right = jaxcpc.encode_in_chunks(model, noisy, chunk_size=256)
        temperature = jnp.exp(model.log_temperature[...])
        return jaxcpc.info_nce(left, right, temperature=temperature, symmetric=True)

    loss, gradients = nnx.value_and_grad(objective)(model)
    optimizer.update(model, gradients)
    return loss


model = Towers(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
for key in jax.random.split(jax.random.key(0), 100 if options.quick else 500):
    loss = train_step(key, model, optimizer, images)
print(f"Loss {loss:.2f} on all {len(images):,} training pairs at once.")

linear = CCA(16, max_iter=2000).fit(*halves(images)).transform(*halves(held_out))
left, right = model(held_out)
print(f"Unseen halves that pick their own partner, where chance is {1 / len(held_out):.1%}:")
for name, features in {"CCA": map(unit, linear), "two towers": (left, right)}.items():
    _, metrics = jaxcpc.info_nce_with_metrics(*features, symmetric=True)
    to_right, to_left = metrics.hits.reshape(2, -1).mean(axis=1)
    print(f"  {name}: {to_right:.1%} from left to right, {to_left:.1%} from right to left")

figure = Figure(figsize=(9, 4.2), layout="constrained")
figure.suptitle("Unseen digits (top), and their left halves with the three best right halves")
best = np.argsort(-left[:10] @ right.T, axis=1)[:, :3]
for index, column in enumerate(figure.subplots(4, 10).T):
    for axes, partner in zip(column, [index, *best[index]], strict=True):
        axes.imshow(np.hstack([held_out[index, :, :4], held_out[partner, :, 4:]]), cmap="gray_r")
        axes.set(xticks=[], yticks=[])
        if partner == index and axes is not column[0]:
            axes.set_xlabel("its own")
options.out.mkdir(parents=True, exist_ok=True)
figure.savefig(options.out / "two_towers.png")
