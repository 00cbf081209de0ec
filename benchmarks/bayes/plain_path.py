"""What `JAXBAYES_NATIVE=0` costs: a call's time with it over the same call's without it."""

import os
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxbayes as jb
from benchmarks.bayes.sampling import sources
from benchmarks.suite.tables import table
from jaxbayes.core import compile
from jaxbayes.models import lda

ROUNDS = 3


def ratios(run: Callable[[], Any]) -> list[float]:
    """For a call that compiles and for the next one, from the best of interleaved rounds."""
    seconds = np.empty((ROUNDS, 2, 2))
    for round_, switch, call in np.ndindex(seconds.shape):
        os.environ["JAXBAYES_NATIVE"] = str(switch)
        if not call:
            jax.clear_caches()
            compile._CACHE.clear()
        start = time.perf_counter()
        run()
        seconds[round_, switch, call] = time.perf_counter() - start
    plain, native = seconds.min(0)
    return list(plain / native)


def main() -> None:
    """Print the table."""
    warnings.simplefilter("ignore", jb.SamplingWarning)
    key, schools = jax.random.key(0), sources.load("eight_schools", None)
    problem = schools.logdensity, schools.init, schools.supports
    counts = np.random.default_rng(0).poisson(0.5, (300, 400))
    cases = {
        "eight schools": lambda: jb.sample(key, *problem, data=schools.data),
        "LDA, 100 topics": lambda: lda.fit(key, counts, num_topics=100, sweeps=20, draws=1),
    }
    rows = [[name, *ratios(run)] for name, run in cases.items()]
    print(table(["case", "× first call", "× compiled"], rows))


if __name__ == "__main__":
    main()
