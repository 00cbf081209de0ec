"""A results folder: the settings that its jobs share, and the report made from them."""

import importlib.util
from pathlib import Path
from typing import Any

from benchmarks.bayes.sampling import report
from benchmarks.suite import slices
from benchmarks.suite.files import read_json, write_json, write_text


def open_folder(out: Path, settings: dict[str, Any], versions: dict[str, str]) -> None:
    """Start a folder, or check that new jobs can be compared with those that it holds."""
    path = out / "run.json"
    stored = read_json(path) if path.exists() else {"settings": settings, "versions": {}}
    # Ours is what changes between runs; a peer may be added, but not replaced.
    before = stored["settings"] | stored["versions"] | {"jaxbayes": versions.get("jaxbayes")}
    for name, value in (settings | versions).items():
        if before.get(name, value) != value:
            raise ValueError(
                f"{out} holds results with {name} {before[name]!r}, not {value!r}. "
                "Choose another --out."
            )
    write_json(path, {"settings": settings, "versions": stored["versions"] | versions})


def forget(out: Path, name: str, posteriors: list[str]) -> None:
    """Delete the results of a slice, or those of a library on these posteriors."""
    (out / "slices" / f"{name}.json").unlink(missing_ok=True)
    for posterior in posteriors:
        for path in (out / "sampling").glob(f"{posterior}.{name}.*.json"):
            path.unlink()


def write_report(out: Path, skipped: dict[str, str]) -> tuple[str, bool]:
    """Write the JSON, the tables and the plot. Return the tables, and whether ours was right."""
    run, rows, others = read_json(out / "run.json"), report.collect(out), slices.collect(out)
    write_json(out / "results.json", run | {"skipped": skipped, "sampling": rows, "slices": others})
    parts = ["# Benchmarks\n"]
    parts += [", ".join(f"{k} {v}" for k, v in facts.items()) + "\n" for facts in run.values()]
    parts += [f"Skipped {name}, which is missing: {remedy}.\n" for name, remedy in skipped.items()]
    if rows:
        parts.append(report.text(rows))
        if importlib.util.find_spec("matplotlib"):
            report.plot(rows, out / "sampling.png")
        else:
            parts.append('There is no plot without Matplotlib: pip install ".[plot]".\n')
    for other in others:
        failure = f"\nFailed: {other['failure']}\n" if other["failure"] else ""
        parts.append(f"## {other['slice']}\n\n{other['output']}{failure}")
    write_text(out / "results.md", "\n".join(parts))
    wrong = [row for row in rows if row["library"] == "jaxbayes" and row["objections"]]
    return "\n".join(parts), not wrong and not any(other["failure"] for other in others)
