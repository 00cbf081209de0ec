"""Inference without a likelihood: InfoNCE learns a ratio from a simulator, and NUTS samples it.

When each simulated x must pick its own θ from a batch of prior draws, the best score is
log p(x|θ) plus a function of x alone, which a posterior does not feel. The other way round, the
leftover would be a function of θ, and would bend the posterior.

The simulator here gives five normal observations of unknown mean and spread, so that the exact
posterior is there to compare with. The network never sees that density.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx
from jax.scipy.stats import norm

import jaxbayes as jb
import jaxcpc

PRIOR_SD = np.array([1.0, 0.5])  # of θ = (mean, log sd)
OBSERVED = np.array([0.3, 1.9, -0.4, 1.1, 1.4])
BATCH = 256


def log_prior(theta: jax.Array) -> jax.Array:
    return norm.logpdf(theta, 0, PRIOR_SD).sum()


def simulate(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A batch of parameters from the prior, and the data that each gives."""
    noise = jax.random.normal(key, (BATCH, 2 + len(OBSERVED)))
    theta = noise[:, :2] * PRIOR_SD[None]
    return theta, theta[:, :1] + jnp.exp(theta[:, 1:]) * noise[:, 2:]


class Critic(nnx.Module):
    """The score of a pair is data(x) · parameters(θ)."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        def network(inputs: int) -> nnx.Module:
            return nnx.Sequential(
                nnx.Linear(inputs, 64, rngs=rngs), nnx.silu, nnx.Linear(64, 16, rngs=rngs)
            )

        self.observation, self.parameters = network(1), network(2)

    def data(self, x: jax.Array) -> jax.Array:
        """A sum over the observations, since their order means nothing."""
        return self.observation(x[..., None]).sum(-2)


def learn_posterior(key: jax.Array, steps: int) -> jb.Fit:
    train_key, sample_key = jax.random.split(key)
    graph, weights = nnx.split(Critic(nnx.Rngs(0)))
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, steps), b2=0.99)

    def loss(weights: Any, key: jax.Array) -> jax.Array:
        critic, (theta, x) = nnx.merge(graph, weights), simulate(key)
        return jaxcpc.info_nce(queries=critic.data(x), keys=critic.parameters(theta))

    def step(state: Any, key: jax.Array) -> tuple[Any, None]:
        updates, memory = optimizer.update(jax.grad(loss)(state[0], key), state[1])
        return (optax.apply_updates(state[0], updates), memory), None

    @jax.jit
    def train(weights: Any, key: jax.Array) -> Any:
        keys = jax.random.split(key, steps)
        return jax.lax.scan(step, (weights, optimizer.init(weights)), keys)[0][0]

    critic = nnx.merge(graph, train(weights, train_key))

    def logdensity(theta: jax.Array, x: jax.Array) -> jax.Array:
        return log_prior(theta) + critic.data(x) @ critic.parameters(theta)

    return jb.sample(sample_key, logdensity, np.zeros(2), data=OBSERVED)


def exact_posterior() -> tuple[np.ndarray, np.ndarray]:
    """A grid of θ, of shape (2, 300, 300), and the posterior probability of each point."""
    grid = np.stack(np.meshgrid(np.linspace(-3, 4, 300), np.linspace(-2, 2, 300), indexing="ij"))
    residuals = (OBSERVED[:, None, None] - grid[0]) * np.exp(-grid[1])
    squares = np.sum(residuals**2, 0) + np.sum((grid / PRIOR_SD[:, None, None]) ** 2, 0)
    density = np.exp(-squares / 2 - len(OBSERVED) * grid[1])
    return grid, density / density.sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--quick", action="store_true", help="train for fewer steps")
    options = parser.parse_args()

    fit = learn_posterior(jax.random.key(0), steps=1500 if options.quick else 6000)
    draws, (grid, shares) = fit.draws.reshape(-1, 2), exact_posterior()
    figure, (joint, *margins) = plt.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
    joint.plot(*draws.T, ".", markersize=2, alpha=0.3)
    joint.contour(*grid, shares, shares.max() * np.array([0.05, 0.3, 0.7]), colors="k")
    joint.set(xlabel="mean", ylabel="log sd", xlim=(-1.5, 3), ylim=(-1.3, 1.3))
    for axis, (name, axes) in enumerate(zip(("mean", "log sd"), margins, strict=True)):
        values, margin = grid[axis].mean(1 - axis), shares.sum(1 - axis)
        mean = margin @ values
        sd = np.sqrt(margin @ (values - mean) ** 2)
        learnt = f"{draws[:, axis].mean():.3f} ± {draws[:, axis].std():.3f}"
        print(f"{name:6}  learnt {learnt}  exact {mean:.3f} ± {sd:.3f}")
        axes.hist(draws[:, axis], 40, density=True, alpha=0.6, label="InfoNCE, then NUTS")
        axes.plot(values, margin / (values[1] - values[0]), "k", label="exact")
        axes.set(xlabel=name, xlim=(mean - 4 * sd, mean + 4 * sd), yticks=[])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    options.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out / "likelihood_free.png", dpi=120)
    print(f"Wrote {options.out / 'likelihood_free.png'}")


if __name__ == "__main__":
    main()
