"""Benchmarks with a command line of their own, which the suite runs as slices."""

from pathlib import Path

from benchmarks.suite.files import read_json, write_json
from benchmarks.suite.names import MODULES
from benchmarks.suite.options import Options
from benchmarks.suite.process import run_module

QUICK = ["tick", "info_nce"]
_TIMED = {*QUICK, "growth", "many_chains", "kernels", "estimation", "cpc_step", "lda", "bpmf"}
SPEED = [name for name in MODULES if name in _TIMED]
"""What a full run includes. The other slices train models for long, and run only when named."""


def run(name: str, options: Options) -> None:
    """Run a slice and keep what it prints, unless the folder already has it."""
    path = options.out / "slices" / f"{name}.json"
    if (path.exists() and not read_json(path)["failure"]) or options.out_of_time():
        return
    print(f"Running {name}.", flush=True)
    arguments = ["--quick"] * options.quick + ["--data", str(options.data)] * bool(options.data)
    printed: list[str] = []
    failure = run_module(MODULES[name], arguments, 24 * 3600, printed)
    write_json(path, {"slice": name, "output": "".join(printed), "failure": failure})


def collect(out: Path) -> list[dict]:
    """The slices that the folder holds."""
    paths = (out / "slices" / f"{name}.json" for name in MODULES)
    return [read_json(path) for path in paths if path.exists()]
