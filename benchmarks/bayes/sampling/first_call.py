"""What a first call of `sample` costs: with many scalar parameters, with a cache, and in memory.

Each case runs in a fresh process, in interleaved rounds, and the tables hold the medians.
"""

import argparse
import json
import sys
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxbayes as jb
from benchmarks.bayes.posteriors import Posterior, normal
from benchmarks.bayes.sampling import sources
from benchmarks.bayes.sampling.run_jax import sample
from benchmarks.suite.process import in_fresh_process, peak_memory
from benchmarks.suite.tables import table

_SCALARS = {f"x{n}": np.zeros(()) for n in range(500)}
_NORMALS: dict[str, tuple[Any, Any]] = {
    "one vector of 500": (lambda p, _: normal(p["x"], 0, 1), {"x": np.zeros(500)}),
    "500 scalars, stacked": (lambda p, _: normal(jnp.stack([*p.values()]), 0, 1), _SCALARS),
    "500 scalars, a term each": (lambda p, _: sum(normal(x, 0, 1) for x in p.values()), _SCALARS),
}
_CACHED = ("eight_schools", "small_regression")


def _time(case: str, cache: str | None) -> dict[str, float]:
    if cache:
        jax.config.update("jax_enable_compilation_cache", True)
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    posterior = Posterior(*_NORMALS[case], {}, {}) if case in _NORMALS else sources.load(case, None)
    key = jax.random.key(0)
    began = time.process_time()
    fit, seconds = sample(key, posterior)
    if fit.problems:
        sys.exit(fit.problems[0])
    return {"seconds": seconds, "cpu": time.process_time() - began}


def _memory(size: int) -> dict[str, float]:
    """Only ten coordinates are kept, so that the peak is warm-up's."""
    sds = np.geomspace(0.1, 10, size)
    key, start = jax.random.key(0), np.zeros(size)
    jb.sample(key, lambda x: normal(x, 0, sds), start, draws=300, keep=lambda x: x[:10])
    return peak_memory()


def _in_fresh_process(**job: Any) -> dict[str, float]:
    return in_fresh_process(__spec__.name, "--job", job)


def _cold_and_warm(case: str) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        return [_in_fresh_process(case=case, cache=cache)["seconds"] for _ in range(2)]


def main() -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not used: the data are simulated")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="one round")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.job:
        jax.config.update("jax_enable_x64", True)
        print(json.dumps((_memory if "size" in given.job else _time)(**given.job)))
        return
    rounds = range(1 if given.quick else given.rounds)
    cpu = [[_in_fresh_process(case=x, cache=None)["cpu"] for x in _NORMALS] for _ in rounds]
    medians = np.median(cpu, 0)
    rows = list(zip(_NORMALS, medians, medians / medians[0], strict=True))
    print(table(["standard normals as", "CPU seconds", "× the vector"], rows), end="\n\n")
    cold, warm = np.median([[*map(_cold_and_warm, _CACHED)] for _ in rounds], 0).T
    rows = list(zip(_CACHED, cold, warm, warm / cold, strict=True))
    print(table(["posterior", "empty cache, s", "the script again, s", "ratio"], rows), end="\n\n")
    peaks = [[f"{n:,}", _in_fresh_process(size=n)["peak_mb"]] for n in (10, 10_000)]
    print(table(["parameters", "peak MB"], peaks))


if __name__ == "__main__":
    main()
