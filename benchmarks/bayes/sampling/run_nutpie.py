"""nutpie on its numba back end, with its own lengths of warm-up."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.bayes.sampling.job import CHAINS, Job, Run


def build(job: Job) -> Any:
    """Import, and return the function that compiles the model."""
    # Operations that earlier models compiled stay cached, as they do for a regular user.
    os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={Path(job.builds) / 'pytensor'},cxx="
    import nutpie

    from benchmarks.bayes.sampling.pymc_models import model

    return lambda: nutpie.compile_pymc_model(model(job.posterior, job.arrays("data")))


def run(job: Job) -> Iterator[Run]:
    """Sample with each metric."""
    compiled = build(job)()
    import nutpie

    for metric in job.metrics:
        start = time.perf_counter()
        trace = nutpie.sample(
            compiled,
            draws=job.draws,
            chains=CHAINS,
            seed=job.seed + 1,
            progress_bar=False,
            low_rank_modified_mass_matrix=metric == "low_rank",
        )
        seconds = time.perf_counter() - start
        draws = {name: trace.posterior[name].values for name in job.arrays("init")}
        steps = trace.sample_stats.n_steps.sum() + trace.warmup_sample_stats.n_steps.sum()
        yield Run(metric, draws, None, seconds, int(steps), int(trace.sample_stats.diverging.sum()))
