"""Our HMC against NumPyro's vectorised NUTS, at ever more chains for as long as there is time."""

import argparse
import time
from collections.abc import Iterator

import jax
import numpy as np

from benchmarks.accelerator.parts import Result, Scope
from benchmarks.bayes.sampling import accuracy, many_chains

_LIBRARIES = ["jaxbayes", "numpyro"]


def measure(scope: Scope, name: str) -> Iterator[Result]:
    """Each run, and after each count of chains the ratios of the two libraries' best so far."""
    counts = scope.pick(smoke=[64], cpu=[64], full=[1_024, 4_096, 16_384])
    draws, warmup = scope.pick(smoke=(200, 150), cpu=(200, 300), full=(1_000, 300))
    given = argparse.Namespace(data=None, libraries=_LIBRARIES, draws=draws, warmup=warmup)
    records, last = [], 0.0
    for chains in counts:
        if scope.seconds_left() < 2 * last:
            yield {"case": f"{chains} chains", "skipped": "no time left"}
            continue
        began, given.chains = time.monotonic(), [chains]
        with jax.default_matmul_precision("highest"):  # for both libraries
            for record in many_chains.measure(name, given):
                records.append(record)
                yield {
                    "case": f"{record['library']}, {chains} chains",
                    "R-hat": record["rhat"],
                    "first call s": float(record["seconds"][0]),
                    "compiled s": float(record["seconds"][1]),
                    "least ESS a second": float(record["rates"][1]),
                }
        last = time.monotonic() - began
        ours, theirs = (many_chains.best(records, library)[1] for library in _LIBRARIES)
        first, compiled = (None if np.isnan(ratio) else float(ratio) for ratio in ours / theirs)
        refused = [(r, why) for r in records if (why := accuracy.objection(r, records))]
        reasons = [f"{r['library']}, {r['chains']} chains: {why}" for r, why in refused]
        yield {
            "case": f"each one's best, up to {chains} chains",
            "passed": all(record["library"] != "jaxbayes" for record, _ in refused),
            "× NumPyro, compiled": compiled,
            "× NumPyro, first call": first,
            "scoring nothing": "; ".join(reasons) or None,
        }
