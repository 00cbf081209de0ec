"""Thousands of chains on an accelerator: our HMC against NumPyro's vectorised NUTS.

Each library runs at several chain counts, in float32, and keeps its best. A time covers warm-up,
sampling and the copy of the draws to the host, and for ours the diagnostics too.
"""

import argparse
import importlib.util
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxbayes as jb
from benchmarks.bayes.posteriors import Posterior, scalars
from benchmarks.bayes.sampling import sources
from benchmarks.bayes.sampling.accuracy import objection, summarise
from benchmarks.bayes.sampling.run_jax import flat_density, numpyro_chain, sample
from benchmarks.suite.tables import table

_SCORED = 256  # chains; they are alike, so the ESS of these scales up to all
# NumPyro's better metric on each, as the sampling slice finds it.
METRICS = {"autoregression": "dense", "mixture": "dense", "sparse_logistic": "diagonal"}


def _ours(posterior: Posterior, chains: int, given: argparse.Namespace) -> tuple:
    options = {"kernel": jb.hmc(), "chains": chains, "draws": given.draws}
    first = sample(jax.random.key(0), posterior, **options)[1]
    fit, compiled = sample(jax.random.key(0), posterior, **options)
    return jax.tree.map(lambda leaf: leaf[:: max(1, chains // _SCORED)], fit.draws), first, compiled


def _numpyro(posterior: Posterior, metric: str, chains: int, given: argparse.Namespace) -> tuple:
    layout, start, logdensity = flat_density(posterior)
    starts = start + np.random.default_rng(0).uniform(-1, 1, (chains, len(start)))
    keys = jax.block_until_ready(jax.random.split(jax.random.key(0), chains))

    def chain(key: jax.Array, start: jax.Array) -> jax.Array:
        return numpyro_chain(key, logdensity, start, metric, given.draws, given.warmup)[0]

    began = time.perf_counter()
    program = jax.jit(jax.vmap(chain)).lower(keys, starts).compile()
    ready = time.perf_counter()
    vectors = np.asarray(program(keys, starts))
    end = time.perf_counter()
    return layout.unflatten(vectors[:: max(1, chains // _SCORED)])[0], end - began, end - ready


def measure(name: str, given: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """A record for each chain count and library, as soon as it is known."""
    posterior = sources.load(name, given.data)
    for chains in given.chains:
        for library in given.libraries:
            if library == "jaxbayes":
                draws, first, compiled = _ours(posterior, chains, given)
            else:
                metric = METRICS.get(name, "dense")
                draws, first, compiled = _numpyro(posterior, metric, chains, given)
            named = scalars(posterior, draws)
            record = summarise(named, posterior.reference) | {"library": library, "chains": chains}
            ess = record["ess"] * chains / len(next(iter(named.values())))
            seconds = np.array([first, compiled])
            yield record | {"total_ess": ess, "seconds": seconds, "rates": ess / seconds}


def best(records: list[dict[str, Any]], library: str) -> tuple[Any, np.ndarray]:
    """The best chain count once compiled, and the best rates, of the runs that pass the gate."""
    sound = []
    for record in records:
        if record["library"] == library:
            if reason := objection(record, records):
                print(f"{library} scores nothing with {record['chains']} chains: {reason}.")
            else:
                sound.append(record)
    if not sound:
        return None, np.full(2, np.nan)
    chains = max(sound, key=lambda record: record["rates"][1])["chains"]
    return chains, np.max([record["rates"] for record in sound], 0)


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    add, on_cpu = parser.add_argument, jax.default_backend() == "cpu"
    add("--data", type=Path, help="a folder of data sets (default: simulate)")
    add("--quick", action="store_true", help="the first posterior and chain count")
    add("--posteriors", nargs="+", choices=sources.NAMES, default=[*METRICS], metavar="NAME")
    add("--libraries", nargs="+", choices=["jaxbayes", "numpyro"], default=["jaxbayes", "numpyro"])
    add("--chains", nargs="+", type=int, default=[64] if on_cpu else [1024, 4096, 16384])
    add("--draws", type=int, default=1000)
    add("--warmup", type=int, default=300, help="NumPyro's; ours stops by itself")
    given = parser.parse_args()
    if given.quick:
        given.posteriors, given.chains = given.posteriors[:1], given.chains[:1]
    if "numpyro" in given.libraries and not importlib.util.find_spec("numpyro"):
        print("Skipping NumPyro, which is missing.")
        given.libraries.remove("numpyro")
    # Both libraries get exact products, and neither pays for starting the device's libraries.
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.block_until_ready(jax.numpy.ones((64, 64)) @ jax.numpy.ones((64, 64)))
    rows = []
    for name in given.posteriors:
        records = []
        for record in measure(name, given):
            records.append(record)
            ess, (first, compiled) = record["total_ess"], record["seconds"]
            outcome = f"ESS {ess:,.0f} in {first:.1f} s, {compiled:.2f} s once compiled"
            print(f"{name}, {record['library']}, {record['chains']} chains: {outcome}", flush=True)
        (chains, ours), (their_chains, theirs) = (
            best(records, library) for library in ("jaxbayes", "numpyro")
        )
        rows.append([name, chains, ours[1], their_chains, theirs[1], *(ours / theirs)[::-1]])
    header = ["posterior", "our chains", "least ESS a second", "NumPyro's chains", "NumPyro's"]
    print(table([*header, "ratio, compiled", "ratio, first call"], rows))
    print(f"On {jax.devices()[0].device_kind}.")


if __name__ == "__main__":
    main()
