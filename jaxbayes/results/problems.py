"""What a careful analyst would object to in a run, each with its count and its remedy."""

from collections.abc import Iterator, Mapping

import numpy as np

from jaxbayes.core import weights
from jaxbayes.core.problems import Problem, SamplingWarning, warn
from jaxbayes.core.trees import element_name, printable
from jaxbayes.results import diagnostics
from jaxbayes.results.divergences import divergences
from jaxbayes.target.precision import USE_FLOAT64

__all__ = ["Problem", "SamplingWarning", "columns", "printable", "warn"]


def columns(leaf: np.ndarray) -> np.ndarray:
    """A leaf of draws as (chains, draws, elements)."""
    return leaf.reshape(*leaf.shape[:2], int(np.prod(leaf.shape[2:])))


class _Elements:
    """Names for positions in the concatenation of all leaves, made only when asked for."""

    def __init__(self, leaves: Mapping[str, np.ndarray]) -> None:
        self.shapes = [(name, leaf.shape[2:]) for name, leaf in leaves.items()]
        self.starts = np.cumsum([0] + [int(np.prod(shape)) for _, shape in self.shapes])

    def __getitem__(self, index: int | np.integer) -> str:
        leaf = np.searchsorted(self.starts, index, "right") - 1
        name, shape = self.shapes[leaf]
        return f'"{element_name(name, np.unravel_index(index - self.starts[leaf], shape))}"'


def draw_problems(
    leaves: Mapping[str, np.ndarray],
    convergence: diagnostics.Convergence,
    *,
    sampled: bool,
    nested: int,
) -> Iterator[Problem]:
    """Problems that show in the draws. `sampled` is false for quantities derived by `keep`.

    `nested` is the number of superchains: 0 for none, and True for the usual number.
    """
    names = _Elements(leaves)
    chains, length = next(iter(leaves.values())).shape[:2]
    if length < 4:
        yield Problem("ess", f"{length} draws a chain are too few to check. Take more draws.")
        return
    for name, leaf in leaves.items():
        if leaf.dtype.kind == "f" and not (np.isfinite(leaf.min(initial=0) + leaf.max(initial=0))):
            yield Problem(
                "not_finite",
                f'Draws of "{name}" are not all finite, so the posterior may be improper. '
                "Give every parameter a proper prior.",
            )
            break
    yield from _stuck(leaves, sampled)
    rhat, bulk, tail = convergence
    groups = diagnostics.groupings(chains)[0] if nested is True else nested
    limits = _rhat_limits(leaves, len(rhat), groups)
    if (above := rhat > limits).any():
        worst, name = np.argmax(np.where(above, rhat, 0)), "Nested R-hat" if nested else "R-hat"
        limit, value = (f"{x[worst]:.{4 if nested else 3}f}" for x in (limits, rhat))
        yield Problem(
            "rhat",
            f"{name} is above {limit.rstrip('0')} for {above.sum()} of {len(rhat)} values, at "
            f"worst {value} for {names[worst]}, so the chains disagree. "
            f"{'Pass a longer warmup' if nested else 'Run longer'}; if it stays, look for several "
            "modes or an improper posterior.",
        )
    for kind, ess, harmed in (("bulk", bulk, "means"), ("tail", tail, "intervals")):
        if (ess < 400).any():
            yield Problem(
                f"ess_{kind}",
                f"The {kind} ESS is below 400 for {(ess < 400).sum()} of {len(ess)} values, at "
                f"worst {np.nanmin(ess):.0f} for {names[np.nanargmin(ess)]}, so {harmed} are "
                f"unreliable. Take more than {chains} × {length} draws, or reparameterise.",
            )


def _rhat_limits(leaves: Mapping[str, np.ndarray], count: int, groups: int) -> np.ndarray:
    if groups:
        blocks = [block for leaf in leaves.values() for block in diagnostics.blocks(columns(leaf))]
        return np.concatenate([diagnostics.nested_limit(x, groups, 0.01 / count) for x in blocks])
    # Among thousands of parameters some R-hat passes 1.01 by chance. The excess is about
    # chi-squared over twice the ESS, so the limit grows with the log of their number.
    return np.full(count, 1.01 + 0.01 * max(0.0, np.log10(count / 100)))


def _still(leaf: np.ndarray) -> np.ndarray:
    """For each chain: it never moved. Only a chain that ends where it began needs a closer look."""
    values = columns(leaf)
    still = (values[:, 0] == values[:, -1]).all(-1)
    for chain in np.flatnonzero(still):
        still[chain] = (values[chain] == values[chain, :1]).all()
    return still


def _stuck(leaves: Mapping[str, np.ndarray], sampled: bool) -> Iterator[Problem]:
    still = {name: _still(leaf) for name, leaf in leaves.items() if leaf.size}
    frozen = np.all(list(still.values()), 0)
    what = ""
    if not frozen.any() and sampled:
        # A discrete parameter may rightly keep one value; a continuous one may not.
        for name in still:
            if leaves[name].dtype.kind == "f" and still[name].any():
                frozen, what = still[name], f' in "{name}"'
                break
    if frozen.any():
        yield Problem(
            "stuck",
            f"{frozen.sum()} of {len(frozen)} chains never moved{what}, so their draws say nothing "
            "about the posterior. Check the start and the supports, or take smaller steps.",
        )


def kernel_problems(
    leaves: Mapping[str, np.ndarray], stats: Mapping[str, np.ndarray], momenta: int | None = None
) -> Iterator[Problem]:
    """Problems that the kernels report. A block's statistic is named like `beta.diverging`.

    `momenta` is that of `diagnostics.bfmi`, for a thinned run.
    """
    # A want of precision causes the others, so it goes first.
    found = sorted(_reported(leaves, stats), key=lambda problem: problem.kind != "precision")
    if found and found[0].kind != "precision":
        yield from _crowded_edge(leaves)
    yield from found
    yield from _low_bfmi(stats, momenta)


def _reported(
    leaves: Mapping[str, np.ndarray], stats: Mapping[str, np.ndarray]
) -> Iterator[Problem]:
    diverging = stats.get("diverging")
    if diverging is not None and diverging.any():
        yield divergences(leaves, diverging > 0)
    cut = [value for name, value in stats.items() if name.split(".")[-1] == "reached_max_depth"]
    if cut and (share := max(value.mean() for value in cut)) > 0.01:
        yield Problem(
            "tree_depth",
            f"{share:.0%} of draws reached the maximum tree depth, so the chains explore slowly. "
            "Check that the posterior is proper, reparameterise, or raise nuts(max_depth=...).",
        )
    if "logdensity" in stats:
        values = stats["logdensity"]
        if (outside := ~np.isfinite(values)).any():
            yield Problem(
                "not_finite",
                f"The log-density is not finite at {outside.sum()} of {outside.size} draws, so "
                "they are not from the posterior. Check the start, the supports and the data.",
            )
        elif (gap := np.spacing(np.median(abs(values)))) > 0.2:
            yield Problem(
                "precision",
                f"The log-density is near {np.median(values):.3g}, where {values.dtype} rounds it "
                f"by {gap:.2g}, so acceptance decisions are noisy and may be biased. Drop constant "
                f"terms, or {USE_FLOAT64}.",
            )


def _low_bfmi(stats: Mapping[str, np.ndarray], momenta: int | None) -> Iterator[Problem]:
    energies = [value for name, value in stats.items() if name.split(".")[-1] == "energy"]
    fractions = [diagnostics.bfmi(x, momenta) for x in energies if x.shape[1:] >= (100,)]
    # Among hundreds of short chains, a few are low by chance.
    if fractions and (low := (fraction := np.fmin.reduce(fractions)) < 0.3).mean() > 0.1:
        yield Problem(
            "bfmi",
            f"E-BFMI is below 0.3 in {low.sum()} of {len(low)} chains, at worst "
            f"{np.nanmin(fraction):.2f}, so the tails may be unexplored. Try priors with lighter "
            "tails, or a non-centred form of any hierarchy that warm-up left as it is.",
        )


def _has_unit_rows(leaf: np.ndarray) -> bool:
    """As a correlation's Cholesky factor has. One element is near 1 whenever the rest are small."""
    rows = leaf[:, :4]
    return leaf.ndim > 2 and leaf.shape[-1] > 1 and np.allclose(np.hypot.reduce(rows, -1), 1)


def _crowded_edge(leaves: Mapping[str, np.ndarray]) -> Iterator[Problem]:
    """Most chains press against the last few floats of a value's range, as they do beside 1."""
    for name, leaf in leaves.items():
        if leaf.dtype == np.float32 and not _has_unit_rows(leaf):
            block = columns(leaf)[..., :1000]
            for edge in (block.max((0, 1)), block.min((0, 1))):
                with np.errstate(all="ignore"):
                    near = abs(block - edge) <= 16 * np.spacing(abs(edge))
                crowded = (near.mean((0, 1)) > 0.002) & (near.any(1).mean(0) > 0.5) & (edge != 0)
                if (crowded := crowded & (near & (block != edge)).any((0, 1))).any():
                    index = int(crowded.argmax())
                    yield Problem(
                        "precision",
                        f"{near[..., index].mean():.1%} of the draws of "
                        f"{_Elements({name: leaf})[index]} are within rounding of "
                        f"{edge[index]:.7g}, so float32 cannot hold this posterior and estimates "
                        f"may be wrong. Shift or transform the parameter, or {USE_FLOAT64}.",
                    )
                    return


def weight_problems(log_weights: np.ndarray, shape: float, remedy: str) -> list[Problem]:
    """What is wrong with estimates from these weights."""
    count, size = log_weights.size, weights.effective_size(log_weights)
    if weights.is_heavy(log_weights, shape):
        limit = weights.pareto_limit(count)
        message = (
            f"The importance weights have k̂ = {shape:.2f}, above {limit:.2f}, "
            f"so a few draws decide every estimate and its error is understated. {remedy}"
        )
        return [Problem("pareto_k", message)]
    if size < 100:
        message = (
            f"The {count} weighted draws are worth {size:.0f} independent ones, so estimates are "
            f"rough. Take more draws. {remedy}"
        )
        return [Problem("ess", message)]
    return []
