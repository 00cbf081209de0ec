"""Eight posteriors from posteriordb (Magnusson et al., BSD 3-clause), as JAX densities."""

import gzip
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jaxbayes as jb

Tree = dict[str, Any]


class Posterior(NamedTuple):
    """A density with its data, a naive start, and the answer."""

    logdensity: Callable[[Tree, Tree], jax.Array]
    init: Tree
    supports: Tree
    data: Tree
    report: Callable[[Tree], Tree] = lambda draws: draws
    """From draws to the quantities that the reference names."""
    reference: Tree | None = None


def normal(x: Any, mean: Any, sd: Any) -> jax.Array:
    """The summed log-density of independent normal values."""
    return jnp.sum(stats.norm.logpdf(x, mean, sd))


def _student(x: Any, degrees: float, mean: float, scale: float) -> jax.Array:
    return -(degrees + 1) / 2 * jnp.log1p(((x - mean) / scale) ** 2 / degrees)


def _eight_schools(raw: Tree) -> Posterior:
    def logdensity(p: Tree, d: Tree) -> jax.Array:
        prior = normal(p["z"], 0, 1) + normal(p["mu"], 0, 5) + _student(p["tau"], 1, 0, 5)
        return prior + normal(d["y"], p["mu"] + p["tau"] * p["z"], d["sigma"])

    def report(p: Tree) -> Tree:
        theta = p["mu"][..., None] + p["tau"][..., None] * p["z"]
        return {"theta": theta, "mu": p["mu"], "tau": p["tau"]}

    init = {"z": np.zeros(8), "mu": 0.0, "tau": 1.0}
    data = {"y": raw["y"], "sigma": raw["sigma"]}
    return Posterior(logdensity, init, {"tau": jb.positive}, data, report)


def _autoregression(raw: Tree) -> Posterior:
    def logdensity(p: Tree, d: Tree) -> jax.Array:
        prior = normal(p["alpha"], 0, 10) + normal(p["beta"], 0, 10)
        prior += _student(p["sigma"], 1, 0, 2.5)
        return prior + normal(d["y"], p["alpha"] + d["x"] @ p["beta"], p["sigma"])

    order, y = int(raw["K"]), raw["y"]
    lags = np.stack([y[order - k : -k] for k in range(1, order + 1)], 1)
    init = {"alpha": 0.0, "beta": np.zeros(order), "sigma": 1.0}
    return Posterior(logdensity, init, {"sigma": jb.positive}, {"x": lags, "y": y[order:]})


def _diamonds(raw: Tree) -> Posterior:
    def logdensity(p: Tree, d: Tree) -> jax.Array:
        prior = normal(p["b"], 0, 1) + _student(p["Intercept"], 3, 8, 10)
        prior += _student(p["sigma"], 3, 0, 10)
        return prior + normal(d["y"], p["Intercept"] + d["x"] @ p["b"], p["sigma"])

    x = raw["X"][:, 1:] - raw["X"][:, 1:].mean(0)
    init = {"b": np.zeros(x.shape[1]), "Intercept": 0.0, "sigma": 1.0}
    return Posterior(logdensity, init, {"sigma": jb.positive}, {"x": x, "y": raw["Y"]})


def _kid_scores(raw: Tree) -> Posterior:
    def logdensity(p: Tree, d: Tree) -> jax.Array:
        return _student(p["sigma"], 1, 0, 2.5) + normal(d["y"], d["x"] @ p["beta"], p["sigma"])

    school, iq = raw["mom_hs"], raw["mom_iq"]
    data = {"x": np.stack([np.ones_like(iq), school, iq, school * iq], 1), "y": raw["kid_score"]}
    return Posterior(logdensity, {"beta": np.zeros(4), "sigma": 1.0}, {"sigma": jb.positive}, data)


def _earnings(raw: Tree) -> Posterior:
    def logdensity(p: Tree, d: Tree) -> jax.Array:
        return normal(d["y"], d["x"] @ p["beta"], p["sigma"])

    data = {"x": np.stack([np.ones_like(raw["height"]), raw["height"]], 1), "y": raw["earn"]}
    return Posterior(logdensity, {"beta": np.zeros(2), "sigma": 1.0}, {"sigma": jb.positive}, data)


def _mixture(raw: Tree) -> Posterior:
    def logdensity(p: Tree, d: Tree) -> jax.Array:
        weights = jnp.log(p["theta"]), jnp.log1p(-p["theta"])
        prior = normal(p["mu"], 0, 2) + normal(p["sigma"], 0, 2) + 4 * sum(weights)
        parts = [weights[k] + stats.norm.logpdf(d["y"], p["mu"][k], p["sigma"][k]) for k in (0, 1)]
        return prior + jnp.logaddexp(*parts).sum()

    init = {"mu": np.array([-0.5, 0.5]), "sigma": np.ones(2), "theta": 0.5}
    supports = {"mu": jb.ordered, "sigma": jb.positive, "theta": jb.unit_interval}
    return Posterior(logdensity, init, supports, {"y": raw["y"]})


def _garch(raw: Tree) -> Posterior:
    def report(p: Tree) -> Tree:
        kept = {name: p[name] for name in ("mu", "alpha0", "alpha1")}
        return kept | {"beta1": p["share"] * (1 - p["alpha1"])}

    def logdensity(p: Tree, d: Tree) -> jax.Array:
        beta1, first = report(p)["beta1"], d["sigma1"] ** 2

        def step(variance: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
            return p["alpha0"] + p["alpha1"] * (y - p["mu"]) ** 2 + beta1 * variance, variance

        variances = jax.lax.scan(step, first, d["y"])[1]
        # beta1 is a share of its upper bound, so the bound is its Jacobian.
        return jnp.log1p(-p["alpha1"]) + normal(d["y"], p["mu"], jnp.sqrt(variances))

    init = {"mu": 0.0, "alpha0": 1.0, "alpha1": 0.5, "share": 0.5}
    supports = {"alpha0": jb.positive, "alpha1": jb.unit_interval, "share": jb.unit_interval}
    return Posterior(logdensity, init, supports, {"y": raw["y"], "sigma1": raw["sigma1"]}, report)


def _gp_regression(raw: Tree) -> Posterior:
    def logdensity(p: Tree, d: Tree) -> jax.Array:
        prior = 24 * jnp.log(p["rho"]) - 4 * p["rho"]
        prior += normal(p["alpha"], 0, 2) + normal(p["sigma"], 0, 1)
        distances = (d["x"][:, None] - d["x"][None, :]) / p["rho"]
        cov = p["alpha"] ** 2 * jnp.exp(-(distances**2) / 2) + p["sigma"] * jnp.eye(len(d["x"]))
        return prior + stats.multivariate_normal.logpdf(d["y"], jnp.zeros_like(d["y"]), cov)

    init = {"rho": 1.0, "alpha": 1.0, "sigma": 1.0}
    supports = dict.fromkeys(init, jb.positive)
    return Posterior(logdensity, init, supports, {"x": raw["x"], "y": raw["y"]})


BUILDERS = {
    "eight_schools": _eight_schools,
    "autoregression": _autoregression,
    "diamonds": _diamonds,
    "kid_scores": _kid_scores,
    "earnings": _earnings,
    "mixture": _mixture,
    "garch": _garch,
    "gp_regression": _gp_regression,
}


def load(name: str, folder: Path) -> Posterior:
    """The posterior in `folder/NAME.json.gz`, which holds `data` and `reference`."""
    stored = json.loads(gzip.decompress((folder / f"{name}.json.gz").read_bytes()))
    raw = {key: np.asarray(value, float) for key, value in stored["data"].items()}
    return BUILDERS[name](raw)._replace(reference=stored["reference"])


def scalars(posterior: Posterior, draws: Tree) -> dict[str, np.ndarray]:
    """The (chains, draws) array of each reported scalar, named as in Stan: `beta[1]` is first."""
    named = {}
    for name, leaf in posterior.report(jax.tree.map(np.asarray, draws)).items():
        for index in np.ndindex(leaf.shape[2:]):
            suffix = f"[{','.join(str(i + 1) for i in index)}]" if index else ""
            named[name + suffix] = leaf[:, :, *index].astype(float)
    return named


def errors(posterior: Posterior, draws: Tree) -> tuple[float, float]:
    """The worst error of a mean, in reference sds, and the worst relative error of an sd."""
    assert posterior.reference is not None
    named, reference = scalars(posterior, draws), posterior.reference
    means = [abs(named[name].mean() - r["mean"]) / r["sd"] for name, r in reference.items()]
    sds = [abs(named[name].std() / r["sd"] - 1) for name, r in reference.items()]
    return float(np.max(means)), float(np.max(sds))
