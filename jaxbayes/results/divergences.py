"""Say where the divergent draws lie, and name the scale of a funnel if there is one."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxbayes.core.problems import Problem
from jaxbayes.core.trees import element_name

_DRAWS, _ELEMENTS = 2000, 2000
"""How many are examined. Of a leaf too large for its share, the first elements are."""
_FUNNEL = 0.45
"""The rank correlation between a scale and a spread. Centred eight schools has about 0.8."""


class _Leaf(NamedTuple):
    """Some elements of one leaf, with a row for each draw."""

    name: str
    shape: tuple[int, ...]
    ordinary: np.ndarray
    divergent: np.ndarray

    def element(self, index: int) -> str:
        return element_name(self.name, [int(i) for i in np.unravel_index(index, self.shape)])

    def levels(self) -> np.ndarray:
        """For each element, the share of ordinary draws that lie below a divergent one."""
        pairs = zip(np.sort(self.ordinary.T), self.divergent.T, strict=True)
        below = [np.searchsorted(x, at) + np.searchsorted(x, at, "right") for x, at in pairs]
        return np.mean(below, 1) / (2 * len(self.ordinary))

    def spread(self) -> np.ndarray:
        """At each draw, how far the elements are from their medians, apart from a common shift."""
        deviations = self.ordinary - np.median(self.ordinary, 0)
        if deviations.shape[1] > 2:
            deviations -= np.median(deviations, 1, keepdims=True)
        return np.median(abs(deviations), 1)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Each column's ranks, scaled so that the product of two columns is their correlation."""
    shuffled = np.random.default_rng(0).permutation(len(values))  # Ties must not follow time.
    ranks = np.argsort(np.argsort(values[shuffled], 0), 0) - (len(values) - 1) / 2
    return ranks / np.linalg.norm(ranks[:, 0])


def _funnel(leaves: list[_Leaf]) -> tuple[str, str, str] | None:
    """The scale, the side on which its funnel narrows, and the leaf whose spread it sets.

    A chain that sticks in the neck repeats one draw, whose every element then looks unusual. So
    the scale is known by the spread that follows it, and not by the divergent draws alone.
    """
    spreads, found = _ranks(np.stack([leaf.spread() for leaf in leaves], 1)), []
    for number, leaf in enumerate(leaves):
        correlations = _ranks(leaf.ordinary).T @ spreads
        if leaf.ordinary.shape[1] < 3:  # A skewed value follows its own spread.
            correlations[:, number] = 0
        narrowness = (0.5 - leaf.levels())[:, None] * np.sign(correlations)
        scores = correlations**2 * narrowness * (abs(correlations) > _FUNNEL)
        index, other = np.unravel_index(scores.argmax(), scores.shape)
        side = "small" if correlations[index, other] > 0 else "large"
        found.append((scores.max(), leaf.element(int(index)), side, leaves[other].name))
    return best[1:] if (best := max(found))[0] > 0 else None


def _most_unusual(leaves: list[_Leaf]) -> str:
    """The element whose values set the divergent draws furthest apart from the rest, in words."""
    levels = [leaf.levels() - 0.5 for leaf in leaves]
    leaf, level = max(zip(leaves, levels, strict=True), key=lambda pair: abs(pair[1]).max())
    index, count = int(abs(level).argmax()), len(np.unique(leaf.divergent, axis=0))
    # A mean of uniform levels has this variance, and the bound holds over all elements.
    chance = np.sqrt(2 * np.log(40 * sum(map(len, levels))) / (12 * count))
    if abs(level[index]) < max(0.15, chance):
        return ""
    return f', mostly where "{leaf.element(index)}" is {"small" if level[index] < 0 else "large"}'


def divergences(draws: Mapping[str, np.ndarray], diverging: np.ndarray) -> Problem:
    """The problem of a run in which some draws diverged."""

    def rows(leaf: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        index = tuple(x[:: 1 + len(x) // _DRAWS] for x in np.nonzero(chosen))
        flat = leaf.reshape(*leaf.shape[:2], -1)[..., : max(1, _ELEMENTS // len(draws))]
        return flat[index].astype(float)

    where, remedy = (
        "",
        "Try nuts(target_acceptance=0.95), and declare every constraint in supports.",
    )
    leaves = [
        _Leaf(name, leaf.shape[2:], rows(leaf, ~diverging), rows(leaf, diverging))
        for name, leaf in draws.items()
        if leaf.size and np.count_nonzero(~diverging) >= max(100, diverging.size / 4)
    ]
    with np.errstate(all="ignore"):
        if leaves and (funnel := _funnel(leaves)):
            scale, side, effects = funnel
            where = f', mostly where "{scale}" is {side}'
            remedy = (
                f'It sets the spread of "{effects}", in a funnel that warm-up did not remove. Try '
                f'nuts(target_acceptance=0.95), a prior that keeps "{scale}" from that end, or a '
                f'non-centred form of your own, with "{effects}" as location + scale × z.'
            )
        elif leaves:
            where = _most_unusual(leaves)
    count = f"{np.count_nonzero(diverging)} of {diverging.size} draws diverged"
    return Problem("divergences", f"{count}{where}, so estimates may be biased. {remedy}")
