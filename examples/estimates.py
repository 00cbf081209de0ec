"""One model, three kinds of prediction: the MLE, the MAP and the posterior predictive.

The data are the diabetes study of Efron, Hastie, Johnstone and Tibshirani (2004), which
scikit-learn ships. With 20 patients and 10 predictors, the MLE fits noise and is sure of it.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.scipy.stats import expon, norm
from sklearn.datasets import load_diabetes

import jaxbayes as jb


def log_prior(p: Any) -> jax.Array:
    slopes = norm.logpdf(p["slopes"], 0, 0.3).sum()
    return slopes + norm.logpdf(p["intercept"]) + expon.logpdf(p["sigma"])


def mean(p: Any, x: jax.Array) -> jax.Array:
    return p["intercept"] + x @ p["slopes"]


def log_likelihood(p: Any, data: Any) -> jax.Array:
    return norm.logpdf(data["y"], mean(p, data["x"]), p["sigma"])


def simulator(key: jax.Array, p: Any, x: jax.Array) -> jax.Array:
    return mean(p, x) + p["sigma"] * jax.random.normal(key, (len(x),))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--rows", type=int, default=20, help="patients to fit to")
    parser.add_argument("--quick", action="store_true", help="fewer draws")
    options = parser.parse_args()

    x, y = load_diabetes(return_X_y=True)
    seen, unseen = np.split(np.random.default_rng(0).permutation(len(y)), [options.rows])
    x, y = ((v - v[seen].mean(0)) / v[seen].std(0) for v in (x, y))
    train, test = ({"x": x[rows], "y": y[rows]} for rows in (seen, unseen))

    model = jb.Model(log_prior, log_likelihood, supports={"sigma": jb.positive})
    init = {"intercept": 0.0, "slopes": jnp.zeros(10), "sigma": 1.0}
    sample_key, simulate_key = jax.random.split(jax.random.key(0))
    draws = 500 if options.quick else 1000
    results: dict[str, jb.Estimate | jb.Fit] = {
        "MLE": jb.mle(model, init, data=train),
        "MAP": jb.map_estimate(model, init, data=train),
        "posterior": jb.sample(sample_key, model, init, data=train, draws=draws),
    }

    figure, grid = plt.subplots(
        1, 3, figsize=(11, 4), sharex=True, sharey=True, layout="constrained"
    )
    print(f"{'':10}  held-out log-likelihood a patient  inside the 90% interval")
    for axes, (name, result) in zip(grid, results.items(), strict=True):
        score = jb.log_predictive(model, result, test).mean()
        replicas = jb.simulate(simulate_key, simulator, result, test["x"], draws=2000)[0]
        low, middle, high = np.quantile(replicas, [0.05, 0.5, 0.95], 0)
        inside = (low < test["y"]) & (test["y"] < high)
        print(f"{name:10}  {score:33.2f}  {inside.mean():23.0%}")
        axes.vlines(middle, low, high, color="C0", alpha=0.15, label="90% interval")
        axes.plot(middle[inside], test["y"][inside], "k.", markersize=4, label="inside")
        axes.plot(middle[~inside], test["y"][~inside], "C3.", markersize=4, label="outside")
        axes.set_title(f"{name}\nlog-likelihood {score:.2f}, {inside.mean():.0%} inside")
        axes.set_xlabel("predicted progression")
    grid[0].set_ylabel(f"progression of {len(unseen)} held-out patients")
    grid[0].legend(loc="upper left")
    options.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out / "estimates.png", dpi=120)
    print(f"Wrote {options.out / 'estimates.png'}")


if __name__ == "__main__":
    main()
