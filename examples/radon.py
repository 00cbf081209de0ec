"""The whole workflow on radon in Minnesota's homes: prior check, fit, predictive check, comparison.

The data are Gelman and Hill's (2006), as posteriordb holds them. Without them it simulates some.
That file only numbers the counties: they are Minnesota's in order, less Grant and Red Lake.
"""

import argparse
import gzip
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.scipy.stats import norm

import jaxbayes as jb

HERE = Path(__file__).resolve().parent
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--data", type=Path, default=HERE / "../../shared/data/hierarchies/radon.json.gz"
)
parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the plots")
parser.add_argument("--quick", action="store_true", help="take half as many draws")
options = parser.parse_args()
options.out.mkdir(parents=True, exist_ok=True)

counties = (HERE / "radon_counties.txt").read_text(encoding="utf-8").splitlines()
if options.data.exists():
    survey = json.loads(gzip.decompress(options.data.read_bytes()))["data"]
    county = np.array(survey["county_idx"]) - 1  # The file counts from 1.
    floor, y = np.array(survey["floor_measure"], float), np.array(survey["log_radon"])
else:
    print(f"There is no {options.data}, so these homes are simulated.")
    rng = np.random.default_rng(0)
    county, floor = rng.integers(85, size=919), rng.binomial(1, 0.17, 919).astype(float)
    y = rng.normal(rng.normal(1.5, 0.33, 85)[county] - 0.66 * floor, 0.73)
data = {"county": county, "floor": floor, "y": y}
keys = iter(jax.random.split(jax.random.key(0), 5))


def log_prior(p: dict[str, Any]) -> jax.Array:
    """Each county has its own level `a`, around `mu`; in the pooled model all have `mu`."""
    total = norm.logpdf(p["mu"], 0, 2) + norm.logpdf(p["b"]) + norm.logpdf(p["sigma"])
    if "a" in p:
        total += norm.logpdf(p["tau"]) + norm.logpdf(p["a"], p["mu"], p["tau"]).sum()
    return total


def mean(p: dict[str, Any], d: dict[str, Any]) -> jax.Array:
    return (p["a"][d["county"]] if "a" in p else p["mu"]) + p["b"] * d["floor"]


def simulator(key: jax.Array, p: dict[str, Any], d: dict[str, Any]) -> jax.Array:
    return mean(p, d) + p["sigma"] * jax.random.normal(key, d["y"].shape)


def draw_prior(key: jax.Array) -> dict[str, Any]:
    z = jax.random.normal(key, (4 + len(counties),))
    mu, tau = 2 * z[0], abs(z[1])
    return {"mu": mu, "tau": tau, "b": z[2], "sigma": abs(z[3]), "a": mu + tau * z[4:]}


def in_picocuries(p: dict[str, Any], d: dict[str, Any]) -> dict[str, jax.Array]:
    return {"basement": jax.numpy.exp(p["a"]), "upstairs_ratio": jax.numpy.exp(p["b"])}


# 1. Do the priors allow data like these, without allowing everything?
imagined = jb.simulate(next(keys), simulator, draw_prior, data, draws=200)
jb.plot_predictive(y, imagined, statistic=np.mean).savefig(options.out / "radon_prior.png")

# 2. Fit the hierarchy as it is written.
model = jb.Model(log_prior, lambda p, d: norm.logpdf(d["y"], mean(p, d), p["sigma"]))
init, positive = {"mu": 0.0, "b": 0.0, "sigma": 1.0}, {"sigma": jb.positive}
settings: dict[str, Any] = {"data": data, "draws": 500 if options.quick else 1000}
fit = jb.sample(
    next(keys),
    model,
    init | {"tau": 1.0, "a": np.zeros(len(counties))},
    positive | {"tau": jb.positive},
    derived=in_picocuries,
    dims={"a": ["county"], "basement": ["county"]},
    coords={"county": counties},
    **settings,
)
print(fit, end="\n\n")
print(fit.summary(["basement[Hennepin]", "basement[Lac qui Parle]"], interval=0.95))
fit.plot_forest("basement").savefig(options.out / "radon_counties.png")

# 3. Does it reproduce the data? Its weak spot is their lower tail.
replicas = jb.simulate(next(keys), simulator, fit, data, draws=200)
jb.plot_predictive(y, replicas, statistic=np.min).savefig(options.out / "radon_check.png")

# 4. Do the counties' own levels predict a home that was left out any better?
fits = {"by county": fit, "pooled": jb.sample(next(keys), model, init, positive, **settings)}
scores = {name: jb.loo(model, each, data=data) for name, each in fits.items()}
print(f"\n{jb.compare(scores)}")
print(f"Wrote three plots to {options.out}")
