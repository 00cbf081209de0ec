"""Add `jaxcpc.info_nce` to a Flax project's own model and training loop, in NNX and in Linen.

Two towers embed the top and the bottom half of a handwritten digit. Each top half must pick
its own bottom half out of the batch.
"""

import argparse
from pathlib import Path

import flax.linen as linen
import jax
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState
from jax import Array
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import jaxcpc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out"), help="where the plot goes")
parser.add_argument("--quick", action="store_true", help="train briefly")
options = parser.parse_args()

generator = np.random.default_rng(0)
pixels = generator.permutation(load_digits().data.astype(np.float32) / 16)
held_out, pixels = pixels[:256], pixels[256:]
batches = [generator.choice(pixels, 256, False) for _ in range(100 if options.quick else 500)]


class Towers(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.top, self.bottom = (
            nnx.Sequential(nnx.Linear(32, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 16, rngs=rngs))
            for _ in range(2)
        )

    def __call__(self, images: Array) -> tuple[Array, Array]:
        return self.top(images[:, :32]), self.bottom(images[:, 32:])


@nnx.jit
def nnx_step(model: Towers, optimizer: nnx.Optimizer, images: Array) -> Array:
    loss, gradients = nnx.value_and_grad(lambda model: jaxcpc.info_nce(*model(images)))(model)
    optimizer.update(model, gradients)
    return loss


class LinenTowers(linen.Module):
    @linen.compact
    def __call__(self, images: Array) -> list[Array]:
        halves = images[:, :32], images[:, 32:]
        return [linen.Dense(16)(linen.relu(linen.Dense(64)(half))) for half in halves]


@jax.jit
def linen_step(state: TrainState, images: Array) -> tuple[TrainState, Array]:
    def objective(params: dict) -> Array:
        return jaxcpc.info_nce(*state.apply_fn(params, images))

    loss, gradients = jax.value_and_grad(objective)(state.params)
    return state.apply_gradients(grads=gradients), loss


model = Towers(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
losses = {"NNX": [nnx_step(model, optimizer, images) for images in batches], "Linen": []}

params = LinenTowers().init(jax.random.key(0), held_out)
state = TrainState.create(apply_fn=LinenTowers().apply, params=params, tx=optax.adam(3e-3))
for images in batches:
    state, loss = linen_step(state, images)
    losses["Linen"].append(loss)

figure = Figure(layout="constrained")
axes = figure.subplots()
for name, halves in {
    "NNX": model(held_out),
    "Linen": state.apply_fn(state.params, held_out),
}.items():
    _, metrics = jaxcpc.info_nce_with_metrics(*halves)
    print(f"{name}: {metrics.accuracy:.1%} of unseen halves matched, where chance is {1 / 256:.1%}")
    axes.plot(np.array(losses[name]), label=name)
axes.set(xlabel="step", ylabel="InfoNCE loss (nats)")
axes.legend()
options.out.mkdir(parents=True, exist_ok=True)
figure.savefig(options.out / "flax_project.png")
