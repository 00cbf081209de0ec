"""Turn the sampling records into scores, tables and a plot."""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.bayes.sampling.accuracy import Record, answer, objection
from benchmarks.bayes.sampling.schedule import METRICS
from benchmarks.bayes.sampling.sources import NAMES
from benchmarks.suite.files import read_json
from benchmarks.suite.tables import table

MEASURES = {
    "first_seconds": "Least ESS per second, first call",
    "compiled_seconds": "Least ESS per second, compiled",
    "gradients": "Least ESS per 1,000 gradients, warm-up included",
}
RIVALS = {"best JAX peer": ("numpyro", "blackjax"), "nutpie": ("nutpie",), "Stan": ("stan",)}
_FIGURES = "ess", "first_seconds", "compiled_seconds", "gradients", "divergences", "peak_mb"


def collect(out: Path) -> list[Record]:
    """One row for each sampler on each posterior: medians over seeds, where a failure scores 0."""
    by_posterior = defaultdict(list)
    for path in sorted((out / "sampling").glob("*.json")):
        record = read_json(path)
        by_posterior[record["posterior"]].append(record)
    rows = []
    for name in NAMES:
        records = by_posterior[name]
        for library, metrics in METRICS.items():
            for metric in metrics:
                runs = [r for r in records if (r["library"], r["metric"]) == (library, metric)]
                if runs:
                    row = {"posterior": name, "library": library, "metric": metric}
                    rows.append(row | _over_seeds(runs, records))
    return rows


def _over_seeds(runs: list[Record], rivals: list[Record]) -> Record:
    objections = [objection(run, rivals) for run in runs]
    finished = [run for run in runs if "failure" not in run]
    row: Record = {"seeds": len(runs), "objections": [text for text in objections if text]}
    row["checked"] = all(answer(run, rivals) is not None for run in finished)
    for figure in (*_FIGURES, "device_peak_mb"):
        values = [run[figure] for run in finished if figure in run]
        row[figure] = float(statistics.median(values)) if values else None
    row["scores"] = {
        cost: statistics.median(
            0.0 if text else run["ess"] / run[cost] * (1000 if cost == "gradients" else 1)
            for run, text in zip(runs, objections, strict=True)
        )
        for cost in MEASURES
    }
    return row


def best(rows: list[Record], name: str, libraries: tuple[str, ...], cost: str) -> float | None:
    """The best score among those libraries' metrics; None when none of them ran."""
    ran = [row for row in rows if row["posterior"] == name and row["library"] in libraries]
    return max((row["scores"][cost] for row in ran), default=None)


def ratios(rows: list[Record], cost: str, libraries: tuple[str, ...]) -> dict[str, float]:
    """Ours over the rival, on each posterior where ours ran and the rival scored."""
    pairs = {n: (best(rows, n, ("jaxbayes",), cost), best(rows, n, libraries, cost)) for n in NAMES}
    return {n: ours / theirs for n, (ours, theirs) in pairs.items() if ours is not None and theirs}


def _geometric_mean(values: list[float]) -> float | None:
    return (statistics.geometric_mean(values) if all(values) else 0.0) if values else None


def text(rows: list[Record]) -> str:
    """A table for each measure, and one of every run."""
    names, parts = list(dict.fromkeys(row["posterior"] for row in rows)), []
    for cost, title in MEASURES.items():
        against = [ratios(rows, cost, libraries) for libraries in RIVALS.values()]
        lines: list[list[Any]] = [
            [name]
            + [best(rows, name, (library,), cost) for library in METRICS]
            + [found.get(name) for found in against]
            for name in names
        ]
        means = [_geometric_mean(list(found.values())) for found in against]
        lines.append(["geometric mean", *[""] * len(METRICS), *means])
        header = ["posterior", *METRICS, *(f"× {rival}" for rival in RIVALS)]
        parts.append(f"### {title}\n\n{table(header, lines)}")
    header = ["posterior", "sampler", "seeds", "ESS", "compile s", "compiled s", "first call s"]
    header += ["gradients", "divergences", "peak MB", "device MB", "gate"]
    parts.append(f"### Every sampler\n\n{table(header, [_line(row) for row in rows])}")
    note = "Each library is at its best metric. A run that fails the accuracy gate scores 0.\n"
    return "\n".join(["## Sampling\n", note, *parts])


def _line(row: Record) -> list[Any]:
    ess, first, compiled, gradients, divergences, peak = (row[figure] for figure in _FIGURES)
    sampler = [row["posterior"], f"{row['library']} {row['metric']}", row["seeds"]]
    passed = "passed" if row["checked"] else "mixed; no answer to check"
    gate = "; ".join(row["objections"]) or passed
    if ess is None:
        return [*sampler, *[None] * 8, gate]
    # Stan's chains are processes of their own, which the job's peak leaves out.
    memory = None if row["library"] == "stan" else peak, row["device_peak_mb"]
    times = first - compiled, compiled, first
    return [*sampler, ess, *times, gradients, round(divergences), *memory, gate]


def plot(rows: list[Record], path: Path) -> None:
    """A panel for each measure, with a point for each library that scored."""
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(row["posterior"] for row in rows))
    figure = Figure(figsize=(13, 1.6 + 0.32 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(MEASURES), sharey=True)
    for panel, (cost, title) in zip(panels, MEASURES.items(), strict=True):
        for index, (library, marker) in enumerate(zip(METRICS, "osD^v", strict=True)):
            scores = [best(rows, name, (library,), cost) or float("nan") for name in names]
            style = {"ms": 10, "alpha": 0.7} if library == "jaxbayes" else {"fillstyle": "none"}
            if any(row["library"] == library for row in rows):
                panel.plot(scores, range(len(names)), f"C{index}{marker}", label=library, **style)
        if any(row["scores"][cost] for row in rows):
            panel.set_xscale("log")
        panel.set_title(title, fontsize=10)
        panel.grid(alpha=0.3)
    panels[0].set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=130)
