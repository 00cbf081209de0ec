"""Fitted groups, and what to do with them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxbayes.core import storage
from jaxbayes.core.storage import PathLike
from jaxbayes.models.common import drawing, ids, running
from jaxbayes.models.mmsb.network import as_pairs
from jaxbayes.results.problems import Problem

_VERSION = 1
_CHUNK = 2**22
_PIXELS = 400


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Posterior draws with their labels aligned, and the groups in order of size."""

    nodes: np.ndarray
    """The id of each row of `memberships`, sorted."""
    links: np.ndarray
    """(links, 2): the rows of the observed links."""
    directed: bool
    link: str
    draws: dict[str, np.ndarray]
    """`memberships`, `blocks` and, if degree-corrected, `degrees` and `degree_shape`. They lead
    with (chains, draws). Under the Poisson link these `blocks` are rates."""
    log_likelihood: np.ndarray
    agreement: np.ndarray | None
    """With several chains, each group's mean overlap with its match in the others, from 0 to 1."""
    problems: list[Problem]

    def __repr__(self) -> str:
        groups = self.draws["blocks"].shape[-1]
        return f"mmsb.Fit({len(self.nodes)} nodes, {len(self.links)} links, {groups} groups)"

    @cached_property
    def memberships(self) -> np.ndarray:
        """(nodes, groups): posterior means. Each row sums to 1."""
        means = self._best("memberships").mean(0, dtype=float)
        return means / means.sum(1, keepdims=True)

    @cached_property
    def memberships_std(self) -> np.ndarray:
        draws = self._best("memberships")
        squares = np.zeros_like(self.memberships)
        for draw in draws:
            squares += (draw - self.memberships) ** 2
        return np.sqrt(squares / len(draws))

    @property
    def blocks(self) -> np.ndarray:
        """(groups, groups): the chance of a link from a pure member of one to one of the other.

        If the fit is degree-corrected, it is for nodes whose `degrees` are 1, the prior mean.
        """
        return self._chance(self._best("blocks")).mean(0)

    @property
    def blocks_std(self) -> np.ndarray:
        return self._chance(self._best("blocks")).std(0)

    def link_probability(self, pairs: Any) -> np.ndarray:
        """The posterior mean chance of a link for each pair of ids.

        A node that the fit has not seen is answered from the prior, and a self-link has chance 0.
        """
        return self._moments(pairs)[0]

    def link_probability_std(self, pairs: Any) -> np.ndarray:
        """The posterior standard deviation of that chance."""
        return self._moments(pairs)[1]

    def plot(self) -> Any:
        """A Matplotlib figure of the adjacency matrix sorted by group, beside the memberships."""
        size, groups = self.memberships.shape
        main = self.memberships.argmax(1)
        order = np.lexsort((-self.memberships.max(1), main))
        places = np.argsort(order)[self.links]
        places = places if self.directed else np.concatenate([places, places[:, ::-1]])
        bins, span = min(size, _PIXELS), (0, size)
        image = np.histogram2d(places[:, 0], places[:, 1], bins, (span, span))[0]
        figure, (left, right) = drawing.subplots(
            1, 2, figsize=(9, 7), width_ratios=(4, 1), sharey=True
        )
        top = np.quantile(image[image > 0], 0.9)
        left.imshow(image, "Greys", vmax=top, extent=(0, size, size, 0), aspect="auto")
        for edge in np.cumsum(np.bincount(main))[:-1]:
            left.axhline(edge, color="C3", linewidth=0.5)
            left.axvline(edge, color="C3", linewidth=0.5)
        left.set(title="Links, with nodes sorted by their main group", xlabel="node")
        if size <= 50:
            left.set_yticks(np.arange(size) + 0.5, map(drawing.literal, self.nodes[order]))
        shares = [self.memberships[rows].mean(0) for rows in np.array_split(order, bins)]
        extent = (-0.5, groups - 0.5, size, 0)
        shown = right.imshow(
            shares, "Blues", vmin=0, vmax=1, extent=extent, aspect="auto", interpolation="nearest"
        )
        right.set(title="Memberships", xlabel="group")
        right.locator_params(axis="x", integer=True)
        figure.colorbar(shown, ax=right, aspect=50)
        return figure

    def save(self, path: PathLike) -> None:
        """Write the fit atomically. `jaxbayes.load` reads it."""
        running.save(self, path, "mmsb", _VERSION)

    def _best(self, name: str) -> np.ndarray:
        return self.draws[name][self.log_likelihood.mean(1).argmax()]

    def _chance(self, rates: np.ndarray) -> np.ndarray:
        return -np.expm1(-rates.astype(float)) if self.link == "poisson" else rates.astype(float)

    def _moments(self, pairs: Any) -> tuple[np.ndarray, np.ndarray]:
        pairs = as_pairs(pairs, "pairs")
        rows = ids.look_up(self.nodes, pairs, "pairs")
        # One order for both ways round, so that rounding cannot tell them apart.
        rows = rows if self.directed else np.sort(rows, 1)
        total, squares = np.zeros((2, len(rows)))
        step = max(1, _CHUNK // self.draws["blocks"].shape[-1])
        for first in range(0, len(rows), step):
            part = slice(first, first + step)
            used, places = np.unique(rows[part], return_inverse=True)
            for draw in np.ndindex(self.log_likelihood.shape):
                chance = self._chances(draw, used, places.reshape(-1, 2))
                total[part] += chance
                squares[part] += chance**2
        scale = (pairs[:, 0] != pairs[:, 1]) / self.log_likelihood.size
        return total * scale, np.sqrt(np.maximum(squares * scale - (total * scale) ** 2, 0))

    def _chances(self, draw: tuple[int, ...], used: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        memberships = self.draws["memberships"][draw][used]
        degrees = (
            self.draws["degrees"][draw][used]
            if "degrees" in self.draws
            else np.ones((len(used), 1), "f")
        )
        memberships[used < 0], degrees[used < 0] = 1 / memberships.shape[1], 1
        sent = (memberships * degrees[:, :1]) @ self.draws["blocks"][draw]
        received = memberships * degrees[:, -1:]
        return self._chance(
            np.einsum("nk,nk->n", sent.take(pairs[:, 0], 0), received.take(pairs[:, 1], 0))
        )


def _check_stored(fit: Fit) -> None:
    arrays = [
        (fit.draws["memberships"], "chains draws nodes groups"),
        (fit.draws["blocks"], "chains draws groups groups"),
        *((draws, "chains draws ...") for draws in (*fit.draws.values(), fit.log_likelihood)),
        (fit.links, "links ends"),
    ]
    running.require_ids(fit.nodes, storage.require_axes(arrays)["nodes"], fit.links)


def load(path: PathLike) -> Fit:
    """Read what `Fit.save` wrote."""
    return running.load(Fit, _check_stored, path, "mmsb", _VERSION)
