"""Every method of `jaxbayes.nn` against the exact posterior of a linear network.

python -m benchmarks run nn_linear
"""

import argparse
import sys

import jax
import numpy as np
from flax import nnx

from jaxbayes import nn

ROWS, FEATURES, NOISE = 1000, 5, 0.5
METHODS = {
    "Laplace": nn.Laplace(tune_prior=False),
    "Laplace, batches of 50": nn.Laplace(tune_prior=False, batch_size=50),
    "NUTS": nn.NUTS(draws=1000),
    "MCLMC": nn.MCLMC(draws=500),
    "SGHMC, batches of 50": nn.SGHMC(batch_size=50, draws=1000),
    "SGLD, batches of 50": nn.SGLD(batch_size=50, draws=1000),
    "VI, batches of 50": nn.VI(batch_size=50),
    "IVON, batches of 50": nn.IVON(batch_size=50),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not used: the data are simulated")
    parser.add_argument("--quick", action="store_true", help="only Laplace and MCLMC")
    names = ["Laplace", "MCLMC"] if parser.parse_args().quick else list(METHODS)

    generator = np.random.default_rng(0)
    x = generator.normal(size=(ROWS, FEATURES)) + 0.7 * generator.normal(size=(ROWS, 1))
    y = x @ generator.normal(size=FEATURES) + NOISE * generator.normal(size=ROWS)
    design = np.column_stack([np.ones(ROWS), x])
    precision = design.T @ design / NOISE**2 + np.eye(FEATURES + 1)
    mean = np.linalg.solve(precision, design.T @ y / NOISE**2)
    std = np.sqrt(np.diag(np.linalg.inv(precision)))

    print("| method | worst error of a mean, in posterior sd | sd ÷ exact sd |\n|---|---|---|")
    failed = False
    for name in names:
        draws = nn.fit(
            jax.random.key(0),
            nnx.Linear(FEATURES, 1, rngs=nnx.Rngs(0)),
            x,
            y,
            method=METHODS[name],
            noise=NOISE,
            prior=nn.Prior(scale=1.0, fan_in=False, learn_scale=False),
            standardize=False,
        ).draws
        draws = np.concatenate([draws["bias"], draws["kernel"][..., 0]], -1).reshape(-1, len(mean))
        # The best mean-field Gaussian has the exact mean and the conditional variances.
        exact = np.diag(precision) ** -0.5 if name.startswith(("VI", "IVON")) else std
        error, ratio = np.max(abs(draws.mean(0) - mean) / std), draws.std(0) / exact
        print(f"| {name} | {error:.3f} | {ratio.min():.3f} to {ratio.max():.3f} |", flush=True)
        failed |= error > 0.3 or abs(ratio - 1).max() > 0.2
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
