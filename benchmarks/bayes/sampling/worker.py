"""The fresh process, which is given `build` or `run`, and a job in JSON."""

import importlib
import json
import os
import sys
from pathlib import Path

import numpy as np

from benchmarks.bayes.sampling.job import Job
from benchmarks.suite.files import write_json
from benchmarks.suite.process import peak_memory


def main(action: str, job: Job) -> None:
    """Do the job, and leave each result in its scratch folder as soon as it is known."""
    adapter = job.library if job.library in ("nutpie", "stan") else "jax"
    module = importlib.import_module(f"benchmarks.bayes.sampling.run_{adapter}")
    scratch = Path(job.scratch)
    if action == "build":
        compile_model = module.build(job)
        start = sum(os.times()[:4])
        compile_model()
        write_json(scratch / "build.json", {"cpu_seconds": sum(os.times()[:4]) - start})
        return
    for run in module.run(job):
        record = run._asdict()
        np.savez(scratch / f"{run.metric}.npz", **record.pop("draws"))
        write_json(scratch / f"{run.metric}.json", record | peak_memory())


if __name__ == "__main__":
    main(sys.argv[1], Job(**json.loads(sys.argv[2])))
