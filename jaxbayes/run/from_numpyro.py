"""A NumPyro model as a density, a start and supports."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbayes.core.extras import require
from jaxbayes.core.trees import Array, PyTree
from jaxbayes.target import supports as ours

_SUFFIX = "_unconstrained"


class Converted(NamedTuple):
    """The arguments of `sample` that follow the key."""

    logdensity: "NumPyroDensity"
    init: dict[str, Any]
    supports: dict[str, ours.Support]


@dataclass(frozen=True, eq=False)
class NumPyroDensity:
    """The joint log-density of a NumPyro model's latent sites."""

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def _trace(self, params: PyTree) -> tuple[Array, dict[str, Any]]:
        from numpyro import distributions, handlers
        from numpyro.infer.util import log_density

        log_jacobians = []

        def value_of(site: dict[str, Any]) -> Array | None:
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise ValueError(f'The plate "{site["name"]}" subsamples. MCMC needs all the data.')
            if site["type"] != "sample" or site["name"] + _SUFFIX not in params:
                return params.get(site["name"])
            free, transform = (
                params[site["name"] + _SUFFIX],
                distributions.biject_to(site["fn"].support),
            )
            value = transform(free)
            log_jacobians.append(transform.log_abs_det_jacobian(free, value).sum())
            return value

        model = handlers.substitute(handlers.seed(self.model, 0), substitute_fn=value_of)
        value, trace = log_density(model, self.args, self.kwargs, {})
        return value + sum(log_jacobians), trace

    def __call__(self, params: PyTree) -> Array:
        return self._trace(params)[0]

    def sites(self, params: PyTree) -> dict[str, Array]:
        """Every latent and deterministic site, as NumPyro reports them. Pass it as `keep=`."""
        return {
            name: site["value"]
            for name, site in self._trace(params)[1].items()
            if site["type"] == "deterministic" or _is_latent(site)
        }


def _is_latent(site: dict[str, Any]) -> bool:
    return bool(site["type"] == "sample" and not site["is_observed"])


def _support(constraint: Any) -> ours.Support | None:
    """Our support for one of NumPyro's, if there is one and its bounds are known."""
    from numpyro.distributions import constraints

    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if constraint.is_discrete:
        return ours.discrete
    named = {"real": ours.real, "simplex": ours.simplex, "ordered_vector": ours.ordered}
    for name, support in (named | {"corr_cholesky": ours.correlation_cholesky}).items():
        if type(constraint) is type(getattr(constraints, name)):
            return support
    bounds = getattr(constraint, "lower_bound", -np.inf), getattr(constraint, "upper_bound", np.inf)
    if any(isinstance(bound, jax.core.Tracer) for bound in bounds):
        return None
    if np.all(np.asarray(bounds[0]) == 0) and np.all(np.isinf(np.asarray(bounds[1]))):
        return ours.positive
    try:
        interval = ours.interval(*bounds)
    except ValueError:
        return None
    return None if interval == ours.real else interval


def from_numpyro(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Converted:
    """The density, start and supports of a NumPyro model that is called with these arguments.

    Use it as `sample(key, *from_numpyro(model, x, y))`. A site whose support has no counterpart
    here, or depends on another site, is sampled as `NAME_unconstrained`. To get every site as
    NumPyro reports it, deterministic ones too, pass `keep=logdensity.sites`.
    """
    numpyro = require("numpyro", extra="numpyro")
    handlers, biject_to = numpyro.handlers, numpyro.distributions.biject_to

    def start(site: dict[str, Any]) -> Array | None:
        if not _is_latent(site) or site["value"] is not None or site["fn"].support.is_discrete:
            return None
        transform = biject_to(site["fn"].support)
        shape = site["kwargs"]["sample_shape"] + site["fn"].shape()
        return transform(jax.numpy.zeros(transform.inverse_shape(shape)))

    def latent_sites(**substitution: Any) -> dict[str, Any]:
        seeded = handlers.substitute(handlers.seed(model, 0), **substitution)
        trace = handlers.trace(seeded).get_trace(*args, **kwargs)
        return {name: site for name, site in trace.items() if _is_latent(site)}

    sites, found = latent_sites(substitute_fn=start), {}

    def find_supports(values: dict[str, Array]) -> None:
        # With only the latent values traced, a bound is traced just if it depends on one.
        with jax.ensure_compile_time_eval():
            found.update(
                {n: _support(s["fn"].support) for n, s in latent_sites(data=values).items()}
            )

    jax.eval_shape(find_supports, {name: site["value"] for name, site in sites.items()})
    init, supports = {}, {}
    for name, site in sites.items():
        if (support := found[name]) is None:
            init[name + _SUFFIX] = np.asarray(biject_to(site["fn"].support).inv(site["value"]))
        else:
            init[name], supports[name] = np.asarray(site["value"]), support
    return Converted(NumPyroDensity(model, args, kwargs), init, supports)
