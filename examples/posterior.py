"""A real posterior: a robust regression of diabetes progression on ten measurements.

The data are those of Efron, Hastie, Johnstone and Tibshirani (2004), as scikit-learn ships them.
They are left in their raw units, so the coefficients differ in scale and are strongly correlated.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy import stats
from sklearn.datasets import load_diabetes

import jaxbayes as jb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the plot")
parser.add_argument("--quick", action="store_true", help="take half as many draws")
options = parser.parse_args()

diabetes = load_diabetes(scaled=False)
names = diabetes.feature_names


def logdensity(params: dict[str, Any], data: dict[str, Any]) -> jax.Array:
    slopes = jnp.stack([params[name] for name in names])
    prior = stats.norm.logpdf(slopes, 0, 100).sum() + stats.norm.logpdf(params["intercept"], 0, 1e3)
    prior += stats.expon.logpdf(params["sigma"], scale=100)
    mean = params["intercept"] + data["x"] @ slopes
    return prior + stats.t.logpdf(data["y"], 8, mean, params["sigma"]).sum()


started = time.perf_counter()
fit = jb.sample(
    jax.random.key(0),
    logdensity,
    dict.fromkeys(names, 0) | {"intercept": 0, "sigma": 1},
    data={"x": diabetes.data, "y": diabetes.target},
    supports={"sigma": jb.positive},
    draws=500 if options.quick else 1000,
)
print(fit)
print(f"{time.perf_counter() - started:.1f} s, compilation included; problems: {fit.problems}")

options.out.mkdir(parents=True, exist_ok=True)
fit.plot_pairs(["s1", "s2", "s5", "sigma"]).savefig(options.out / "posterior.png")
print(f"Wrote {options.out / 'posterior.png'}")
