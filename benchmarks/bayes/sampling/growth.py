"""How the time and memory of `sample` grow with ten times the data, draws, chains or parameters.

Each size runs in a fresh process. The model is a logistic regression; for parameters, it is
independent normals, whose gradient is linear in their number. Time should grow at most tenfold (a
little more for parameters, since trajectories lengthen), and memory by about the draws and data.
"""

import argparse
import json
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.bayes.posteriors import Posterior, normal
from benchmarks.bayes.sampling.accuracy import LEAST_ESS, MOST_RHAT
from benchmarks.bayes.sampling.run_jax import gradients, sample
from benchmarks.suite.process import in_fresh_process, peak_memory
from benchmarks.suite.tables import table
from jaxbayes.results.diagnostics import convergence

_REGRESSION = {"rows": 1000, "draws": 1000, "chains": 4}
_NORMALS = {"parameters": 200, "draws": 1000, "chains": 4}


def _regression(rows: int) -> Posterior:
    def logdensity(p: dict, d: dict) -> jax.Array:
        logits = d["x"] @ p["b"]
        return normal(p["b"], 0, 2) + jnp.sum(d["y"] * logits - jax.nn.softplus(logits))

    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 10))
    y = (x @ np.linspace(-1, 1, 10) > rng.logistic(size=rows)).astype(float)
    return Posterior(logdensity, {"b": np.zeros(10)}, {}, {"x": x, "y": y})


def _normals(size: int) -> Posterior:
    data = {"sds": np.geomspace(0.1, 10, size)}
    return Posterior(lambda p, d: normal(p["b"], 0, d["sds"]), {"b": np.zeros(size)}, {}, data)


def _measure(draws: int, chains: int, rows: int = 0, parameters: int = 0) -> dict[str, Any]:
    posterior = _normals(parameters) if parameters else _regression(rows)
    options = {"draws": draws, "chains": chains}
    first = sample(jax.random.key(0), posterior, **options)[1]
    peak = peak_memory()["peak_mb"]
    fit, seconds = sample(jax.random.key(0), posterior, **options)
    values = np.asarray(fit.draws["b"])
    rhat, ess, _ = convergence(values)
    if not (rhat.max() <= MOST_RHAT and ess.min() >= LEAST_ESS):
        sys.exit(f"The run did not mix: R-hat {rhat.max():.2f}, ESS {ess.min():.0f}.")
    sizes = {"peak": peak, "stored": values.nbytes / 2**20}
    return {"first": first, "seconds": seconds, "gradients": float(gradients(fit))} | sizes


def _in_fresh_process(size: dict[str, int]) -> dict[str, float]:
    return in_fresh_process(__spec__.name, "--size", size)


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not used: the data are simulated")
    parser.add_argument("--quick", action="store_true", help="only the regression's draws")
    parser.add_argument("--size", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.size:
        print(json.dumps(_measure(**given.size)))
        return
    plan = [(_REGRESSION, ["rows", "draws", "chains"]), (_NORMALS, ["parameters"])]
    rows = []
    for size, names in [(_REGRESSION, ["draws"])] if given.quick else plan:
        base = _in_fresh_process(size)
        for name in names:
            grown = _in_fresh_process(size | {name: 10 * size[name]})
            growth = [grown[key] / base[key] for key in ("first", "seconds", "gradients")]
            memory = [base["peak"], grown["peak"], grown["stored"] - base["stored"]]
            rows.append([f"{name} {size[name]:,} → {10 * size[name]:,}", *growth, *memory])
    header = ["ten times the", "× first call", "× compiled", "× gradients"]
    print(table([*header, "peak MB before", "peak MB after", "more MB of draws"], rows))


if __name__ == "__main__":
    main()
