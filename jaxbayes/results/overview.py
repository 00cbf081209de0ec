"""Which rows a printed fit shows: the small quantities whole, and the worst of the large ones."""

from collections.abc import Mapping

import numpy as np

from jaxbayes.results import diagnostics
from jaxbayes.results.labels import Choice, Quantities
from jaxbayes.results.problems import printable

_ALL = 40  # A fit of up to this many scalars is shown whole.
_SMALL = 20  # In a larger one, a quantity of up to this many may be.
_WORST = 5
_SHORTLIST = 100  # scalars that a rough measure passes on to the exact diagnostics


def _badness(convergence: diagnostics.Convergence) -> np.ndarray:
    """1 at the usual limits, an R-hat of 1.01 or an ESS of 400, and more beyond them."""
    rhat, bulk, tail = convergence
    return np.fmax(100 * (rhat - 1), 400 / np.fmin(bulk, tail))


def _rough_badness(values: np.ndarray) -> np.ndarray:
    """Much the same from the means and spreads of stretches of the chains, with nothing sorted.

    It is NaN for a constant, and infinite where a value is not finite.
    """
    sums, squares = [], []
    for chains in np.array_split(values, min(len(values), 8)):
        for stretch in np.array_split(chains, min(values.shape[1], 8), 1):
            centred = np.subtract(stretch, values[0, 0], dtype=np.result_type(values, np.float32))
            sums.append(centred.mean((0, 1)))
            squares.append(np.einsum("cdk,cdk->k", centred, centred) / centred[..., 0].size)
    means = np.array(sums)
    spreads = np.sqrt(np.maximum(np.array(squares) - means**2, 0))
    badness = (means.var(0) + 0.5 * spreads.var(0)) / (np.mean(squares, 0) - means.mean(0) ** 2)
    return np.where(np.isfinite(means).all(0), badness, np.inf)


def _worst(
    quantities: Quantities,
    names: list[str],
    known: Mapping[str, diagnostics.Convergence],
    superchains: int | None,
) -> list[Choice]:
    def largest(scores: list[np.ndarray], among: list[Choice], count: int) -> list[Choice]:
        joined = np.concatenate(scores)
        chosen = np.zeros(len(joined), bool)
        chosen[np.argsort(-joined, kind="stable")[:count]] = True
        parts = np.split(chosen & ~np.isnan(joined), np.cumsum([len(s) for s in scores])[:-1])
        pairs = zip(among, parts, strict=True)
        return [Choice(choice.name, choice.elements[part]) for choice, part in pairs if part.any()]

    def exact(choice: Choice) -> np.ndarray:
        values = quantities.values(choice)
        badness = _badness(diagnostics.convergence(values, superchains=superchains))
        return np.where(np.isfinite(values).all((0, 1)), badness, np.inf)

    scored = [quantities.whole(name) for name in names if name in known]
    scores = [_badness(known[choice.name]) for choice in scored]
    if rest := [quantities.whole(name) for name in names if name not in known]:
        shortlist = largest([_rough_badness(quantities.values(c)) for c in rest], rest, _SHORTLIST)
        scored, scores = scored + shortlist, scores + [exact(choice) for choice in shortlist]
    return largest(scores, scored, _WORST) if scored else []


def rows_to_show(
    quantities: Quantities,
    known: Mapping[str, diagnostics.Convergence] | None,
    superchains: int | None,
) -> tuple[list[Choice], list[str]]:
    """The rows, and notes on what they leave out.

    `known` has the diagnostics found so far. It is None for weighted draws, which have none.
    """
    sizes, small, room = quantities.sizes, set(), _ALL
    for name in sorted(sizes, key=sizes.__getitem__):
        if sum(sizes.values()) <= _ALL or sizes[name] <= min(room, _SMALL):
            small.add(name)
            room -= sizes[name]
    rows, constants, notes = [], [], []
    for choice in (quantities.whole(name) for name in sizes if name in small):
        values = quantities.values(choice)
        constant = (values == values[:1, :1]).all((0, 1)) & np.isfinite(values[0, 0])
        rows.append(Choice(choice.name, choice.elements[~constant]))
        constants += quantities.names(Choice(choice.name, choice.elements[constant]))
    if large := [name for name in sizes if name not in small]:
        listed = _some([name + f" ({sizes[name]:,} values)" * (sizes[name] > 1) for name in large])
        if known is None:
            rows += [Choice(name, quantities.whole(name).elements[:3]) for name in large[:_WORST]]
            which = "first rows"
        else:
            with np.errstate(all="ignore"):
                rows += _worst(quantities, large, known, superchains)
            which = "rows with the worst R-hat or ESS"
        notes.append(f"Of {listed}, only the {which} are shown. See fit.summary({large[0]!r}).")
    if not any(choice.elements.size for choice in rows):
        return quantities.choose(None), []
    if constants:
        notes.append(f"Constant, and not shown: {_some(constants)}.")
    return rows, notes


def _some(names: list[str]) -> str:
    return printable(", ".join(names[:6])) + f" and {len(names) - 6} more" * (len(names) > 6)
