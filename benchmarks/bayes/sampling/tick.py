"""The sampler's own cost: a tick of `sample` against the bare vmapped gradient.

A tick is one gradient for each of four chains. Its cost is the extra time of a longer compiled run
divided by the extra ticks, so it also carries the host loop and the diagnostics.
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks.bayes.posteriors import Posterior
from benchmarks.bayes.sampling import sources
from benchmarks.bayes.sampling.job import CHAINS
from benchmarks.bayes.sampling.run_jax import flat_density, gradients, sample
from benchmarks.suite.tables import table


def measure(posterior: Posterior, draws: int, rounds: int) -> tuple[float, float]:
    """The seconds of a tick and of a bare gradient: the best of interleaved rounds."""
    layout, _, logdensity = flat_density(posterior)
    key = jax.random.key(0)
    fits = [sample(key, posterior, draws=count)[0] for count in (draws, 3 * draws)]
    ticks = (gradients(fits[1]) - gradients(fits[0])) // CHAINS
    points = layout.flatten(jax.tree.map(lambda leaf: np.asarray(leaf)[:, -1], fits[0].draws))

    @jax.jit
    def bare(points: jax.Array, data: dict, nudge: float) -> jax.Array:
        def step(_: int, points: jax.Array) -> jax.Array:
            values, slopes = jax.vmap(jax.value_and_grad(logdensity), (0, None))(points, data)
            return points + nudge * (slopes + values[:, None])

        return jax.lax.fori_loop(0, ticks, step, points)

    def bare_seconds() -> float:
        start = time.perf_counter()
        # The nudge is 0 only at run time, so XLA cannot drop the work or hoist it.
        bare(points, posterior.data, 0.0).block_until_ready()
        return time.perf_counter() - start

    bare_seconds()
    times = [
        [*(sample(key, posterior, draws=count)[1] for count in (draws, 3 * draws)), bare_seconds()]
        for _ in range(rounds)
    ]
    short, long, gradient = np.min(times, axis=0)
    return float(long - short) / ticks, float(gradient) / ticks


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of data sets (default: simulate)")
    parser.add_argument("--quick", action="store_true", help="only diamonds, and shorter runs")
    given = parser.parse_args()
    jax.config.update("jax_enable_x64", jax.default_backend() != "tpu")
    rows = []
    for name in ["diamonds"] if given.quick else ["diamonds", "eight_schools", "autoregression"]:
        draws = 500 if given.quick else 1000 if name == "diamonds" else 4000
        tick, gradient = measure(sources.load(name, given.data), draws, rounds=3)
        rows.append([name, tick * 1e6, gradient * 1e6, tick / gradient])
    print(table(["posterior", "tick µs", "bare gradient µs", "ratio"], rows))


if __name__ == "__main__":
    main()
