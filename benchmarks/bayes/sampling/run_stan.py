"""CmdStan, with precompiled headers, stanc's optimiser and no range checks."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cmdstanpy
import numpy as np

from benchmarks.bayes.sampling.job import CHAINS, Job, Run

_OPTIONS = {
    "stanc_options": {"O1": True},
    "cpp_options": {"PRECOMPILED_HEADERS": "true", "STAN_NO_RANGE_CHECKS": "true"},
}


def _compile(job: Job, name: str) -> Path:
    source = Path(job.builds) / f"{name}.stan"
    shutil.copy(Path(__file__).parent / "stan" / source.name, source)
    return Path(cmdstanpy.compile_stan_file(source, force=True, **_OPTIONS))


def build(job: Job) -> Any:
    """Return the function that compiles the model."""
    # CmdStan's first build also makes its headers, which belong to installing it.
    marker = Path(job.builds) / "stan_is_set_up"
    if not marker.exists():
        _compile(job, "funnel")
        marker.touch()
    return lambda: _compile(job, job.posterior)


def run(job: Job) -> Iterator[Run]:
    """Sample with each metric. Stan's time covers writing its draws, but not reading them back."""
    model = cmdstanpy.CmdStanModel(exe_file=Path(job.builds) / job.posterior)
    data: dict[str, Any] = job.arrays("data")
    data |= {"N": len(data["y"])} if "y" in data else {}
    data |= {"K": data["x"].shape[-1]} if "x" in data else {}
    data |= {"group": data["group"] + 1} if "group" in data else {}
    for metric in job.metrics:
        start = time.perf_counter()
        fit = model.sample(
            data,
            chains=CHAINS,
            parallel_chains=CHAINS,
            seed=job.seed + 1,
            inits=1.0,
            iter_sampling=job.draws,
            metric={"diagonal": "diag_e", "dense": "dense_e"}[metric],
            save_warmup=True,
            show_progress=False,
            output_dir=Path(job.scratch) / metric,
        )
        seconds = time.perf_counter() - start
        steps = fit.draws(inc_warmup=True)[..., fit.column_names.index("n_leapfrog__")].sum()
        draws = {
            name: fit.stan_variable(name).reshape(CHAINS, job.draws, *value.shape)
            for name, value in job.arrays("init").items()
        }
        yield Run(metric, draws, None, seconds, int(steps), int(np.sum(fit.divergences)))
