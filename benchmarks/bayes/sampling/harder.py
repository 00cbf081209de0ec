"""Targets that are harder for us than the posteriordb eight, on seeded simulated data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from benchmarks.bayes.posteriors import Posterior, Tree, normal


def _small_regression(rng: np.random.Generator) -> Posterior:
    """Eight standardised predictors and 200 rows, which leave a better metric nothing to gain."""

    def logdensity(p: Tree, d: Tree) -> jax.Array:
        prior = normal(p["alpha"], 0, 5) + normal(p["beta"], 0, 2) + normal(p["sigma"], 0, 2)
        return prior + normal(d["y"], p["alpha"] + d["x"] @ p["beta"], p["sigma"])

    x = rng.normal(size=(200, 8))
    data = {"x": x, "y": rng.normal(1 + x @ rng.normal(size=8))}
    init = {"alpha": 0.0, "beta": np.zeros(8), "sigma": 1.0}
    return Posterior(logdensity, init, {"sigma": jb.positive}, data)


def _hierarchical(rng: np.random.Generator) -> Posterior:
    """Varying intercepts and slopes, non-centred: 500 groups of uneven size, 1,005 parameters."""

    def logdensity(p: Tree, d: Tree) -> jax.Array:
        prior = normal(p["mu"], 0, 5) + normal(p["tau"], 0, 2) + normal(p["sigma"], 0, 2)
        a, b = (p["mu"][k] + p["tau"][k] * p[name] for k, name in enumerate(("za", "zb")))
        mean = a[d["group"]] + b[d["group"]] * d["x"]
        return (
            prior + normal(p["za"], 0, 1) + normal(p["zb"], 0, 1) + normal(d["y"], mean, p["sigma"])
        )

    group, x = np.sort(rng.integers(500, size=2500)), rng.normal(size=2500)
    a, b = rng.normal(1, 0.7, 500), rng.normal(-0.5, 0.4, 500)
    data = {"group": group, "x": x, "y": rng.normal(a[group] + b[group] * x)}
    init = {"mu": np.zeros(2), "tau": np.ones(2), "sigma": 1.0}
    init |= {"za": np.zeros(500), "zb": np.zeros(500)}
    return Posterior(logdensity, init, {"tau": jb.positive, "sigma": jb.positive}, data)


def _volatility(rng: np.random.Generator) -> Posterior:
    """Returns whose log-volatility is a random walk, non-centred: 252 parameters."""

    def path(p: Tree) -> Any:
        return p["start"][..., None] + p["step"][..., None] * p["z"].cumsum(-1)

    def logdensity(p: Tree, d: Tree) -> jax.Array:
        prior = normal(p["start"], 0, 2) + normal(p["step"], 0, 0.5) + normal(p["z"], 0, 1)
        log_scale = path(p)
        return prior - jnp.sum(log_scale + d["y"] ** 2 * jnp.exp(-2 * log_scale) / 2)

    def report(p: Tree) -> Tree:
        return {"start": p["start"], "step": p["step"], "log_scale": path(p)}

    data = {"y": rng.normal(0, np.exp(0.1 * rng.normal(size=250).cumsum()))}
    init = {"start": 0.0, "step": 0.1, "z": np.zeros(250)}
    return Posterior(logdensity, init, {"step": jb.positive}, data, report)


def _sparse_logistic(rng: np.random.Generator) -> Posterior:
    """25 correlated predictors, 4 of which matter, under local and global scales: 52 parameters."""

    def slopes(p: Tree) -> Any:
        return p["z"] * p["local"] * p["overall"][..., None]

    def logdensity(p: Tree, d: Tree) -> jax.Array:
        prior = normal(p["z"], 0, 1) + normal(p["local"], 0, 1) + normal(p["overall"], 0, 1)
        logits = p["alpha"] + d["x"] @ slopes(p)
        return prior + normal(p["alpha"], 0, 2) + jnp.sum(d["y"] * logits - jax.nn.softplus(logits))

    def report(p: Tree) -> Tree:
        return {"alpha": p["alpha"], "beta": slopes(p), "log_overall": np.log(p["overall"])}

    x = 0.5 * rng.normal(size=(400, 1)) + 0.87 * rng.normal(size=(400, 25))
    data = {"x": x, "y": (x[:, :4] @ [1.5, -1, 0.7, -0.5] > rng.logistic(size=400)).astype(int)}
    init = {"alpha": 0.0, "z": np.zeros(25), "local": np.ones(25), "overall": 1.0}
    return Posterior(logdensity, init, {"local": jb.positive, "overall": jb.positive}, data, report)


def _ill_conditioned(rng: np.random.Generator) -> Posterior:
    """A rotated Gaussian in 100 dimensions, whose covariance has condition number 10,000."""

    def logdensity(p: Tree, d: Tree) -> jax.Array:
        return normal(d["whitener"] @ p["x"], 0, 1)

    rotation, scales = np.linalg.qr(rng.normal(size=(100, 100)))[0], np.geomspace(0.1, 10, 100)
    reference = _centred("x", np.sqrt(scales**2 @ rotation**2))
    data = {"whitener": rotation / scales[:, None]}
    return Posterior(logdensity, {"x": np.zeros(100)}, {}, data, reference=reference)


def _funnel(rng: np.random.Generator) -> Posterior:
    """Neal's funnel, centred, in 10 dimensions: v ~ N(0, 1) and x ~ N(0, exp(v / 2)).

    It is mild enough for any NUTS as it is written. Neal's own is `funnel_10`.
    """

    def logdensity(p: Tree, d: Tree) -> jax.Array:
        return normal(p["v"], 0, d["spread"]) + normal(p["x"], 0, jnp.exp(p["v"] / 2))

    reference = {"v": {"mean": 0.0, "sd": 1.0}} | _centred("x", np.full(9, np.exp(1 / 4)))
    init, data = {"v": 0.0, "x": np.zeros(9)}, {"spread": np.array(1.0)}
    return Posterior(logdensity, init, {}, data, reference=reference)


def _centred(name: str, sds: np.ndarray) -> Tree:
    return {f"{name}[{i + 1}]": {"mean": 0.0, "sd": float(sd)} for i, sd in enumerate(sds)}


BUILDERS = {
    "small_regression": _small_regression,
    "hierarchical": _hierarchical,
    "volatility": _volatility,
    "sparse_logistic": _sparse_logistic,
    "ill_conditioned": _ill_conditioned,
    "funnel": _funnel,
}
