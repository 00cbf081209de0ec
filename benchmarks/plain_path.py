"""What `JAXBAYES_NATIVE=0` costs: a first and a later call with it, over the same without it."""

import json
import os
import subprocess
import sys
import time

import jax
import numpy as np

import jaxbayes as jb
from benchmarks.sampling import sources
from benchmarks.suite.tables import table
from jaxbayes.models import lda

CASES = ("eight_schools", "garch", "lda")


def measure(case: str) -> list[float]:
    """The seconds of a first call, and of the fastest of three more."""
    counts = np.random.default_rng(0).poisson(0.2, (1000, 1000))
    posterior = None if case == "lda" else sources.load(case, None)
    times = []
    for seed in range(4):
        key, start = jax.random.key(seed), time.perf_counter()
        if posterior is None:
            lda.fit(key, counts, num_topics=10, sweeps=50)
        else:
            jb.sample(
                key, posterior.logdensity, posterior.init, posterior.supports, data=posterior.data
            )
        times.append(time.perf_counter() - start)
    return [times[0], min(times[1:])]


def main() -> None:
    """Print the table. Each case runs in a fresh process, which names it as its argument."""
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1])))
        return

    def run(case: str, switch: str) -> np.ndarray:
        command = [sys.executable, "-W", "ignore", "-m", __spec__.name, case]
        environment = os.environ | {"JAXBAYES_NATIVE": switch}
        return np.array(json.loads(subprocess.check_output(command, env=environment)))

    rows = [[case, *(run(case, "0") / run(case, "1"))] for case in CASES]
    print(table(["case", "× first call", "× compiled"], rows))


if __name__ == "__main__":
    main()
