"""Check that a fit or an estimate belongs to a model, and get its draws."""

import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core import batches
from jaxbayes.core.compile import fresh_jaxpr
from jaxbayes.core.trees import Array, PyTree, named_leaves, take
from jaxbayes.estimation.estimate import Estimate
from jaxbayes.results import parameters
from jaxbayes.results.fit import Fit
from jaxbayes.results.problems import Problem, warn
from jaxbayes.target import Model, Target
from jaxbayes.target.checks import check_density
from jaxbayes.target.density import LogDensity
from jaxbayes.target.supports import real, resolve


class Draws(NamedTuple):
    """Parameter values along one leading axis."""

    values: PyTree
    log_weights: np.ndarray | None
    shape: tuple[int, ...]
    """The leading axes that they had: (chains, draws) for a fit."""


def is_point(source: Any) -> bool:
    """Whether `source` is a single estimate, not a batch of them or a fit."""
    return isinstance(source, Estimate) and np.ndim(source.converged) == 0


def draws_of(source: Fit | Estimate) -> Draws:
    """All that a fit kept of its draws; or an estimate, or each of a batch of them, as draws."""
    if isinstance(source, Estimate):
        shape = np.shape(source.converged)
        return Draws(batches.pooled(source.params, len(shape)), None, shape)
    if not isinstance(source, Fit):
        raise TypeError(
            "This needs a Fit, as sample or laplace returns, or an Estimate, as mle or "
            f"map_estimate returns, but it got {type(source).__name__}."
        )
    kept = named_leaves(source.draws)
    if changed := ", ".join(f'"{name}"' for name in source._parameters().missing if name in kept):
        message = (
            f"keep= stored other values under the name of the parameter {changed}, and those are "
            "what is used here. Give them a name of their own, with derived=."
        )
        warn([Problem("keep", message)])
    return _pooled(source, source.draws)


def _pooled(fit: Fit, draws: PyTree) -> Draws:
    log_weights = None if fit.log_weights is None else np.ravel(fit.log_weights)
    return Draws(batches.pooled(draws), log_weights, np.shape(jax.tree.leaves(draws)[0])[:2])


def parameters_of(fit: Fit, caller: str) -> Draws:
    """The draws of the parameters and of nothing else, for the model that made the fit."""
    return _pooled(fit, fit._parameters().require(caller).draws)


def draws_for(model: Model, source: Fit | Estimate, data: PyTree) -> Draws:
    """The parameters if they are all that `model` needs, or else whatever the fit kept."""
    if isinstance(source, Fit) and not (found := source._parameters()).missing:
        with contextlib.suppress(ValueError):
            check_belongs(model, take(found.draws, (0, 0)), data)
            return _pooled(source, found.draws)
    return draws_of(source)


def check_belongs(model: LogDensity, position: PyTree, data: PyTree) -> None:
    """Refuse parameters that the model cannot read. `position` is one draw."""
    try:
        check_density(model, position, data)
        if isinstance(model, Model):
            resolve(position, model.supports)
    except (KeyError, IndexError, AttributeError, TypeError, ValueError) as error:
        if str(error).startswith(("log_likelihood", "log_prior", "data has", "An index")):
            raise
        shapes = {name: np.shape(leaf) for name, leaf in named_leaves(position).items()}
        raise ValueError(
            f"The model cannot be evaluated at the fit's parameters, {shapes}, with this data "
            f"({type(error).__name__}: {error}). Is the fit from another model, or made with "
            "keep=, or does the data have another form?"
        ) from error


def check_supports(model: Model, draws: PyTree) -> None:
    """Refuse draws outside the model's supports, but let pass those rounded onto an edge."""
    pairs = zip(named_leaves(draws).items(), resolve(draws, model.supports), strict=True)
    for (name, leaf), support in pairs:
        if support != real and not np.all(support.contains(leaf)):
            with np.errstate(all="ignore"):
                outside = np.isnan(support.unconstrain(leaf)).any()
            if outside:
                raise ValueError(
                    f'The fit has values of "{name}" outside the model\'s support, {support}. '
                    "Is it from another model?"
                )


def unread_parameters(model: LogDensity, position: PyTree, data: PyTree) -> list[Problem]:
    """A parameter that neither the prior nor the likelihood reads belongs to another model."""
    jaxpr = fresh_jaxpr(lambda p, d: Target(model, d).inside(p), position, data)[0].jaxpr
    read = {id(v) for inputs in (jaxpr.outvars, *(e.invars for e in jaxpr.eqns)) for v in inputs}
    pairs = zip(named_leaves(position), jaxpr.invars, strict=False)
    if unread := ", ".join(f'"{name}"' for name, variable in pairs if id(variable) not in read):
        message = f"The model never reads {unread}, so the fit may be from another model."
        return [Problem("other_model", message)]
    return []


def check_same_posterior(fit: Fit, rows: Any, logdensity: Array) -> None:
    """Refuse a fit whose own log-densities, at these of its draws, are not the model's."""
    parameters.check_same_posterior(fit.stats, rows, logdensity)


def inherited_problems(fit: Fit, what: str) -> list[Problem]:
    """One problem for all those of the fit that could bias a result made from it."""
    kinds = [p.kind for p in fit.problems if not p.kind.startswith(("ess", "tree_depth"))]
    if not kinds:
        return []
    message = (
        f"The fit has problems ({', '.join(kinds)}), so {what} may be wrong by more than its "
        "standard error. See fit.problems."
    )
    return [Problem("fit", message)]
