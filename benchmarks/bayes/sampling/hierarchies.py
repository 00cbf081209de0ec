"""Hierarchical posteriors, each centred as a textbook writes it and non-centred by hand.

`radon`, `seeds` and `election` are posteriordb's (Magnusson et al., BSD 3-clause), with data from
Gelman and Hill (2006) and Crowder (1978). Without those files their data are simulated.
"""

import gzip
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from benchmarks.bayes.posteriors import Posterior, Tree, normal


class Effects:
    """A model's effects in either form. It adds up their prior, and keeps their values."""

    def __init__(self, params: Tree, centred: bool) -> None:
        self.params, self.centred = params, centred
        self.prior: Any = 0.0
        self.values: Tree = {}

    def __call__(self, name: str, mean: Any, sd: Any, standard: Callable | None = None) -> Any:
        """`mean + sd * z`, where z has the log-density `standard`, which is normal by default."""
        x, standard = self.params[name], standard or (lambda z: -(z**2) / 2)
        terms = standard((x - mean) / sd) - jnp.log(sd) if self.centred else standard(x)
        self.prior += terms.sum()
        self.values[name] = x if self.centred else mean + sd * x
        return self.values[name]


Model = Callable[[Tree, Tree, Effects], jax.Array]
Parts = tuple[Model, Tree, Tree, Tree]
"""The density without the effects' prior, the start, the supports and the data."""


def _positive(*names: str) -> Tree:
    return dict.fromkeys(names, jb.positive)


def _funnel(size: int) -> Parts:
    """Neal's: v ~ N(0, 3) and x ~ N(0, exp(v / 2))."""

    def model(p: Tree, d: Tree, effects: Effects) -> jax.Array:
        effects("x", 0, jnp.exp(p["v"] / 2))
        return normal(p["v"], 0, d["spread"])

    return model, {"v": 0.0, "x": np.zeros(size - 1)}, {}, {"spread": np.array(3.0)}


def _schools(rng: np.random.Generator, raw: Tree | None) -> Parts:
    """Rubin's (1981) eight schools."""

    def model(p: Tree, d: Tree, effects: Effects) -> jax.Array:
        prior = normal(p["mu"], 0, 5) - jnp.log1p((p["tau"] / 5) ** 2)
        return prior + normal(d["y"], effects("theta", p["mu"], p["tau"]), d["sigma"])

    data = {"y": np.array([28.0, 8, -3, 7, -1, 1, 18, 12])}
    data["sigma"] = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    return model, {"mu": 0.0, "tau": 1.0, "theta": np.zeros(8)}, _positive("tau"), data


def _counties(rng: np.random.Generator, raw: Tree | None) -> Tree:
    if raw:
        return {"county": raw["county_idx"] - 1, "x": raw["floor_measure"], "y": raw["log_radon"]}
    county, x = rng.choice(85, 919, p=rng.dirichlet(np.ones(85))), rng.uniform(size=919) < 0.17
    mean = rng.normal(1.5, 0.33, 85)[county] + rng.normal(-0.65, 0.25, 85)[county] * x
    return {"county": county, "x": x.astype(int), "y": rng.normal(mean, 0.72)}


def _radon(rng: np.random.Generator, raw: Tree | None) -> Parts:
    def model(p: Tree, d: Tree, effects: Effects) -> jax.Array:
        a, b = effects("a", p["mu_a"], p["s_a"]), effects("b", p["mu_b"], p["s_b"])
        prior = normal(p["mu_a"], 0, 10) + normal(p["mu_b"], 0, 10)
        prior += normal(p["s_a"], 0, 1) + normal(p["s_b"], 0, 1) + normal(p["sigma"], 0, 1)
        return prior + normal(d["y"], a[d["county"]] + b[d["county"]] * d["x"], p["sigma"])

    supports = _positive("s_a", "s_b", "sigma")
    init = {"a": np.zeros(85), "b": np.zeros(85), "mu_a": 0.0, "mu_b": 0.0}
    return model, init | dict.fromkeys(supports, 1.0), supports, _counties(rng, raw)


def _binomial(d: Tree, logits: jax.Array) -> jax.Array:
    return jnp.sum(d["successes"] * logits - d["trials"] * jax.nn.softplus(logits))


def _seeds(rng: np.random.Generator, raw: Tree | None) -> Parts:
    def model(p: Tree, d: Tree, effects: Effects) -> jax.Array:
        prior = normal(p["alpha"], 0, 1000) - 0.999 * jnp.log(p["tau"]) - 0.001 * p["tau"]
        return prior + _binomial(d, d["x"] @ p["alpha"] + effects("b", 0, p["tau"] ** -0.5))

    if not raw:
        raw = {
            "x1": np.arange(21) // 11,
            "x2": np.arange(21) // 6 % 2,
            "N": rng.integers(4, 80, 21),
        }
        raw["n"] = rng.binomial(raw["N"], 1 / (1 + np.exp(rng.normal(0.5 - raw["x2"], 0.3))))
    x = np.stack([np.ones(21), raw["x1"], raw["x2"], raw["x1"] * raw["x2"]], 1)
    data = {"x": x, "successes": raw["n"], "trials": raw["N"]}
    return model, {"alpha": np.zeros(4), "b": np.zeros(21), "tau": 1.0}, _positive("tau"), data


def _election(rng: np.random.Generator, raw: Tree | None) -> Parts:
    sizes = {"age": 4, "edu": 4, "age_edu": 16, "state": 51, "region_full": 5}

    def model(p: Tree, d: Tree, effects: Effects) -> jax.Array:
        logits = d["x"] @ p["beta"] + sum(effects(g, 0, p[f"s_{g}"])[d[g]] for g in sizes)
        return normal(p["beta"], 0, 100) + _binomial(d, logits)

    if not raw:
        raw = {g: rng.integers(sizes[g], size=11566) + 1 for g in ("age", "edu", "state")}
        raw |= {"age_edu": 4 * raw["age"] + raw["edu"] - 4, "region_full": raw["state"] % 5 + 1}
        raw |= {"black": rng.binomial(1, 0.1, 11566), "female": rng.binomial(1, 0.6, 11566)}
        raw["v_prev_full"] = rng.normal(0.55, 0.05, 52)[raw["state"]]
        logits = sum(rng.normal(0, 0.2, size + 1)[raw[g]] for g, size in sizes.items())
        raw["y"] = (logits - 1.7 * raw["black"] > rng.logistic(size=11566)).astype(int)
    columns = [*sizes, "black", "female", "v_prev_full"]
    cells, voters = np.unique(np.stack([raw[c] for c in columns], 1), axis=0, return_inverse=True)
    black, female, before = cells[:, 5:].T
    data = {g: cells[:, k].astype(int) - 1 for k, g in enumerate(sizes)}
    data["x"] = np.stack([np.ones(len(cells)), black, female, before, black * female], 1)
    data |= {"trials": np.bincount(voters), "successes": np.bincount(voters, raw["y"])}
    supports = {f"s_{g}": jb.interval(0, 100) for g in sizes}
    init = {g: np.zeros(size) for g, size in sizes.items()} | dict.fromkeys(supports, 1.0)
    return model, init | {"beta": np.zeros(5)}, supports, data


def _horseshoe(rng: np.random.Generator, raw: Tree | None) -> Parts:
    """20 predictors, of which 3 matter, and 100 rows."""

    def model(p: Tree, d: Tree, effects: Effects) -> jax.Array:
        prior = (
            normal(p["sigma"], 0, 2) - jnp.log1p(p["local"] ** 2).sum() - jnp.log1p(p["tau"] ** 2)
        )
        return prior + normal(
            d["y"], d["x"] @ effects("beta", 0, p["tau"] * p["local"]), p["sigma"]
        )

    x = rng.normal(size=(100, 20))
    init = {"beta": np.zeros(20), "local": np.ones(20), "tau": 1.0, "sigma": 1.0}
    data = {"x": x, "y": rng.normal(x[:, :3] @ [2, -1, 0.5])}
    return model, init, _positive("local", "tau", "sigma"), data


def _three_levels(rng: np.random.Generator, raw: Tree | None) -> Parts:
    """Three measurements in each of 40 classes, in 8 schools."""

    def model(p: Tree, d: Tree, effects: Effects) -> jax.Array:
        schools = effects("school", p["mu"], p["s_school"])
        classes = effects("class", schools[d["school"]], p["s_class"])
        prior = normal(p["mu"], 0, 5) + sum(normal(p[name], 0, 1) for name in supports)
        return prior + normal(d["y"], classes[:, None], p["sigma"])

    school, supports = np.arange(40) // 5, _positive("s_school", "s_class", "sigma")
    y = rng.normal(rng.normal(rng.normal(1, 0.3, 8)[school], 0.3)[:, None], 1, (40, 3))
    init = {"mu": 0.0, "school": np.zeros(8), "class": np.zeros(40)}
    return model, init | dict.fromkeys(supports, 1.0), supports, {"school": school, "y": y}


def _correlated(rng: np.random.Generator, raw: Tree | None) -> Parts:
    """Radon's intercepts and slopes, correlated under an LKJ(2) prior."""

    def model(p: Tree, d: Tree, effects: Effects) -> jax.Array:
        rho, spare = p["factor"][1]
        a = effects("a", p["mu"][0], p["s"][0])
        b = effects(
            "b", p["mu"][1] + rho * p["s"][1] * (a - p["mu"][0]) / p["s"][0], p["s"][1] * spare
        )
        prior = normal(p["mu"], 0, 10) + normal(p["s"], 0, 1) + normal(p["sigma"], 0, 1)
        mean = a[d["county"]] + b[d["county"]] * d["x"]
        return prior + 2 * jnp.log(spare) + normal(d["y"], mean, p["sigma"])

    init = {"a": np.zeros(85), "b": np.zeros(85), "mu": np.zeros(2), "s": np.ones(2)}
    supports = _positive("s", "sigma") | {"factor": jb.correlation_cholesky}
    return model, init | {"sigma": 1.0, "factor": np.eye(2)}, supports, _counties(rng, raw)


def _heavy_tailed(standard: Callable[[jax.Array], jax.Array], rng: np.random.Generator) -> Parts:
    """30 effects, each measured once with its own error."""

    def model(p: Tree, d: Tree, effects: Effects) -> jax.Array:
        theta = effects("theta", p["mu"], p["tau"], standard)
        return normal(p["mu"], 0, 5) + normal(p["tau"], 0, 2) + normal(d["y"], theta, d["sigma"])

    sigma = rng.uniform(0.5, 2, 30)
    data = {"sigma": sigma, "y": rng.normal(1 + 0.3 * rng.standard_t(4, 30), sigma)}
    return model, {"mu": 0.0, "tau": 1.0, "theta": np.zeros(30)}, _positive("tau"), data


def _random_walk(rng: np.random.Generator, raw: Tree | None) -> Parts:
    """Stochastic volatility: 250 returns whose log sd is a random walk."""

    def model(p: Tree, d: Tree, effects: Effects) -> jax.Array:
        x = p["path"]
        if effects.centred:
            prior, path = normal(jnp.diff(x), 0, p["step"]), x
        else:
            prior, path = normal(x[1:], 0, 1), jnp.append(x[0], p["step"] * x[1:]).cumsum()
        effects.values["path"] = path
        prior += normal(x[0], 0, 2) + normal(p["step"], 0, 0.5)
        return prior - jnp.sum(path + d["y"] ** 2 * jnp.exp(-2 * path) / 2)

    data = {"y": rng.normal(0, np.exp(0.1 * rng.normal(size=250).cumsum()))}
    return model, {"path": np.zeros(250), "step": 0.1}, _positive("step"), data


BUILDERS: dict[str, Callable[[np.random.Generator, Tree | None], Parts]] = {
    "funnel_10": lambda rng, raw: _funnel(10),
    "funnel_100": lambda rng, raw: _funnel(100),
    "schools": _schools,
    "radon": _radon,
    "seeds": _seeds,
    "election": _election,
    "horseshoe": _horseshoe,
    "three_levels": _three_levels,
    "correlated": _correlated,
    "student": lambda rng, raw: _heavy_tailed(lambda z: -2.5 * jnp.log1p(z**2 / 4), rng),
    "laplace": lambda rng, raw: _heavy_tailed(lambda z: -abs(z), rng),
    "random_walk": _random_walk,
}
FURTHER = ("three_levels", "correlated", "student", "laplace", "random_walk")
"""These have no model in PyMC, and the suite runs them only when they are named."""


def read(name: str, folder: Path | None) -> Tree | None:
    """What `folder/hierarchies/NAME.json.gz` holds, if it is there."""
    path = folder and folder / "hierarchies" / f"{name}.json.gz"
    if not (path and path.is_file()):
        return None
    stored = json.loads(gzip.decompress(path.read_bytes()))
    return stored | {"data": {key: np.asarray(value) for key, value in stored["data"].items()}}


def load(name: str, folder: Path | None = None, *, centred: bool = True) -> Posterior:
    """Both forms report the same quantities: the effects themselves, and every other parameter."""
    stored = read("radon" if name == "correlated" else name, folder)
    model, init, supports, data = BUILDERS[name](
        np.random.default_rng(0), stored and stored["data"]
    )

    def logdensity(p: Tree, d: Tree) -> jax.Array:
        effects = Effects(p, centred)
        return model(p, d, effects) + effects.prior

    def values(p: Tree) -> Tree:
        model(p, data, effects := Effects(p, centred))
        return effects.values

    def report(draws: Tree) -> Tree:
        """Scales as logs, and a funnel's effects in units of their sd, to have steady moments."""
        found = draws if centred else draws | jax.jit(jax.vmap(jax.vmap(values)))(draws)
        found = {k: np.log(x) if k in supports and k != "factor" else x for k, x in found.items()}
        if "factor" in found:
            found["factor"] = found["factor"][..., 1, 0]
        if "v" in found:
            found["x"] = found["x"] / np.exp(found["v"][..., None] / 2)
        return jax.tree.map(np.asarray, found)

    reference = None
    if "v" in init:
        reference = {f"x[{i + 1}]": {"mean": 0.0, "sd": 1.0} for i in range(len(init["x"]))}
        reference["v"] = {"mean": 0.0, "sd": 3.0}
    return Posterior(logdensity, init, supports, data, report, reference)


def lynx_hare(folder: Path) -> Posterior:
    """Lotka and Volterra's equations for Hewitt's pelts, with a false mode near the naive start."""

    def logdensity(p: Tree, d: Tree) -> jax.Array:
        a, b, c, e = p["theta"]

        def rates(z: jax.Array) -> jax.Array:
            return jnp.stack([a - b * z[1], e * z[0] - c]) * z / 5

        def fifth_of_a_year(z: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            k2 = rates(z + (k1 := rates(z)) / 2)
            k3 = rates(z + k2 / 2)
            return (z + (k1 + 2 * k2 + 2 * k3 + rates(z + k3)) / 6,) * 2

        path = jax.lax.scan(fifth_of_a_year, p["z_init"], length=100)[1][4::5]
        prior = normal(p["theta"][::2], 1, 0.5) + normal(p["theta"][1::2], 0.05, 0.05)
        for name, mean in ("sigma", -1), ("z_init", np.log(10)):
            prior += normal(jnp.log(p[name]), mean, 1) - jnp.log(p[name]).sum()
        return prior + normal(
            d["log_y"], jnp.log(jnp.vstack([p["z_init"], path])), p["sigma"][None]
        )

    if not (stored := read("lynx_hare", folder)):
        raise FileNotFoundError(f"{folder} holds no hierarchies/lynx_hare.json.gz.")
    init = {"theta": np.ones(4), "sigma": np.ones(2), "z_init": np.ones(2)}
    data = {"log_y": np.log(np.vstack([stored["data"]["y_init"], stored["data"]["y"]]))}
    return Posterior(logdensity, init, _positive(*init), data, reference=stored["reference"])
