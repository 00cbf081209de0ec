"""What a model's sites are, found by tracing it. As a rule nothing is compiled or computed."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core.backend import float_dtype
from jaxbayes.core.trees import Array, PyTree
from jaxbayes.interop import sites
from jaxbayes.interop.arguments import Call
from jaxbayes.interop.enumeration import Enumeration
from jaxbayes.interop.sites import Site, Trace
from jaxbayes.target import prepare_data
from jaxbayes.target import supports as ours
from jaxbayes.target.support import Shape, Support


@dataclass(frozen=True)
class Survey:
    """It holds for all arguments that differ only in the values of the `traced` ones."""

    shapes: dict[str, Shape]
    """Of each latent site."""
    supports: dict[str, Support]
    aliases: dict[str, str]
    """For each sampled site that has no support of ours, the name of its unconstrained form."""
    enumerated: tuple[str, ...]
    shared: tuple[str, ...]
    """The enumerated sites that all observations share."""
    depth: int
    """The number of axes that plates take up."""
    deterministic: tuple[str, ...]
    """Those that do not depend on an enumerated site."""
    dims: dict[str, list[str | None]]
    traced: tuple[str, ...]
    """The arguments that the model can take as traced arrays."""
    traced_bounds: bool
    """Whether some support may change with their values after all."""


def survey(call: Call) -> Survey:
    """Trace as many of the arguments as the model allows: it may hand some to NumPy."""
    numeric = prepare_data(call.numeric())
    try:
        found = _survey(call, numeric)
    except Exception:
        found = _survey(call, {})  # This raises any error that is the model's own.
        for name in numeric:
            with contextlib.suppress(Exception):
                found = _survey(call, {n: numeric[n] for n in (*found.traced, name)})
    if not found.traced_bounds:
        return found
    # With only the latent values traced, a bound is traced just if it depends on one.
    exact = _survey(call.with_arrays(found.traced), {}, eager=True)
    return replace(exact, traced=found.traced, traced_bounds=exact.supports != found.supports)


def _survey(call: Call, data: dict[str, Any], *, eager: bool = False) -> Survey:
    from numpyro import handlers

    supports: dict[str, Support | None] = {}
    traced_bounds, found = set(), []

    def inspect(zero: Array, data: PyTree) -> None:
        def choose(site: Site) -> Array | None:
            if site["is_observed"] or site["value"] is not None:
                return None
            name, constraint = site["name"], sites.constraint_of(site)
            if any(isinstance(bound, jax.core.Tracer) for bound in _bounds(constraint)):
                traced_bounds.add(name)
            support = None if name in traced_bounds else _support(constraint)
            # The two branches of a `cond` may give one site different supports.
            supports[name] = support if supports.get(name, support) == support else None
            value = zero.astype(int) if constraint.is_discrete else zero
            return jnp.broadcast_to(value, sites.shape_of(site))

        traced = call.replaced(data)
        with jax.ensure_compile_time_eval() if eager else contextlib.nullcontext():
            trace = handlers.trace(sites.substituted(traced, choose)).get_trace()
        found.append(_read(traced, trace, supports, tuple(data), bool(traced_bounds)))

    jax.eval_shape(inspect, np.zeros((), float_dtype()), data)
    return found[0]


def _read(
    call: Call, trace: Trace, supports: dict[str, Any], traced: tuple[str, ...], traced_bounds: bool
) -> Survey:
    values = {name: trace[name]["value"] for name in supports if name in trace}
    enumerated = tuple(
        n for n in values if supports[n] == ours.discrete and trace[n]["infer"].get("enumerate")
    )
    frames = [f for s in trace.values() if s["type"] == "sample" for f in s["cond_indep_stack"]]
    depth, shared = max([0, *(-frame.dim for frame in frames)]), []
    deterministic = [name for name, site in trace.items() if sites.is_deterministic(site)]
    sampled = {name: value for name, value in values.items() if name not in enumerated}
    if enumerated:
        _require_plates(trace)
        summed = Enumeration(call, sites.from_params(sampled, {}, enumerated), enumerated, depth)
        shared = summed.shared
        deterministic = [
            name
            for name in deterministic
            if name in summed.deterministic
            and jnp.shape(summed.deterministic[name]) == jnp.shape(trace[name]["value"])
        ]
    return Survey(
        shapes={name: value.shape for name, value in values.items()},
        supports={name: supports[name] for name in sampled if supports[name] is not None},
        aliases={name: name + sites.SUFFIX for name in sampled if supports[name] is None},
        enumerated=enumerated,
        shared=tuple(shared),
        depth=depth,
        deterministic=tuple(deterministic),
        dims=_dims(trace),
        traced=traced,
        traced_bounds=traced_bounds,
    )


def _require_plates(trace: Trace) -> None:
    """An axis outside every plate would be taken for that of an enumerated site."""
    from numpyro.util import _validate_model

    _validate_model(trace, plate_warning="error")


def _bounds(constraint: Any) -> tuple[Any, Any]:
    if constraint.is_discrete:
        return -np.inf, np.inf
    return getattr(constraint, "lower_bound", -np.inf), getattr(constraint, "upper_bound", np.inf)


def _support(constraint: Any) -> Support | None:
    """Ours for one of NumPyro's, or None for a site that is sampled under an alias.

    Zero-sum vectors and matrices keep the aliases that stored runs and users' programs hold.
    """
    from numpyro.distributions import constraints

    if constraint.is_discrete:
        return ours.discrete
    named = {"real": ours.real, "simplex": ours.simplex, "ordered_vector": ours.ordered}
    named |= {"corr_cholesky": ours.correlation_cholesky}
    for name, support in (named | {"circular": ours.circular, "sphere": ours.unit_vector}).items():
        if type(constraint) is type(getattr(constraints, name)):
            return support
    low, high = _bounds(constraint)
    if np.all(np.asarray(low) == 0) and np.all(np.isinf(np.asarray(high))):
        return ours.positive
    try:
        interval = ours.interval(low, high)
    except ValueError:
        return None
    return None if interval == ours.real else interval


def _dims(trace: Trace) -> dict[str, list[str | None]]:
    """Each site's axes, named after the plates that it is in."""
    dims, sizes = {}, {"chain": -1, "draw": -1}  # These names are taken.
    for name, site in trace.items():
        if site["type"] != "sample" and not sites.is_deterministic(site):
            continue
        frames = [f for f in site["cond_indep_stack"] if sizes.setdefault(f.name, f.size) == f.size]
        shape = getattr(site["value"], "shape", ())
        # A deterministic site does not say where its plates' axes end, so take the last that fit.
        ends = [len(shape) - site["fn"].event_dim] if "fn" in site else range(len(shape), 0, -1)
        for end in ends:
            if frames and all(end + f.dim >= 0 and shape[end + f.dim] == f.size for f in frames):
                named = {end + frame.dim: frame.name for frame in frames}
                dims[name] = [named.get(axis) for axis in range(len(shape))]
                break
    return dims
