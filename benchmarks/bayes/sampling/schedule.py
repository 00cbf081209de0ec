"""Run the sampling jobs that a results folder still lacks, each in a fresh process."""

import functools
import importlib.util
import json
import os
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bayes.posteriors import Posterior, scalars
from benchmarks.bayes.sampling import hierarchies, sources
from benchmarks.bayes.sampling.accuracy import summarise
from benchmarks.bayes.sampling.job import Job
from benchmarks.suite.files import read_json, write_json
from benchmarks.suite.options import Options
from benchmarks.suite.process import run_module

METRICS = {
    "jaxbayes": ["default"],
    "numpyro": ["diagonal", "dense"],
    "blackjax": ["diagonal", "dense", "low_rank"],
    "nutpie": ["diagonal", "low_rank"],  # They share a limit, which low rank can use up.
    "stan": ["dense", "diagonal"],
}
COMPILED_APART = ("nutpie", "stan")
"""These take up to a minute to compile, so they do it once a posterior, not once a run."""

# Metrics that run nearly every tree to its greatest depth, for minutes: a dense one with about as
# many parameters as warm-up draws, and a diagonal one on strongly correlated coefficients.
_HOPELESS = {
    ("hierarchical", "dense"),
    ("volatility", "dense"),
    ("random_walk", "dense"),
    ("diamonds", "diagonal"),
}


def missing(library: str) -> str | None:
    """What to do before `library` can run, or None when it is there."""
    modules = {"nutpie": ["nutpie", "pymc", "numba"], "stan": ["cmdstanpy"]}.get(library, [library])
    if not all(map(importlib.util.find_spec, modules)):
        return "pip install -r benchmarks/requirements.txt"
    if library == "stan" and not (os.environ.get("CMDSTAN") or (Path.home() / ".cmdstan").is_dir()):
        return "install CmdStan, such as conda-forge's, and set CMDSTAN to its folder"
    return None


def run(options: Options) -> None:
    """Run seed by seed and posterior by posterior, with the samplers in shuffled order."""
    libraries = []
    for library in options.libraries:
        if remedy := missing(library):
            print(f"Skipping {library}, which is missing: {remedy}.")
        else:
            libraries.append(library)
    for seed in range(options.seeds):
        for name in options.posteriors:
            pending = list(_pending(options, name, libraries, seed))
            random.Random(f"{name} {seed}").shuffle(pending)
            for library, metrics in pending:
                if options.out_of_time():
                    return
                _run_job(
                    options, name, sources.load(name, options.data, library), library, metrics, seed
                )


def _has_model(name: str, library: str) -> bool:
    if library == "nutpie":
        return name not in hierarchies.FURTHER
    return library != "stan" or (Path(__file__).parent / "stan" / f"{name}.stan").exists()


def _path(options: Options, name: str, library: str, metric: str, seed: int) -> Path:
    return options.out / "sampling" / f"{name}.{library}.{metric}.{seed}.json"


def _contenders(options: Options, name: str, library: str) -> list[str]:
    """The metrics that came within a fifth of the library's best on the first seed, by any cost."""
    paths = (_path(options, name, library, metric, 0) for metric in METRICS[library])
    runs = [run for path in paths if path.exists() and "failure" not in (run := read_json(path))]
    if not runs:
        return METRICS[library]
    costs = "first_seconds", "compiled_seconds", "gradients"
    scores = np.array([[run["ess"] / run[cost] for cost in costs] for run in runs])
    close = (scores >= 0.8 * scores.max(0)).any(1)
    return [run["metric"] for run, kept in zip(runs, close, strict=True) if kept]


def _pending(
    options: Options, name: str, libraries: list[str], seed: int
) -> Iterator[tuple[str, list[str]]]:
    for library in filter(functools.partial(_has_model, name), libraries):
        metrics = [
            metric
            for metric in METRICS[library]
            if metric in (*options.metrics, "default")
            and (options.every_metric or (name, metric) not in _HOPELESS)
            and (options.every_metric or not seed or metric in _contenders(options, name, library))
            and not _path(options, name, library, metric, seed).exists()
        ]
        if library not in COMPILED_APART:
            yield from ((library, [metric]) for metric in metrics)
        elif metrics:
            yield library, metrics


def _run_job(
    options: Options, name: str, posterior: Posterior, library: str, metrics: list[str], seed: int
) -> None:
    builds = options.out / "builds"
    builds.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        np.savez(scratch / "data.npz", **posterior.data)
        np.savez(scratch / "init.npz", **posterior.init)
        job = Job(
            name, library, metrics, seed, options.draws, options.float32, options.chain_method,
            options.data and str(options.data), folder, str(builds),
        )  # fmt: skip
        build, failure = _build(job) if library in COMPILED_APART else (0.0, None)
        if options.only_compile:
            print(f"{name}, {library}: {failure or f'compiled in {build:.1f} CPU s'}", flush=True)
            return
        failure = failure or _work("run", job, options.limit * len(metrics))
        for metric in metrics:
            record: dict[str, Any] = {"posterior": name, "library": library, "metric": metric}
            record |= {"seed": seed} | _result(scratch / metric, posterior, build, failure)
            write_json(_path(options, name, library, metric, seed), record)
            outcome = record.get("failure") or (
                f"ESS {record['ess']:.0f} in {record['first_seconds']:.1f} s, "
                f"{record['compiled_seconds']:.2f} s once compiled"
            )
            print(f"{name}, {library} {metric}, seed {seed}: {outcome}", flush=True)


def _work(action: str, job: Job, limit: float) -> str | None:
    return run_module(
        "benchmarks.bayes.sampling.worker", [action, json.dumps(job._asdict())], limit
    )


def _build(job: Job) -> tuple[float, str | None]:
    """The CPU seconds of the model's first compilation. Both compilers use one thread."""
    path = Path(job.builds) / f"{job.posterior}.{job.library}.json"
    if not path.exists():
        if failure := _work("build", job, 3600):
            return 0.0, failure
        write_json(path, read_json(Path(job.scratch) / "build.json"))
    return read_json(path)["cpu_seconds"], None


def _result(stem: Path, posterior: Posterior, build: float, failure: str | None) -> dict[str, Any]:
    if not stem.with_suffix(".json").exists():
        return {"failure": failure}
    result = read_json(stem.with_suffix(".json"))
    result["first_seconds"] = result["first_seconds"] or build + result["compiled_seconds"]
    with np.load(stem.with_suffix(".npz")) as draws:
        named = scalars(posterior, dict(draws))
    if not all(np.isfinite(values).all() and values.std() > 0 for values in named.values()):
        return {"failure": "its draws are not finite, or never moved"}
    return result | summarise(named, posterior.reference)
