"""Many small data sets in one vmapped call: `run_chains` against BlackJAX under the same `vmap`.

Each data set is a regression with three correlated predictors, an intercept and an unknown noise.
The figure is the least bulk ESS of a data set's parameters, averaged over the data sets, for each
second of a first call. Each library runs in a process of its own, so each compiles everything.
"""

import argparse
import json
import subprocess
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from benchmarks.suite.tables import table
from jaxbayes.results.diagnostics import convergence

CHAINS, WARMUP, DRAWS, ROWS = 4, 300, 1000, 40
LIBRARIES = ("jaxbayes", "BlackJAX, diagonal", "BlackJAX, dense")


def simulate(count: int) -> dict[str, np.ndarray]:
    """`count` data sets, along a leading axis."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(count, ROWS, 4)) + generator.normal(size=(count, ROWS, 1))
    x[..., 0] = 1
    mean = np.einsum("srk,sk->sr", x, generator.normal(size=(count, 4)))
    return {"x": x.astype("f4"), "y": (mean + generator.normal(size=mean.shape)).astype("f4")}


def logdensity(point: jax.Array, data: dict[str, jax.Array]) -> jax.Array:
    """Of the coefficients and the log of the noise's sd."""
    residuals = (data["y"] - data["x"] @ point[:4]) * jnp.exp(-point[4])
    return -(point @ point) / 50 - residuals @ residuals / 2 - ROWS * point[4]


def ours(key: jax.Array, data: dict[str, jax.Array]) -> jax.Array:
    return jb.run_chains(key, logdensity, np.zeros(5), data=data, draws=DRAWS, warmup=WARMUP)[0]


def peer(key: jax.Array, data: dict[str, jax.Array], diagonal: bool) -> jax.Array:
    import blackjax
    from blackjax.adaptation.base import get_filter_adapt_info_fn

    def density(point: jax.Array) -> jax.Array:
        return logdensity(point, data)

    def chain(key: jax.Array) -> jax.Array:
        start_key, warmup_key, draw_key = jax.random.split(key, 3)
        adaptation = blackjax.window_adaptation(
            blackjax.nuts, density, diagonal, adaptation_info_fn=get_filter_adapt_info_fn()
        )
        start = jax.random.uniform(start_key, (5,), minval=-1)
        (state, tuning), _ = adaptation.run(warmup_key, start, WARMUP)

        def step(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
            state, _ = blackjax.nuts(density, **tuning).step(key, state)
            return state, state.position

        return jax.lax.scan(step, state, jax.random.split(draw_key, DRAWS))[1]

    return jax.vmap(chain)(jax.random.split(key, CHAINS))


def measure(library: str, count: int) -> dict[str, float]:
    """One library's first call, and how far its means are from least squares, in sds."""
    data, keys = simulate(count), jax.random.split(jax.random.key(0), count)
    fit = ours if library == "jaxbayes" else lambda *args: peer(*args, "diagonal" in library)
    start = time.perf_counter()
    program = jax.jit(jax.vmap(fit)).lower(keys, data).compile()
    compiled = time.perf_counter()
    draws = np.asarray(program(keys, data))
    end, checked = time.perf_counter(), range(min(count, 100))
    ess = np.mean([convergence(draws[i]).ess_bulk.min() for i in checked])
    exact = np.array([np.linalg.lstsq(data["x"][i], data["y"][i])[0] for i in checked])
    means, sds = (f(draws[: len(exact), ..., :4], (1, 2)) for f in (np.mean, np.std))
    error = float(np.max(abs(means - exact) / sds))
    return {"compile": compiled - start, "run": end - compiled, "ess": float(ess), "error": error}


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="how many data sets")
    parser.add_argument("--quick", dest="count", action="store_const", const=100, help="only 100")
    parser.add_argument("--data", help="unused, since the data are simulated")
    parser.add_argument("--only", choices=LIBRARIES, help="print one library's figures as JSON")
    given = parser.parse_args()
    if given.only:
        print(json.dumps(measure(given.only, given.count)))
        return
    rows = []
    for library in LIBRARIES:
        command = [sys.executable, "-m", __spec__.name, f"--count={given.count}", "--only", library]
        found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        rate = given.count * found["ess"] / (found["compile"] + found["run"])
        rows.append([library, *found.values(), rate, rows[0][5] / rate if rows else 1.0])
    print(
        table(["library", "compile s", "run s", "ESS", "worst error", "ESS/s", "ours ÷ it"], rows)
    )


if __name__ == "__main__":
    main()
