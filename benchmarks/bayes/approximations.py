"""Pathfinder against BlackJAX's, and a variational fit from batches against NumPyro's SVI.

Errors are the worst over the parameters: of a mean in posterior sds, and of an sd as a share of it.
Each timing is a first call in a new process, so compilation counts. BlackJAX gets float64, 200
steps a path and its importance resampling. NumPyro starts at the answer, with a decaying rate.
"""

import argparse
import importlib.util
import multiprocessing
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.scipy.stats import norm

import jaxbayes as jb
from benchmarks.bayes import posteriors
from benchmarks.bayes.estimation import fresh
from benchmarks.suite.tables import table
from jaxbayes.core import weights
from jaxbayes.estimation.problem import flatten_problem

PATHS, DRAWS, BATCH, COLUMNS = 4, 4000, 1024, 10


def our_paths(posterior: posteriors.Posterior) -> list[Any]:
    started = time.process_time()
    fit = jb.pathfinder(jax.random.key(0), *posterior[:3], data=posterior.data)
    seconds = time.process_time() - started
    return [seconds, *posteriors.errors(posterior, fit.draws), "yes" if fit.problems else "no"]


def blackjax_paths(posterior: posteriors.Posterior) -> list[Any]:
    from blackjax.vi import pathfinder

    jax.config.update("jax_enable_x64", True)
    problem = posterior.logdensity, posterior.init, posterior.data, posterior.supports
    density, start, data = flatten_problem(*problem, jacobian=True, caller="BlackJAX")
    generator, started = np.random.default_rng(0), time.process_time()

    @jax.jit
    def run(key: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Its multi-path function scores every step on all the draws, which takes tens of GB.
        first, second = jax.random.split(key)
        state, _ = pathfinder.approximate(first, lambda x: density(x, data), start, 32, maxiter=200)
        points, proposal = pathfinder.sample(second, state, DRAWS // PATHS)
        return points, jax.vmap(density, (0, None))(points, data) - proposal

    starts = start + generator.uniform(-2, 2, (PATHS, start.size))
    results = map(run, jax.random.split(jax.random.key(0), PATHS), starts)
    points, ratios = map(np.concatenate, zip(*results, strict=True))
    ratios = weights.smooth(np.where(ratios < np.inf, ratios, -np.inf))[0]
    draws = density.layout.unflatten(points[None, weights.systematic(generator, ratios, DRAWS)])[0]
    return [time.process_time() - started, *posteriors.errors(posterior, draws)]


def our_batches(data: dict[str, np.ndarray], answer: np.ndarray) -> np.ndarray:
    model = jb.Model(lambda p: 0.0, lambda p, d: norm.logpdf(d["y"], d["x"] @ p["b"], p["sigma"]))
    init, supports = {"b": np.zeros(COLUMNS), "sigma": 1.0}, {"sigma": jb.positive}
    fit = jb.variational(jax.random.key(0), model, init, supports, data=data, batch_size=BATCH)
    return np.column_stack([fit.draws["b"][0], fit.draws["sigma"][0]])


def numpyro_batches(data: dict[str, np.ndarray], answer: np.ndarray) -> np.ndarray:
    import numpyro
    import optax
    from numpyro import distributions, infer

    def model(x: jax.Array, y: jax.Array) -> None:
        b = numpyro.sample("b", distributions.Normal(0, 1e3).expand([COLUMNS]).to_event())
        sigma = numpyro.sample("sigma", distributions.HalfNormal(1e3))
        index = jax.random.randint(numpyro.prng_key(), (BATCH,), 0, len(y))
        numpyro.factor("y", len(y) * norm.logpdf(y[index], x[index] @ b, sigma).mean())

    start = infer.init_to_value(values={"b": answer[:-1], "sigma": answer[-1]})
    seeded = numpyro.handlers.seed(model, 0)
    guide = infer.autoguide.AutoMultivariateNormal(seeded, init_loc_fn=start, init_scale=1e-3)
    optimizer = optax.adam(optax.exponential_decay(1e-3, steps := 50_000, 1e-3))
    svi, key = infer.SVI(model, guide, optimizer, infer.Trace_ELBO()), jax.random.key(0)
    result = svi.run(key, steps, *jax.device_put((data["x"], data["y"])), progress_bar=False)
    draws = guide.sample_posterior(key, result.params, sample_shape=(DRAWS,))
    return np.column_stack([draws["b"], draws["sigma"]])


def regression(method: Callable[..., np.ndarray], rows: int) -> list[float]:
    """Seconds and errors, on correlated columns whose posterior is least squares' to 1 / rows."""
    warnings.simplefilter("ignore")
    generator = np.random.default_rng(0)
    x = generator.standard_normal((rows, COLUMNS), np.float32)
    x[:, 0], x[:, 1] = 1, x[:, 1] + 2 * x[:, 2] + 3
    y = x @ np.float32(generator.normal(size=COLUMNS)) + generator.standard_normal(rows, np.float32)
    chunks = (chunk.astype(float) for chunk in np.array_split(np.column_stack([x, y]), 100))
    gram = np.sum([chunk.T @ chunk for chunk in chunks], 0)
    inverse = np.linalg.inv(gram[:-1, :-1])
    mean = inverse @ gram[:-1, -1]
    sigma = np.sqrt((gram[-1, -1] - mean @ gram[:-1, -1]) / rows)
    mean, sd = np.append(mean, sigma), sigma * np.sqrt([*np.diag(inverse), 0.5 / rows])
    started = time.perf_counter()
    scores = (method({"x": x, "y": y}, mean) - mean) / sd
    return [time.perf_counter() - started, abs(scores.mean(0)).max(), abs(scores.std(0) - 1).max()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder that holds posteriors/")
    parser.add_argument("--quick", action="store_true", help="one posterior, and 100,000 rows")
    parser.add_argument("--only", choices=["paths", "batches"])
    options = parser.parse_args()
    errors = ["mean error", "sd error"]
    rows: list[list[Any]] = []
    if options.only != "batches" and options.data is None:
        print("Pathfinder is skipped: it needs --data, the folder that holds posteriors/.")
    elif options.only != "batches":
        peer = importlib.util.find_spec("blackjax")
        for name in ["kid_scores"] if options.quick else posteriors.BUILDERS:
            ours = fresh(our_paths, name, options.data / "posteriors")
            theirs = (
                fresh(blackjax_paths, name, options.data / "posteriors") if peer else [None] * 3
            )
            rows.append([name, *ours, *theirs, theirs[0] and theirs[0] / ours[0]])
        header = ["posterior", "CPU s", *errors, "warns", "BlackJAX, CPU s", *errors, "time ratio"]
        print(table(header, rows))
    if options.only != "paths":
        methods, count = {"jaxbayes": our_batches}, 10**5 if options.quick else 10**7
        methods |= {"NumPyro": numpyro_batches} if importlib.util.find_spec("numpyro") else {}
        spawn, rows = multiprocessing.get_context("spawn"), []
        with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
            for name, method in methods.items():
                rows.append([name, *pool.submit(regression, method, count).result()])
        rows = [[*row, row[1] / rows[0][1]] for row in rows]
        print(table([f"{count:,} rows", "seconds", *errors, "time ratio"], rows))


if __name__ == "__main__":
    main()
