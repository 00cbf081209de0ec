"""What a careful analyst would object to in a run, each with its count and its remedy."""

from collections.abc import Iterator, Mapping

import numpy as np

from jaxbayes.core import weights
from jaxbayes.core.problems import Problem, SamplingWarning, warn
from jaxbayes.core.trees import element_name, printable
from jaxbayes.results import diagnostics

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
    nested: bool,
) -> Iterator[Problem]:
    """Problems that show in the draws. `sampled` is false for quantities derived by `keep`."""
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
    # Among thousands of parameters some R-hat passes 1.01 by chance. The excess is about
    # chi-squared over twice the ESS, so the limit grows with the log of their number.
    limit = 1.01 + 0.01 * max(0.0, np.log10(len(rhat) / 100))
    if (rhat > limit).any():
        yield Problem(
            "rhat",
            f"{'Nested R-hat' if nested else 'R-hat'} is above {limit:.3g} for "
            f"{(rhat > limit).sum()} of {len(rhat)} values, at worst {np.nanmax(rhat):.3f} for "
            f"{names[np.nanargmax(rhat)]}, so the chains disagree. Run longer; if it stays, look "
            "for several modes or an improper posterior.",
        )
    for kind, ess, harmed in (("bulk", bulk, "means"), ("tail", tail, "intervals")):
        if (ess < 400).any():
            yield Problem(
                f"ess_{kind}",
                f"The {kind} ESS is below 400 for {(ess < 400).sum()} of {len(ess)} values, at "
                f"worst {np.nanmin(ess):.0f} for {names[np.nanargmin(ess)]}, so {harmed} are "
                f"unreliable. Take more than {chains} × {length} draws, or reparameterise.",
            )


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
    leaves: Mapping[str, np.ndarray], stats: Mapping[str, np.ndarray]
) -> Iterator[Problem]:
    """Problems that the kernels report. A block's statistic is named like `beta.diverging`."""
    diverging = stats.get("diverging")
    if diverging is not None and diverging.any():
        yield Problem(
            "divergences",
            f"{np.count_nonzero(diverging)} of {diverging.size} draws diverged"
            f"{_where_divergent(leaves, diverging > 0)}, so estimates may be biased. "
            "Try nuts(target_acceptance=0.95), or a non-centred form of the model, and declare "
            "every constraint in supports.",
        )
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
                'terms, or call jax.config.update("jax_enable_x64", True) first.',
            )
    energies = [value for name, value in stats.items() if name.split(".")[-1] == "energy"]
    fractions = [diagnostics.bfmi(energy) for energy in energies if energy.shape[1:] >= (100,)]
    if fractions and (low := (fraction := np.fmin.reduce(fractions)) < 0.3).any():
        yield Problem(
            "bfmi",
            f"E-BFMI is below 0.3 in {low.sum()} of {len(low)} chains, at worst "
            f"{np.nanmin(fraction):.2f}, so the tails may be unexplored. Try a non-centred "
            "form of the model, or priors with lighter tails.",
        )


def _where_divergent(leaves: Mapping[str, np.ndarray], diverging: np.ndarray) -> str:
    """Name the element whose values set the divergent draws furthest apart from the rest."""
    if not 5 <= diverging.sum() <= diverging.size / 2:
        return ""
    shares, others = [], np.nonzero(~diverging)
    others = tuple(index[:: 1 + len(index) // 10_000] for index in others)  # enough for a median
    divergent = np.nonzero(diverging)
    with np.errstate(all="ignore"):
        for leaf in leaves.values():
            for block in diagnostics.blocks(columns(leaf)):
                shares.append((block[divergent] < np.median(block[others], 0)).mean(0))
    below = np.concatenate(shares)
    index = np.argmax(abs(below - 0.5))
    # Hoeffding's bound, over all elements, says how far chance alone could move a share.
    chance = np.sqrt(np.log(20 * len(below)) / (2 * diverging.sum()))
    if abs(below[index] - 0.5) < max(0.25, chance):
        return ""
    side = "small" if below[index] > 0.5 else "large"
    return f", mostly where {_Elements(leaves)[index]} is {side}"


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
