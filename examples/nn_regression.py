"""A Bayesian MLP beside the same network at its mode, on data with a gap."""

import argparse
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from flax import nnx

from jaxbayes import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out"))
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()

generator = np.random.default_rng(0)
x = np.concatenate([generator.uniform(0, 4, 30), generator.uniform(7, 10, 30)])
y = 50 + 10 * np.sin(x) + 2 * generator.normal(size=x.size)
grid = np.linspace(-2, 12, 200)

module = nn.MLP(1, [50], 1, activation=jax.nn.tanh, rngs=nnx.Rngs(0))
methods = {"MAP": nn.MAP(), "Posterior": nn.MCLMC(chains=2) if options.quick else None}
figure, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for ax, (name, method) in zip(axes, methods.items(), strict=True):
    posterior = nn.fit(jax.random.key(0), module, x, y, method=method)
    print(f"{name}: noise {posterior.noise_std.mean():.2f}, truly 2")
    ax.fill_between(grid, *posterior.interval(grid, 0.9), alpha=0.25, label="90% interval")
    ax.plot(grid, posterior.predict(grid).mean, label="mean")
    ax.plot(grid, 50 + 10 * np.sin(grid), "k--", linewidth=1, label="truth")
    ax.plot(x, y, "k.")
    ax.set(title=name, xlabel="x")
axes[0].legend()
options.out.mkdir(parents=True, exist_ok=True)
figure.savefig(options.out / "nn_regression.png", dpi=120)
