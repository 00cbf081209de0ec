"""Pictures of a fit. Each function returns a Matplotlib figure, made through pyplot."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from jaxbayes.core import weights
from jaxbayes.core.extras import require
from jaxbayes.core.trees import Array, named_leaves
from jaxbayes.results.labels import Choice, Names, Quantities
from jaxbayes.results.problems import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CHAINS = 8
_MOST_POINTS = 4000
_DIVERGENT = {"color": "tab:red", "zorder": 3, "label": "divergent"}


class Draws(Protocol):
    """What the plots read of a fit."""

    draws: Any
    stats: dict[str, np.ndarray]
    log_weights: np.ndarray | None

    def _quantities(self, *, aliases: bool = True) -> Quantities: ...


def _figure(rows: int, columns: int, size: tuple[float, float], **options: Any) -> tuple[Any, Any]:
    pyplot = require("matplotlib.pyplot", extra="plot")
    return pyplot.subplots(
        rows, columns, figsize=size, squeeze=False, layout="constrained", **options
    )


def _text(name: str) -> dict[str, Any]:
    """Options for a label that stays the user's text, dollar signs and all."""
    shown = printable(name)
    return {
        "text": shown if len(shown) <= 40 else f"{shown[:24]}…{shown[-15:]}",
        "parse_math": False,
    }


def _select(fit: Draws, names: Names, most: int) -> tuple[dict[str, np.ndarray], str]:
    """The (chains, draws) values of each chosen scalar, and a note on any that are left out."""
    quantities = fit._quantities(aliases=names is not None)
    chosen = quantities.choose(names)
    # A user who names parameters may want more of them than a default should draw.
    limit = most if names is None else max(3 * most, len(chosen))
    cut = sum(len(choice.elements) for choice in chosen) > limit
    if cut and names is None:
        chosen.sort(key=lambda choice: len(choice.elements))
    scalars: dict[str, np.ndarray] = {}
    for name, index in chosen:
        choice = Choice(name, index[: limit - len(scalars)])
        columns = np.moveaxis(quantities.values(choice), -1, 0)
        for label, column in zip(quantities.names(choice), columns, strict=True):
            scalars[label + "'" * (label in scalars)] = column.astype(float)
    return scalars, f"The first {limit} values; choose others by name" * cut


def _equally_weighted(fit: Draws) -> np.ndarray:
    """Indices into the flattened draws, each as often as its weight asks."""
    chains, draws = next(iter(named_leaves(fit.draws).values())).shape[:2]
    if fit.log_weights is None:
        return np.arange(chains * draws)
    return np.sort(weights.systematic(np.random.default_rng(0), fit.log_weights, chains * draws))


def _diverging(fit: Draws) -> np.ndarray:
    """Indices into the flattened draws."""
    return np.flatnonzero(fit.stats.get("diverging", False))


def _bins(values: np.ndarray) -> np.ndarray:
    """Edges that leave out the furthest tails, and that centre on whole numbers if all are."""
    values = values[np.isfinite(values)]
    low, high = np.quantile(values, [0.001, 0.999], method="nearest") if values.size else (0, 0)
    if (values == np.round(values)).all() and high - low <= 60 and abs(high) < 1e9:
        return np.arange(low - 0.5, high + 1)
    pad = 0 if high - low > 1e-9 * abs(high) else 1e-3 * abs(high)
    return np.linspace(low - pad, high + pad, 31)


def _histogram(axes: Any, values: np.ndarray, bins: np.ndarray, **style: Any) -> None:
    counts, _ = np.histogram(values[np.isfinite(values)], bins)
    axes.stairs(counts / max(1, values.size), bins, **style)
    axes.set_yticks([])


def _finish(figure: "Figure", *notes: str) -> "Figure":
    if title := ". ".join(filter(None, notes)):
        figure.suptitle(title, fontsize="medium")
    return figure


def _chains_note(chains: int) -> str:
    return f"The first {_MOST_CHAINS} of {chains} chains" * (chains > _MOST_CHAINS)


def trace(fit: Draws, names: Names = None) -> "Figure":
    """Each chain's histogram and path, with divergent draws marked below the path."""
    scalars, note = _select(fit, names, 10)
    figure, grid = _figure(len(scalars), 2, (9, 0.6 + 1.3 * len(scalars)), width_ratios=[1, 3])
    chains, draws = next(iter(scalars.values())).shape
    index, diverging = _equally_weighted(fit), _diverging(fit) % draws
    for (name, values), (left, right) in zip(scalars.items(), grid, strict=True):
        pooled = values.ravel()[index]
        bins = _bins(pooled)
        for chain in range(min(chains, _MOST_CHAINS)):
            _histogram(left, pooled[index // draws == chain], bins, color=_colour(chain))
            right.plot(values[chain], linewidth=0.5, alpha=0.7, color=_colour(chain))
        if diverging.size:
            below = {"transform": right.get_xaxis_transform()}
            right.plot(diverging, np.full(diverging.size, 0.03), "|", **below, **_DIVERGENT)
        left.yaxis.label.set(**_text(name))
        right.margins(x=0)
    grid[-1, 1].set_xlabel("draw")
    if diverging.size:
        grid[0, 1].legend(loc="upper right", fontsize="small")
    weighted = "Histograms are weighted, and paths are not" * (fit.log_weights is not None)
    return _finish(figure, note, _chains_note(chains), weighted)


def _colour(chain: int) -> str:
    """Red is kept for divergences."""
    return f"C{chain + (chain >= 3)}"


def rank(fit: Draws, names: Names = None) -> "Figure":
    """A histogram of each chain's ranks among all draws, which is flat when the chains agree."""
    scalars, note = _select(fit, names, 12)
    chains, draws = next(iter(scalars.values())).shape
    shown, columns = min(chains, _MOST_CHAINS), min(3, len(scalars))
    rows = math.ceil(len(scalars) / columns)
    figure, grid = _figure(rows, columns, (1 + 3 * columns, 0.6 + rows * (0.8 + 0.3 * shown)))
    bins = np.linspace(0, 1, min(20, max(2, draws // 5)) + 1)
    for (name, values), axes in zip(scalars.items(), grid.flat, strict=False):
        # Ties are broken at random, or a discrete parameter would look as if it had not mixed.
        order = np.lexsort([np.random.default_rng(0).random(values.size), values.ravel()])
        ranks = ((np.argsort(order) + 0.5) / values.size).reshape(values.shape)
        heights = np.array([np.histogram(row, bins)[0] for row in ranks[:shown]])
        unit = 0.9 / heights.max()
        for chain, counts in enumerate(heights):
            axes.stairs(
                chain + unit * counts, bins, baseline=chain, fill=True, color=_colour(chain)
            )
            axes.axhline(
                chain + unit * draws / len(counts), color="k", linestyle="--", linewidth=0.6
            )
        axes.set(yticks=np.arange(shown) + 0.4, yticklabels=range(shown), xlim=(0, 1))
        axes.title.set(**_text(name), fontsize="medium")
    for axes in grid.flat[len(scalars) :]:
        axes.remove()
    figure.supxlabel("rank among all draws", fontsize="medium")
    figure.supylabel("chain", fontsize="medium")
    return _finish(figure, note, _chains_note(chains))


def pairs(fit: Draws, names: Names = None) -> "Figure":
    """Each pair of parameters against each other, with divergent draws in red."""
    scalars, note = _select(fit, names, 5)
    size, labels = len(scalars), list(scalars)
    figure, grid = _figure(size, size, (1.5 + 1.6 * size, 1.5 + 1.6 * size), sharex="col")
    values = [column.ravel() for column in scalars.values()]
    index, diverging = _equally_weighted(fit), _diverging(fit)
    thinned = index[:: math.ceil(len(index) / _MOST_POINTS)]
    for (row, column), axes in np.ndenumerate(grid):
        x, y = values[column], values[row]
        if column > row:
            axes.remove()
            continue
        if column == row:
            _histogram(axes, x[index], _bins(x[index]), fill=True, alpha=0.7)
        else:
            axes.plot(x[thinned], y[thinned], ".", markersize=2, alpha=0.25, rasterized=True)
            if diverging.size:
                axes.plot(x[diverging], y[diverging], ".", markersize=4, **_DIVERGENT)
            axes.tick_params(labelleft=column == 0)
        if row == size - 1:
            axes.xaxis.label.set(**_text(labels[column]))
        if column == 0:
            axes.yaxis.label.set(**_text(labels[row]))
    if diverging.size and size > 1:
        figure.legend(*grid[1, 0].get_legend_handles_labels(), loc="upper right")
    return _finish(figure, note)


def forest(fit: Draws, names: Names = None) -> "Figure":
    """Each parameter's median, with its central 50% and 90% intervals."""
    scalars, note = _select(fit, names, 50)
    figure, [[axes]] = _figure(1, 1, (7, 1.2 + 0.25 * len(scalars)))
    index, rows = _equally_weighted(fit), np.arange(len(scalars))
    values = np.stack([column.ravel()[index] for column in scalars.values()], 1)
    low, lower, median, upper, high = np.quantile(
        values, [0.05, 0.25, 0.5, 0.75, 0.95], 0, method="inverted_cdf"
    )
    axes.hlines(rows, low, high, linewidth=1.2)
    axes.hlines(rows, lower, upper, linewidth=4)
    axes.plot(median, rows, "o", markerfacecolor="white", markersize=5)
    axes.set_yticks(rows, [_text(name)["text"] for name in scalars], parse_math=False)
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel="median, with 50% and 90% intervals")
    axes.grid(axis="x", alpha=0.3)
    return _finish(figure, note)


def plot_predictive(
    observed: Array, replicated: Array, *, statistic: Callable[[np.ndarray], float] | None = None
) -> "Figure":
    """A predictive check: the data against replicas of it, such as `simulate` makes.

    On the left are their distributions. On the right is `statistic` (by default the sd) of each
    replica, with the share of replicas at or above the observed value: near 0 or 1 is a misfit.
    `replicated` has the shape of `observed` after any leading axes.
    """
    observed, replicated = np.asarray(observed, float), np.asarray(replicated)
    leading = replicated.ndim - observed.ndim
    if leading < 1 or replicated.shape[leading:] != observed.shape or not replicated.size:
        raise ValueError(
            f"observed has shape {observed.shape}, so replicated must have leading axes and then "
            f"that shape, but it has {replicated.shape}."
        )
    if not (np.isfinite(observed).all() and np.isfinite(replicated).all()):
        raise ValueError("observed and replicated must be finite. Drop the missing values.")
    replicated = replicated.reshape(-1, *observed.shape)
    figure, [[left, right]] = _figure(1, 2, (9, 3.4))
    levels = np.linspace(0, 1, min(observed.size, 500) + 1)

    def cumulative(values: np.ndarray, **style: Any) -> None:
        steps = np.quantile(values.astype(float), levels, method="inverted_cdf")
        left.step(steps, levels, where="post", **style)

    for number, replica in enumerate(replicated[:: math.ceil(len(replicated) / 60)]):
        cumulative(
            replica, color="C0", alpha=0.25, linewidth=0.8, label=None if number else "replicas"
        )
    cumulative(observed, color="k", label="observed")
    left.set(xlabel="value", ylabel="cumulative share")
    left.legend(loc="lower right")

    measure: Any = statistic or np.std
    values, seen = np.array([measure(r) for r in replicated], float), float(measure(observed))
    _histogram(right, values, _bins(values), fill=True, alpha=0.6)
    right.axvline(seen, color="k")
    name = getattr(measure, "__name__", "<lambda>")
    right.xaxis.label.set(**_text("statistic" if name == "<lambda>" else name))
    right.set_title(f"{np.mean(values >= seen):.1%} of replicas ≥ the observed", fontsize="medium")
    return figure
