"""Run a NumPyro model with chosen values, and read its sites.

Inside `scan` and `cond`, NumPyro applies only `substitute` handlers, so everything that we do to a
site is done by a substitution function. What that function computes on the way leaves the loop as
a deterministic site with a marked name, which no `scale`, `mask` or plate alters.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax.numpy as jnp

from jaxbayes.core.trees import Array

Site = dict[str, Any]
Trace = dict[str, Site]
Choose = Callable[[Site], Array | None]
"""The value of a sample site, or None to leave it as it is."""
SUFFIX = "_unconstrained"
_MARK = "\0"


def substituted(call: Callable[[], Any], choose: Choose, key: Array | None = None) -> Any:
    """The model with `choose` applied. Without a key, it adds no random numbers to a loop."""
    from numpyro import handlers

    def value_of(site: Site) -> Array | None:
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ValueError(f'The plate "{site["name"]}" subsamples. MCMC needs all the data.')
        # An enumerated loop passes its first steps a second time, under other names.
        is_repeat = site["name"].startswith("_PREV_")
        return choose(site) if site["type"] == "sample" and not is_repeat else None

    model = handlers.substitute(lambda: call(), substitute_fn=value_of)
    if key is None:
        return handlers.seed(model, 0, hide_types=["control_flow"])
    return handlers.seed(model, key)


def run(call: Callable[[], Any], choose: Choose, key: Array | None = None) -> Trace:
    """The model's sites. The distributions' arguments were checked when it was converted."""
    from numpyro import handlers, validation_enabled

    with validation_enabled(False):
        return handlers.trace(substituted(call, choose, key)).get_trace()


def is_latent(site: Site) -> bool:
    return bool(site["type"] == "sample" and not site["is_observed"])


def is_observed(site: Site) -> bool:
    """Factors count as observed, as in NumPyro."""
    return bool(site["type"] == "sample" and site["is_observed"])


def is_factor(site: Site) -> bool:
    return is_observed(site) and bool(site["infer"].get("is_auxiliary"))


def is_deterministic(site: Site) -> bool:
    """Whether it is one of the user's."""
    return site["type"] == "deterministic" and _MARK not in site["name"]


def shape_of(site: Site) -> tuple[int, ...]:
    """The shape that a draw has."""
    return tuple(site["kwargs"]["sample_shape"] + site["fn"].shape())


def constraint_of(site: Site) -> Any:
    """The support of one element, or of one vector or matrix where they are tied."""
    from numpyro.distributions import constraints

    constraint = site["fn"].support
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def at_this_step(site: Site, series: Array) -> Array:
    """Inside `scan`, the row of `series` for the step that the site is at."""
    step = site["infer"].get("_scan_current_index")
    return series if step is None else jnp.asarray(series)[step]


def record(site: Site, value: Array) -> None:
    """Keep a value that was computed for a site, for `recorded`."""
    import numpyro

    numpyro.deterministic(_MARK + site["name"], value)


def recorded(trace: Trace) -> list[tuple[str, Array]]:
    """What `record` was given, with the sites' names."""
    return [(name.split(_MARK)[1], site["value"]) for name, site in trace.items() if _MARK in name]


def from_params(
    params: Mapping[str, Array], aliases: Mapping[str, str], optional: Collection[str] | None = ()
) -> Choose:
    """Take latent values from `params`, and `record` the log Jacobian of each alias.

    Only the `optional` sites may be missing, or any if that is None.
    """
    from numpyro.distributions import biject_to

    def choose(site: Site) -> Array | None:
        name = site["name"]
        if site["is_observed"]:
            return None
        if aliases.get(name) in params:
            transform = biject_to(site["fn"].support)
            value = transform(free := at_this_step(site, params[aliases[name]]))
            record(site, jnp.sum(transform.log_abs_det_jacobian(free, value)))
            return value
        if name not in params and optional is not None and name not in optional:
            raise ValueError(
                f'The model\'s site "{name}" is not observed, and the parameters, {list(params)}, '
                "have no value for it. Pass its observations, or a start or a fit that has it."
            )
        return jnp.asarray(params[name]) if name in params else None

    return choose


def log_jacobian(trace: Trace) -> Array:
    """Of the aliases, in a trace by `from_params`."""
    return sum(jnp.sum(terms) for _, terms in recorded(trace))


def unmasked_if_unused(site: Site) -> Any:
    """The site's distribution.

    `obs_mask` makes a latent site whose entries are unused where there is an observation, and
    masks them. That leaves them improper, while a density that integrates to 1 changes nothing.
    """
    from numpyro.distributions import ExpandedDistribution, MaskedDistribution

    fn = site["fn"]
    if not site["is_observed"] and site["name"].endswith("_unobserved"):
        while isinstance(fn, ExpandedDistribution | MaskedDistribution):
            fn = fn.base_dist
    return fn


def log_prob(site: Site) -> Array:
    """The log-density of each element of a sample site."""
    from numpyro import validation_enabled

    with validation_enabled(_needs_validation(site)):
        # NumPyro would compare NumPy observations with traced bounds in NumPy, and fail.
        terms = unmasked_if_unused(site).log_prob(jnp.asarray(site["value"]))
    return terms if site["scale"] is None else site["scale"] * terms


def _needs_validation(site: Site) -> bool:
    """Whether a value may lie outside the support, where only NumPyro's check gives -inf.

    Elsewhere the check costs time, and its tolerance for a simplex rejects sound float32 values.
    """
    from numpyro import distributions as dist

    fn, constraint = site["fn"], constraint_of(site)
    while isinstance(fn, dist.ExpandedDistribution | dist.Independent | dist.MaskedDistribution):
        fn = fn.base_dist
    if type(fn) is dist.TransformedDistribution or hasattr(fn, "mixing_distribution"):
        return True  # Their declared supports can be wider than the true ones.
    if constraint is dist.constraints.real:
        return False
    return bool(site["is_observed"] or constraint.is_discrete or not constraint.event_dim)


def joined(terms: list[Array]) -> Array:
    """The log-likelihoods of several sites as one array, which keeps their rows if it can."""
    terms = [jnp.atleast_1d(part) for part in terms]
    if len({part.shape for part in terms}) != 1:
        return jnp.concatenate([part.ravel() for part in terms]) if terms else jnp.zeros(0)
    whole = terms[0] if len(terms) == 1 else jnp.stack(terms, -1)
    # A square result is taken for a column that was broadcast by mistake, unless data has one.
    return whole.ravel() if whole.shape[:1] == whole.shape[1:2] else whole
