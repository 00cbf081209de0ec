"""The result of every method that returns draws."""

import functools
import html
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.adaptation.tuning import Tuning
from jaxbayes.core import storage, weights
from jaxbayes.core.trees import PyTree, named_leaves
from jaxbayes.results import diagnostics, export, overview, plots, problems
from jaxbayes.results.labels import Choice, Coords, Dims, Labels, Names, Quantities
from jaxbayes.results.parameters import Parameters, parameters_of
from jaxbayes.results.problems import Problem, columns, printable
from jaxbayes.results.summary import Summary, summarise
from jaxbayes.target import Model
from jaxbayes.target.spheres import unwrapped
from jaxbayes.target.supports import circular, decode, encode, mirror, resolve

_VERSION = 3
_SCREENED = 2**15  # draws in all, from which R-hat is known to about 0.001


class Restart(NamedTuple):
    """At `step`, warm-up moved `chain` to where the chain `source` was.

    A source of −1 is a mode that warm-up's search found.
    """

    step: int
    chain: int
    source: int
    deficit: float
    """By how many nats the log of the mass around `chain` was found to be lower."""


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
        derived: the quantities that `derived=` computed, by name, with the same leading axes.
        dims: the names of the axes of parameters and derived quantities.
        coords: the labels along those axes.
        restarts: each time that warm-up gave up a chain's place for another's.
        reparameterization: what hierarchy warm-up found, in one line; or empty.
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
    derived: dict[str, Any] = field(default_factory=dict)
    dims: dict[str, list[str | None]] = field(default_factory=dict)
    coords: dict[str, np.ndarray] = field(default_factory=dict)
    restarts: list[Restart] = field(default_factory=list)
    reparameterization: str = ""
    _continuation: dict[str, Any] | None = None
    """The chains' final states and the run's settings, for `jaxbayes.extend`."""
    _aliases: dict[str, str] = field(default_factory=dict)
    """For each parameter in `draws` that was computed from another entry, that entry's name."""

    def __post_init__(self) -> None:
        if self.dims or self.coords:
            leaves = named_leaves(self.draws) | named_leaves(self.derived)
            shapes = {name: np.shape(leaf)[2:] for name, leaf in leaves.items()}
            self.dims, self.coords = Labels.of(shapes, None, None, self)

    def _unwrapped(self) -> PyTree:
        """The draws as summaries read them: angles lie within π of their circular mean."""
        if circular not in jax.tree.leaves(self.supports):
            return self.draws
        kinds = mirror(self.draws, self.supports)
        return jax.tree.map(lambda x, s: unwrapped(x) if s == circular else x, self.draws, kinds)

    @functools.cached_property
    def _convergence(self) -> diagnostics.Convergence:
        leaves = [columns(np.asarray(leaf)) for leaf in jax.tree.leaves(self._unwrapped())]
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
            spaced = jax.tree.map(lambda leaf: leaf[:, ::apart], self._unwrapped())
            found = Fit(spaced, superchains=self.superchains)._convergence
            if (found.rhat < 1.005).all() and (np.minimum(*found[1:]) > 1000).all():
                return found
        return self._convergence

    def _known_convergence(self) -> dict[str, diagnostics.Convergence]:
        """That of each leaf of the draws, if it has been computed."""
        if "_convergence" not in vars(self):
            return {}
        leaves = named_leaves(self.draws)
        edges = np.cumsum([np.size(leaf[0, 0]) for leaf in leaves.values()])[:-1]
        parts = zip(*(np.split(column, edges) for column in self._convergence), strict=True)
        return {n: diagnostics.Convergence(*part) for n, part in zip(leaves, parts, strict=True)}

    def _quantities(self, *, aliases: bool = True) -> Quantities:
        leaves = named_leaves(self._unwrapped()) | named_leaves(self.derived)
        leaves = {n: x for n, x in leaves.items() if aliases or n not in self._aliases.values()}
        return Quantities(leaves, Labels(self.dims, self.coords))

    def _sampled(self, tree: PyTree) -> PyTree:
        """The draws or the supports, without the parameters that their aliases stand for."""
        return {n: x for n, x in tree.items() if n not in self._aliases} if self._aliases else tree

    def _parameters(self) -> Parameters:
        draws, supports = self._sampled(self.draws), self._sampled(self.supports)
        return parameters_of(draws, supports, self._continuation)

    def _relabelled(self, found: Iterable[Problem]) -> list[Problem]:
        relabel = self._quantities().relabel
        return [Problem(problem.kind, relabel(problem)) for problem in found]

    def summary(self, names: Names = None, interval: float = 0.9) -> Summary:
        """Each scalar's mean, sd and quantiles, with its Monte Carlo error, ESS and R-hat.

        Args:
            names: parameters, derived quantities or elements, as in `["mu", "a[Aitkin]"]`.
            interval: the mass of the central interval. At 0.9 its ends are `q5` and `q95`.
        """
        if not isinstance(interval, float | np.floating) or not 0 < interval < 1:
            raise ValueError(f"interval must be between 0 and 1, such as 0.9, not {interval!r}.")
        if names is None and self.log_weights is None:
            _ = self._convergence  # All of it is needed, so keep it for the next time.
        return self._summary(self._quantities().choose(names), float(interval))

    def _summary(self, chosen: list[Choice], interval: float = 0.9) -> Summary:
        quantities, known = self._quantities(), self._known_convergence()
        names = [name for choice in chosen for name in quantities.names(choice)]
        values = [quantities.values(choice) for choice in chosen]
        if self.log_weights is not None:
            shares = weights.normalise(self.log_weights).reshape(np.shape(self.log_weights))
            return summarise(names, values, None, shares, interval)
        parts = [
            [column[index] for column in known[name]]
            if name in known
            else diagnostics.convergence(part, superchains=self.superchains)
            for (name, index), part in zip(chosen, values, strict=True)
        ]
        convergence = diagnostics.Convergence(*map(np.concatenate, zip(*parts, strict=True)))
        return summarise(names, values, convergence, None, interval, self.superchains)

    def tuning(self, part: int = 0) -> dict[str, Any]:
        """The tuned `step_size` and `inverse_mass`, as in `nuts(**fit.tuning(), adapt=False)`.

        `inverse_mass` is in unconstrained coordinates: a matrix, or a vector where it is diagonal.
        Beyond 256 parameters it may be an object that only a kernel reads. In a combination, `part`
        counts the kernels that have a step size, from the left.
        """
        if self.reparameterization:
            raise ValueError(
                "This fit was tuned in coordinates that warm-up chose, which no kernel's options "
                "can hold. Continue it with extend, or sample with reparameterize=False."
            )
        tunings = (self._continuation or {}).get("tunings", [])
        if not -len(tunings) <= part < len(tunings):
            raise ValueError(
                f"This fit by {self.method} holds {len(tunings)} tunings, and no part {part}. "
                "They come from sample; a file of the first release gets them from extend."
            )
        return Tuning.options(tunings[part])

    def _overview(self) -> tuple[list[str], Summary, list[str]]:
        """The lines above the printed table, the table, and the notes below it."""
        chains, draws = jax.tree.leaves(self.draws)[0].shape[:2]
        title = [f"Fit by {self.method}: {chains} × {draws} draws", self.reparameterization]
        known = self._known_convergence() if self.log_weights is None else None
        rows, notes = overview.rows_to_show(
            self._quantities(aliases=False), known, self.superchains
        )
        return [printable(line) for line in title if line], self._summary(rows), notes

    def __repr__(self) -> str:
        title, table, notes = self._overview()
        return "\n".join([*title, repr(table), *notes, *(f"! {p}" for p in self.problems)])

    def _repr_html_(self) -> str:
        def tagged(tag: str, lines: Iterable[str]) -> str:
            return "".join(f"<{tag}>{html.escape(line)}</{tag}>" for line in lines)

        title, table, notes = self._overview()
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{tagged("p", title)}{table._repr_html_()}'
            f"{tagged('p', notes)}<ul>{tagged('li', self.problems)}</ul></div>"
        )

    def to_arviz(
        self,
        *,
        model: Model | None = None,
        data: PyTree = None,
        observed: str | None = None,
        posterior_predictive: PyTree = None,
        prior_predictive: PyTree = None,
        dims: Dims | None = None,
        coords: Coords | None = None,
    ) -> Any:
        """An `InferenceData` (ArviZ 0.x) or a `DataTree` (1.x), with ArviZ's names for statistics.

        Its posterior holds the derived quantities too. ArviZ knows no weights, so weighted draws
        are resampled. A "/" in a name becomes ".", since xarray and netCDF read it as a path.

        Args:
            model: the `Model` that made the fit, for the `log_likelihood` that `az.loo` needs.
            data: the data that made the fit, for `observed_data`.
            observed: which array of `data` is the response. By default it is the one that the
                predictive draws name, or "y", or the only one of the likelihood's shape.
            posterior_predictive: replicas from `simulate`: of the response, or a dict by name.
            prior_predictive: likewise, from the prior.
            dims: the axes of the arrays in `data`, as in `{"y": ["house"]}`.
            coords: the labels along them.
        """
        replicas = {
            "posterior_predictive": posterior_predictive,
            "prior_predictive": prior_predictive,
        }
        return export.to_arviz(self, model, data, observed, replicas, dims, coords)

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
        stored["restarts"] = [np.array(restart, float).tolist() for restart in self.restarts]
        stored["supports"] = [encode(s) for s in resolve(self.draws, self.supports)]
        storage.write(path, "fit", _VERSION, stored)


def diagnosed(
    fit: Fit, found: Iterable[Problem] = (), *, sampled: bool = True, momenta: int | None = None
) -> Fit:
    """Give the fit of some Markov chains its problems, after those already `found`, and warn."""
    leaves = named_leaves(fit.draws)
    for name, dtype in (("diverging", bool), ("gradients", np.int32)):
        fit.stats.setdefault(name, np.zeros(next(iter(leaves.values())).shape[:2], dtype))
    fit.problems = fit._relabelled(
        [
            *found,
            *problems.kernel_problems(leaves, fit.stats, momenta),
            *problems.draw_problems(
                leaves, fit._screened(), sampled=sampled, nested=fit.superchains or 0
            ),
        ]
    )
    problems.warn(fit.problems)
    return fit


def load(path: storage.PathLike, *, like: PyTree = None) -> Fit:
    """Read a fit. A file names no class, so `like=init` restores the user's own containers."""
    _, stored = storage.read(path, "fit", _VERSION)
    with storage.interpreting(path):
        leaves, supports = named_leaves(stored["draws"]), list(map(decode, stored["supports"]))
        stored["supports"] = jax.tree.unflatten(jax.tree.structure(stored["draws"]), supports)
        stored["problems"] = [Problem(*problem) for problem in stored["problems"]]
        restarts = stored.pop("restarts", [])
        fit = Fit(
            **stored, restarts=[Restart(int(a), int(b), int(c), d) for a, b, c, d in restarts]
        )
        arrays = jax.tree.leaves([fit.draws, fit.derived, fit.log_weights])
        chains = storage.require_axes((array, "chains draws ...") for array in arrays)["chains"]
        if fit.superchains is not None and (fit.superchains < 1 or chains % fit.superchains):
            raise ValueError("its superchains do not divide its chains")
    if like is not None:
        if list(named_leaves(like)) != list(leaves):
            raise ValueError(f"like has {list(named_leaves(like))}, but {path} has {list(leaves)}.")
        fit.draws = jax.tree.unflatten(jax.tree.structure(like), leaves.values())
        fit.supports = jax.tree.unflatten(jax.tree.structure(like), supports)
    return fit
