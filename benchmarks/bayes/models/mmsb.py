"""MMSB: known groups, held-out links against the Adamic-Adar index, and growth."""

import csv
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import optimize, sparse, stats

from benchmarks.bayes.models import common
from benchmarks.suite.tables import table
from jaxbayes.models import mmsb

CASES = [
    ("sampson", "accuracy", 17 / 18, {"num_groups": 3, "directed": True}),
    ("football", "NMI", 0.88, {"num_groups": 12}),
    ("polblogs", "accuracy", 0.93, {"num_groups": 2}),
    ("polblogs", "AUC", 0.92, {"num_groups": 12}),
    ("ca-grqc", "AUC", 0.90, {"num_groups": 50}),
]


def simulate(nodes: int, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """Ten links a node, four fifths of them within a group, and each node's group."""
    generator = np.random.default_rng(0)
    sources, targets = (nodes * generator.random((2, 10 * nodes)) ** 1.5).astype(int)
    within = targets - targets % groups + sources % groups
    targets = np.where(generator.random(len(sources)) < 0.8, within, targets)
    return np.stack([sources, targets], 1), np.arange(nodes) % groups


def column(path: Path, name: str) -> np.ndarray:
    with open(path, encoding="utf-8") as file:
        return np.array([row[name] for row in csv.DictReader(file)])


def agreement(known: np.ndarray, fit: mmsb.Fit, measure: str) -> float:
    known = np.unique(known[fit.nodes], return_inverse=True)[1]
    joint = stats.contingency.crosstab(known, fit.memberships.argmax(1)).count / len(known)
    if measure == "accuracy":
        return joint[optimize.linear_sum_assignment(joint, maximize=True)].sum()
    return 2 - 2 * stats.entropy(joint.ravel()) / sum(stats.entropy(joint.sum(i)) for i in (0, 1))


def area(scores: np.ndarray) -> float:
    """The AUC, where the first half of the scores are those of links."""
    links, others = np.split(scores, 2)
    return stats.mannwhitneyu(links, others).statistic / len(links) ** 2


def adamic_adar(links: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    size = max(links.max(), pairs.max()) + 1
    matrix = sparse.csr_array((np.ones(len(links)), tuple(links.T)), (size, size))
    matrix += matrix.T
    return (matrix[pairs[:, 0]] * matrix[pairs[:, 1]]) @ (1 / np.log(np.maximum(matrix.sum(1), 2)))


def case(root: Path | None, name: str, measure: str, seed: int, options: dict[str, Any]) -> dict:
    hidden, peer = None, ""
    if root is None:
        edges, known = simulate(2000, options["num_groups"])
    else:
        stem = root / "networks" / name
        edges = mmsb.read_edges(f"{stem}.edges.csv")
        if measure == "AUC":
            test = column(Path(f"{stem}.edges.csv"), "split") == "test"
            hidden = np.concatenate([edges[test], mmsb.read_edges(f"{stem}.test_nonlinks.csv")])
            edges, peer = edges[~test], f"{area(adamic_adar(edges[~test], hidden)):.3f}"
        else:
            known = column(Path(f"{stem}.nodes.csv"), "group")
    with (clock := common.Clock()).running():
        fit = mmsb.fit(jax.random.key(seed), edges, held_out=hidden, progress=False, **options)
    value = agreement(known, fit, measure) if hidden is None else area(fit.link_probability(hidden))
    return clock.read() | {"value": value, "peer": peer}


def growth(links: int) -> dict:
    edges = simulate(links // 10, 20)[0]
    return common.sweep_cost(lambda n: mmsb.fit(jax.random.key(0), edges, 20, sweeps=n, draws=1))


def main() -> int:
    parser = common.parser(__doc__, ["accuracy", "growth"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    cases, rows, sound = CASES, [], True
    if options.quick or options.data is None:
        options.data, cases = None, [("planted", "NMI", 0.95, {"num_groups": 10, "sweeps": 200})]
    if "accuracy" in options.parts:
        for name, measure, gate, settings in cases:
            result = common.fresh(case, options.data, name, measure, options.seed, settings)
            sound &= result["value"] >= gate - 1e-9
            figures = f"{result['value']:.3f}", f"{gate:.2f}", result["peer"], result["cpu"]
            rows.append([name, settings["num_groups"], measure, *figures])
        header = ["network", "K", "measure", "ours", "gate", "Adamic-Adar", "CPU s"]
        print(table(header, rows), end="\n\n")
    if "growth" in options.parts and not options.quick:
        common.print_growth("links (ten a node), K = 20", growth, 1_000_000)
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
