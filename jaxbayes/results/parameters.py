"""Tell a fit's parameters from whatever else `keep` stored, and check them against a model."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core.compile import trace
from jaxbayes.core.trees import Array, PyTree, named_leaves
from jaxbayes.results.problems import printable
from jaxbayes.target.supports import decode


class Parameters(NamedTuple):
    """The draws of a fit's parameters, in the structure of `init`."""

    draws: PyTree
    supports: PyTree
    missing: list[str]
    """Those that `keep` dropped or changed. If there are any, `draws` is None."""

    def require(self, caller: str) -> "Parameters":
        if self.missing:
            names = printable(", ".join(f'"{name}"' for name in self.missing[:10]))
            raise ValueError(
                f"{caller} needs the draws of every parameter, but keep= dropped or changed "
                f"{names}. Sample without keep, and pass further quantities as derived=."
            )
        return self


def passed_through(keep: Callable[[PyTree], PyTree] | None, position: PyTree) -> dict[str, str]:
    """For each parameter that `keep` returns as it is, the name that it has there."""
    if keep is None:
        return {name: name for name in named_leaves(position)}
    traced = trace(keep, position)
    jaxpr = traced.computation.jaxpr
    inputs = map(id, jaxpr.invars[len(traced.constants) :])
    source = dict(zip(inputs, named_leaves(position), strict=True))
    for equation in jaxpr.eqns:
        if equation.primitive.name == "copy" and id(equation.invars[0]) in source:
            source[id(equation.outvars[0])] = source[id(equation.invars[0])]
    outputs = zip(named_leaves(traced.results), map(id, jaxpr.outvars), strict=True)
    found: dict[str, str] = {}
    for name, variable in outputs:
        if variable in source and (source[variable] == name or source[variable] not in found):
            found[source[variable]] = name
    return found


def _inferred(kept: dict[str, np.ndarray], run: Mapping[str, Any]) -> dict[str, str]:
    """`passed_through` for a file from before it was stored.

    A parameter has kept its name and its shape, and its last draw is in the chains' last states.
    """
    init, found = named_leaves(run["init"]), {}
    for (name, start), support in zip(init.items(), map(decode, run["supports"]), strict=True):
        if name not in kept or kept[name].shape[2:] != start.shape:
            continue
        if run["identity"].get("keep", "None") != "None":
            last = kept[name][:8, -1].astype(float)
            states = np.hstack([x[:8].reshape(len(last), -1) for x in run["moment"]["states"]])
            with np.errstate(all="ignore"):
                forms = [x.reshape(len(x), -1, 1)[:, :8] for x in (last, support.unconstrain(last))]
            held = [np.isclose(x, states[:, None], 1e-4, 1e-4).any(2).all(1) for x in forms]
            if np.mean(held[0] | held[1]) <= 0.5:
                continue
        found[name] = name
    return found


def parameters_of(draws: PyTree, supports: PyTree, run: Mapping[str, Any] | None) -> Parameters:
    """`run` is what `sample` stored for `extend`. The draws of any other method are parameters."""
    if run is None:
        return Parameters(draws, supports, [])
    kept, names = named_leaves(draws), list(named_leaves(run["init"]))
    places = run["parameters"] if "parameters" in run else _inferred(kept, run)
    if missing := [name for name in names if places.get(name) not in kept]:
        return Parameters(None, None, missing)
    # The draws may have the user's own containers, which a loaded `init` lacks.
    unchanged = list(kept) == names == [places[name] for name in names]
    structure: Any = jax.tree.structure(draws if unchanged else run["init"])
    values, decoded = [kept[places[name]] for name in names], map(decode, run["supports"])
    return Parameters(structure.unflatten(values), structure.unflatten(decoded), [])


def check_same_posterior(stats: Mapping[str, np.ndarray], rows: Any, logdensity: Array) -> None:
    """Refuse a fit whose own log-densities, at these of its draws, are not the model's."""
    if "logdensity" not in stats:
        return
    stored = np.ravel(stats["logdensity"])[rows]
    finite = np.isfinite(stored) & np.isfinite(logdensity)
    gaps = stored[finite].astype(np.float64) - logdensity[finite]
    # A constant gap is harmless: the fit may have come from an unnormalised density.
    if finite.sum() < 0.5 * np.isfinite(stored).sum() or (
        gaps.size and gaps.std() > 0.1 + 1e-5 * np.median(abs(stored[finite]))
    ):
        raise ValueError(
            "The fit is from another model, or from other data: the log-densities that it "
            "recorded are not this model's. Pass the model and the data that made the fit."
        )
