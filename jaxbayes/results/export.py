"""A fit as ArviZ holds one, in both its versions."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxbayes.core import batches, weights
from jaxbayes.core.backend import full_precision
from jaxbayes.core.compile import Program
from jaxbayes.core.extras import require
from jaxbayes.core.trees import Array, PyTree, named_leaves, take, to_host
from jaxbayes.results.labels import Coords, Dims, Labels
from jaxbayes.results.parameters import check_same_posterior
from jaxbayes.target import Model, prepare_data
from jaxbayes.target.checks import check_model
from jaxbayes.target.generative import GenerativeModel, bind

if TYPE_CHECKING:
    from jaxbayes.results.fit import Fit

Group = dict[str, np.ndarray]
_ARVIZ_NAMES = {
    "acceptance": "acceptance_rate",
    "depth": "tree_depth",
    "gradients": "n_steps",
    "logdensity": "lp",
    "reached_max_depth": "reached_max_treedepth",
}
_DATA = "observed_data", "constant_data"


def _terms(model: Model, params: PyTree, data: PyTree) -> tuple[Array, Array]:
    return model.log_likelihood(params, data), model(params, data)


def _log_likelihood(fit: "Fit", model: Model, data: PyTree) -> np.ndarray:
    if not isinstance(model, Model):
        raise TypeError(
            f"to_arviz needs jaxbayes.Model(log_prior, log_likelihood), but it got {model!r:.60}."
        )
    draws = fit._parameters().require("The log-likelihood").draws
    check_model(model, take(draws, (0, 0)), data)
    with full_precision():
        values, densities = batches.map_draws(Program(_terms, model), batches.pooled(draws), data)
    check_same_posterior(fit.stats, slice(None), densities)
    return values.reshape(jax.tree.leaves(draws)[0].shape[:2] + values.shape[1:])


def _response(arrays: Group, shape: tuple[int, ...] | None, named: list[str]) -> str | None:
    """Which array of the data has been observed, where that is clear."""
    alike = [name for name, array in arrays.items() if array.shape == shape]
    choices = named, ["y"] * ("y" in arrays), alike
    return next((names[0] for names in choices if len(names) == 1), None)


def _data_groups(
    arrays: Group, likelihood: np.ndarray | None, observed: str | None, replicas: Mapping[str, Any]
) -> dict[str, Group]:
    """ArviZ pairs a response with its replicas and its log-likelihood by their common name."""
    if observed is not None and observed not in arrays:
        raise ValueError(f"observed is {observed!r}, but data has {list(arrays)}.")
    groups = {g: to_host(named_leaves(x)) for g, x in replicas.items() if isinstance(x, Mapping)}
    bare = {g: np.asarray(x) for g, x in replicas.items() if x is not None and g not in groups}
    named = [name for name in arrays if any(name in group for group in groups.values())]
    shapes = [x.shape[2:] for x in (*bare.values(), likelihood) if x is not None]
    response = observed or _response(arrays, next(iter(shapes), None), named)
    if bare and arrays and response is None:
        raise ValueError(f"Say which of {list(arrays)} the replicas are of, with observed=.")
    groups |= {group: {response or "y": values} for group, values in bare.items()}
    for group, name in ((g, name) for g in groups for name in groups[g] if name in arrays):
        if groups[group][name].shape[2:] != arrays[name].shape:
            raise ValueError(
                f"{name!r} has shape {arrays[name].shape} in data, so {group} needs (chains, "
                f"draws) and then that, as simulate gives, but it has {groups[group][name].shape}."
            )
    # ArviZ's predictive plots want replicas of all that was observed.
    responses = {*named, response} if groups or observed else set(arrays)
    groups["observed_data"] = {name: x for name, x in arrays.items() if name in responses}
    groups["constant_data"] = {name: x for name, x in arrays.items() if name not in responses}
    if likelihood is not None:
        groups["log_likelihood"] = {response or "y": likelihood}
    return groups


def _plain(name: str, taken: Any) -> str:
    plain = name.replace("/", ".")
    while plain != name and plain in taken:
        plain += "'"
    return plain


def _dataset(group: Group, labels: Labels, sampled: bool) -> Any:
    """xarray lets no axis share its name with a variable, or with another axis of an array."""
    import xarray

    leading = ["chain", "draw"] * sampled
    if clash := set(leading) & set(group):
        raise ValueError(f'ArviZ keeps the name "{clash.pop()}" for an axis. Rename it.')
    variables: dict[str, Any] = {}
    coords = {}
    for name, values in group.items():
        plain, axes, shape = _plain(name, {*group, *variables}), [], values.shape[len(leading) :]
        known = labels.dims.get(name, [])
        known = known if len(known) == len(shape) else [None] * len(shape)
        for number, (axis, size) in enumerate(zip(leading + known, values.shape, strict=True)):
            own = (axis or f"{plain}_dim_{number - len(leading)}").replace("/", ".")
            while own in axes or own in group:
                own += "_bis"
            axes.append(own)
            coords[own] = labels.coords.get(axis or "", np.arange(size))
        variables[plain] = axes, values
    return xarray.Dataset(variables, coords, {"inference_library": "jaxbayes"})


def to_arviz(
    fit: "Fit",
    model: Model | None,
    data: PyTree,
    observed: str | None,
    replicas: Mapping[str, PyTree],
    dims: Dims | None,
    coords: Coords | None,
) -> Any:
    """See `Fit.to_arviz`."""
    model, data = bind(model, data)
    arviz, data = require("arviz", extra="arviz"), prepare_data(data, allow_nan=True)
    arrays = {"y" if name == "params" else name: x for name, x in named_leaves(data).items()}
    if isinstance(model, GenerativeModel):
        first = take(fit._parameters().require("The log-likelihood").draws, (0, 0))
        arrays |= (responses := Program(model._observations)(first, data))
        observed = observed or next(iter(responses), None)
    posterior = to_host(named_leaves(fit.draws) | named_leaves(fit.derived))
    shapes = {name: leaf.shape[2:] for name, leaf in posterior.items()}
    shapes |= {name: array.shape for name, array in arrays.items()}
    labels = Labels.of(shapes, dims, coords, fit)
    likelihood = None if model is None else _log_likelihood(fit, model, data)
    stats = {_ARVIZ_NAMES.get(name, name): values for name, values in fit.stats.items()}
    if fit.log_weights is not None:
        generator, count = np.random.default_rng(0), fit.log_weights.size
        chosen = weights.systematic(generator, fit.log_weights, count)[None]
        posterior, stats, likelihood = take(batches.pooled((posterior, stats, likelihood)), chosen)
    groups = {"posterior": posterior, "sample_stats": stats}
    groups |= _data_groups(to_host(arrays), likelihood, observed, replicas)
    datasets = {g: _dataset(group, labels, g not in _DATA) for g, group in groups.items() if group}
    if int(arviz.__version__.split(".")[0]) >= 1:
        import xarray

        return xarray.DataTree.from_dict(datasets)
    return arviz.InferenceData(**datasets)
