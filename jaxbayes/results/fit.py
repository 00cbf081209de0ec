"""The result of every method that returns draws."""

import functools
import html
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxbayes.adaptation.tuning import Tuning
from jaxbayes.core import storage, weights
from jaxbayes.core.extras import require
from jaxbayes.core.trees import PyTree, named_leaves
from jaxbayes.results import diagnostics, plots, problems
from jaxbayes.results.problems import Problem, columns
from jaxbayes.results.summary import Summary, summarise
from jaxbayes.target.supports import decode, encode, resolve

_VERSION = 2
_SCREENED = 2**15  # draws in all, from which R-hat is known to about 0.001
_ARVIZ_NAMES = {
    "acceptance": "acceptance_rate",
    "depth": "tree_depth",
    "gradients": "n_steps",
    "logdensity": "lp",
    "reached_max_depth": "reached_max_treedepth",
}

Names = str | Sequence[str] | None


@dataclass(eq=False, repr=False)
class Fit:
    """Draws from a posterior, and what is known about their quality.

    Attributes:
        draws: the pytree of `init`; each leaf is a NumPy array with leading axes (chains, draws).
        stats: what the kernel reported for each draw, with the same leading axes.
        problems: what a careful analyst would object to. Empty when the run is sound.
        supports: the supports that the draws were made under.
        log_weights: unnormalised, of shape (chains, draws), if the draws are weighted.
        method: what made the draws.
        estimates: numbers that the method gives beside the draws, such as `log_evidence`.
        warmup: the length of each chain's warm-up, in steps.
        warmup_gradients: the gradients that warm-up took, all chains together.
        superchains: in a many-chain run, how many groups of chains each shared a start.
    """

    draws: PyTree
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    supports: PyTree = None
    log_weights: np.ndarray | None = None
    method: str = "nuts"
    estimates: dict[str, float] = field(default_factory=dict)
    warmup: int = 0
    warmup_gradients: int = 0
    superchains: int | None = None
    _continuation: dict[str, Any] | None = None
    """The chains' final states and the run's settings, for `jaxbayes.extend`."""

    @functools.cached_property
    def _convergence(self) -> diagnostics.Convergence:
        leaves = [columns(np.asarray(leaf)) for leaf in jax.tree.leaves(self.draws)]
        if sum(leaf.size for leaf in leaves) < 2**24:  # Joined, small leaves share the work.
            leaves = [np.concatenate(leaves, -1)]
        parts = [diagnostics.convergence(leaf, superchains=self.superchains) for leaf in leaves]
        return diagnostics.Convergence(*map(np.concatenate, zip(*parts, strict=True)))

    def _screened(self) -> diagnostics.Convergence:
        """Diagnostics that are good enough to find problems by.

        Ranking millions of draws takes longer than an accelerator takes to make them. So evenly
        spaced draws of every chain go first, and only if those leave a doubt are all examined.
        """
        chains, draws = jax.tree.leaves(self.draws)[0].shape[:2]
        apart = min(chains * draws // _SCREENED, draws // 16)
        if apart > 1 and "_convergence" not in vars(self):
            spaced = jax.tree.map(lambda leaf: leaf[:, ::apart], self.draws)
            found = Fit(spaced, superchains=self.superchains)._convergence
            if (found.rhat < 1.005).all() and (np.minimum(*found[1:]) > 1000).all():
                return found
        return self._convergence

    def summary(self) -> Summary:
        """Each scalar's mean, sd and quantiles, with its Monte Carlo error, ESS and R-hat."""
        leaves = named_leaves(jax.tree.map(np.asarray, self.draws))
        if self.log_weights is None:
            return summarise(leaves, self._convergence, None)
        shares = weights.normalise(self.log_weights).reshape(np.shape(self.log_weights))
        return summarise(leaves, None, shares)

    def tuning(self, part: int = 0) -> dict[str, Any]:
        """The tuned `step_size` and `inverse_mass`, as in `nuts(**fit.tuning(), adapt=False)`.

        `inverse_mass` is in unconstrained coordinates: a matrix, or a vector where it is diagonal.
        Beyond 256 parameters it may be an object that only a kernel reads. In a combination, `part`
        counts the kernels that have a step size, from the left.
        """
        tunings = (self._continuation or {}).get("tunings", [])
        if not -len(tunings) <= part < len(tunings):
            raise ValueError(
                f"This fit by {self.method} holds {len(tunings)} tunings, and no part {part}. "
                "They come from sample; a file of the first release gets them from extend."
            )
        return Tuning.options(tunings[part])

    def _title(self) -> str:
        chains, draws = jax.tree.leaves(self.draws)[0].shape[:2]
        return f"Fit by {self.method}: {chains} × {draws} draws"

    def __repr__(self) -> str:
        return "\n".join([self._title(), repr(self.summary()), *(f"! {p}" for p in self.problems)])

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{html.escape(problem)}</li>" for problem in self.problems)
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(self._title())}</p>'
            f"{self.summary()._repr_html_()}<ul>{items}</ul></div>"
        )

    def to_arviz(self) -> Any:
        """An `InferenceData` (ArviZ 0.x) or a `DataTree` (1.x), with ArviZ's names for statistics.

        ArviZ knows no weights, so weighted draws are resampled. A "/" in a name becomes ".",
        since xarray and netCDF read it as a path.
        """
        arviz = require("arviz", extra="arviz")
        groups = {
            "posterior": named_leaves(self.draws),
            "sample_stats": {_ARVIZ_NAMES.get(name, name): s for name, s in self.stats.items()},
        }
        if clash := {"chain", "draw"} & set(groups["posterior"]):
            raise ValueError(f'ArviZ keeps the name "{clash.pop()}" for an axis. Rename it.')
        if self.log_weights is not None:
            generator, count = np.random.default_rng(0), self.log_weights.size
            chosen = weights.systematic(generator, self.log_weights, count)
            groups = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[None, chosen], groups)
        groups = {name: _without_slashes(group) for name, group in groups.items() if group}
        with warnings.catch_warnings():
            # ArviZ suspects swapped axes when there are more chains than draws.
            warnings.filterwarnings("ignore", "More chains|Found chain dimension", UserWarning)
            if int(arviz.__version__.split(".")[0]) >= 1:
                return arviz.from_dict(groups, sample_dims=["chain", "draw"])
            return arviz.from_dict(**groups)

    def plot_trace(self, names: Names = None) -> Any:
        """A Matplotlib figure of each chain's path."""
        return plots.trace(self, names)

    def plot_rank(self, names: Names = None) -> Any:
        """A Matplotlib figure of each chain's ranks among all draws, flat when chains agree."""
        return plots.rank(self, names)

    def plot_pairs(self, names: Names = None) -> Any:
        """A Matplotlib figure of pairs of parameters, with divergent draws marked."""
        return plots.pairs(self, names)

    def plot_forest(self, names: Names = None) -> Any:
        """A Matplotlib figure of medians and intervals."""
        return plots.forest(self, names)

    def save(self, path: storage.PathLike) -> None:
        """Write the fit to one file, atomically. `jaxbayes.load` reads it."""
        stored = {name: getattr(self, name) for name in Fit.__dataclass_fields__}
        stored["problems"] = [[problem.kind, str(problem)] for problem in self.problems]
        stored["supports"] = [encode(s) for s in resolve(self.draws, self.supports)]
        storage.write(path, "fit", _VERSION, stored)


def diagnosed(fit: Fit, found: Iterable[Problem] = (), *, sampled: bool = True) -> Fit:
    """Give the fit of some Markov chains its problems, after those already `found`, and warn."""
    leaves = named_leaves(fit.draws)
    for name, dtype in (("diverging", bool), ("gradients", np.int32)):
        fit.stats.setdefault(name, np.zeros(next(iter(leaves.values())).shape[:2], dtype))
    nested = fit.superchains is not None
    fit.problems = [
        *found,
        *problems.kernel_problems(leaves, fit.stats),
        *problems.draw_problems(leaves, fit._screened(), sampled=sampled, nested=nested),
    ]
    problems.warn(fit.problems)
    return fit


def _without_slashes(group: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    renamed = {}
    for name, values in group.items():
        plain = name.replace("/", ".")
        while plain != name and (plain in group or plain in renamed):
            plain += "'"
        renamed[plain] = values
    return renamed


def load(path: storage.PathLike, *, like: PyTree = None) -> Fit:
    """Read a fit. A file names no class, so `like=init` restores the user's own containers."""
    _, stored = storage.read(path, "fit", _VERSION)
    with storage.interpreting(path):
        leaves, supports = named_leaves(stored["draws"]), list(map(decode, stored["supports"]))
        stored["supports"] = jax.tree.unflatten(jax.tree.structure(stored["draws"]), supports)
        stored["problems"] = [Problem(*problem) for problem in stored["problems"]]
        fit = Fit(**stored)
        arrays = jax.tree.leaves([fit.draws, fit.log_weights])
        chains = storage.require_axes((array, "chains draws ...") for array in arrays)["chains"]
        if fit.superchains is not None and (fit.superchains < 1 or chains % fit.superchains):
            raise ValueError("its superchains do not divide its chains")
    if like is not None:
        if list(named_leaves(like)) != list(leaves):
            raise ValueError(f"like has {list(named_leaves(like))}, but {path} has {list(leaves)}.")
        fit.draws = jax.tree.unflatten(jax.tree.structure(like), leaves.values())
        fit.supports = jax.tree.unflatten(jax.tree.structure(like), supports)
    return fit
