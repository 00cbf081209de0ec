"""Check and measure on an accelerator, in under eight minutes, with no network and no data.

Each result is printed and saved as it comes, most important first. A part that fails, aborts or
hangs does not stop the rest. The exit status is 1 unless every part ran and every check passed.
"""

import argparse
import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.accelerator.parts import NOT_IN_SMOKE, PARTS, Part, Result, Scope
from benchmarks.accelerator.worker import PartFailure, Worker
from benchmarks.suite import machine
from benchmarks.suite.files import write_json, write_text
from benchmarks.suite.tables import cell, table

SECONDS = 460  # This leaves twenty of the eight minutes' seconds for starting and stopping.
_DEVICES = Part(f"{__name__}:describe_devices", 60)


def describe_devices(_: Scope) -> Iterator[Result]:
    """Start the back end, and say what it found."""
    yield machine.processor() | machine.devices()


class Report:
    """The results so far. `results.json` and `results.md` are rewritten at every change."""

    def __init__(self, out: Path, names: list[str]) -> None:
        self._out = out
        self.facts: dict[str, Any] = machine.versions()
        self.parts: dict[str, dict[str, Any]] = {
            name: {"outcome": "not run", "seconds": None, "results": []} for name in names
        }
        self.save()

    def add(self, name: str, result: Result) -> None:
        # JSON has no NaN, and a wrong answer may well be one.
        result = {
            key: str(value) if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in result.items()
        }
        self.parts[name]["results"].append(result)
        self.save()
        print(f"{name}: {_listed(result)}", flush=True)

    def mark(self, name: str, outcome: str, seconds: float | None = None) -> None:
        self.parts[name] |= {"outcome": outcome, "seconds": seconds}
        self.save()

    def outcomes(self) -> str:
        rows = [[name, p["seconds"], p["outcome"][:120]] for name, p in self.parts.items()]
        return table(["part", "seconds", "outcome"], rows)

    def save(self) -> None:
        write_json(self._out / "results.json", {"facts": self.facts, "parts": self.parts})
        sections = ["# Accelerator\n", _listed(self.facts) + "\n", self.outcomes()]
        for name, part in self.parts.items():
            if results := part["results"]:
                header = list(dict.fromkeys(key for result in results for key in result))
                rows = [[result.get(key) for key in header] for result in results]
                sections.append(f"## {name}\n\n{table(header, rows)}")
        write_text(self._out / "results.md", "\n".join(sections))


def _listed(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} {cell(value)}" for key, value in values.items())


def run(parts: dict[str, Part], out: Path, *, smoke: bool, seconds: float = SECONDS) -> bool:
    """Run the parts in order, within `seconds`, and say whether all passed."""
    deadline, report = time.monotonic() + seconds, Report(out, list(parts))
    with contextlib.closing(Worker()) as worker:
        try:
            (found,) = worker.run(_DEVICES, "smoke", min(_DEVICES.seconds, seconds))
        except PartFailure as failure:
            report.facts["failure"] = f"JAX could not start: {failure}"
            report.save()
            print(report.facts["failure"])
            return False
        size = "smoke" if smoke else "cpu" if found["backend"] == "cpu" else "full"
        report.facts = found | {"size": size} | report.facts
        print(_listed(report.facts), flush=True)
        if size == "cpu":
            print("JAX found no accelerator, so this is a rehearsal at smaller sizes.", flush=True)
        for name, part in parts.items():
            began = time.monotonic()
            if began < deadline:
                report.mark(name, "started")
                outcome = _run_part(
                    report, name, worker.run(part, size, min(part.seconds, deadline - began))
                )
                report.mark(name, outcome, time.monotonic() - began)
        report.save()
    print(f"\n{report.outcomes()}\nThe results are in {out}.")
    return all(part["outcome"] == "passed" for part in report.parts.values())


def _run_part(report: Report, name: str, results: Iterator[Result]) -> str:
    verdicts = []
    try:
        for result in results:
            report.add(name, result)
            verdicts += [result["passed"]] if "passed" in result else []
    except PartFailure as failure:
        print(f"{name} failed: {failure}", flush=True)
        return f"failed: {' '.join(str(failure).split())}"
    if not verdicts:
        return "failed: it checked nothing"
    return "passed" if all(verdicts) else f"wrong in {verdicts.count(False)} of {len(verdicts)}"


def main(arguments: list[str]) -> int:
    """Run the command, and return the exit status."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks accelerator", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"run only these: {', '.join(PARTS)}")
    add(
        "--out",
        type=Path,
        help="a folder for the results (default: out/benchmarks/accelerator/TIME)",
    )
    add("--smoke", action="store_true", help="the smallest size, for correctness only")
    given = parser.parse_args(arguments)
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}.")
    out = given.out or Path("out", "benchmarks", "accelerator", time.strftime("%Y%m%d-%H%M%S"))
    if any(out.glob("results.*")):
        parser.error(f"{out} already holds results. Choose another --out.")
    names = given.parts or [name for name in PARTS if not (given.smoke and name in NOT_IN_SMOKE)]
    try:
        return 0 if run({name: PARTS[name] for name in names}, out, smoke=given.smoke) else 1
    except OSError as error:
        parser.error(str(error))
