"""A start at the centre of the prior.

Compiling NumPyro's samplers, or even the density once more, would double the time of a first fit,
and a draw from a vague prior is a poor start. So each site is put at its prior's centre, given the
sites before it. Noise from the host then moves it: a hair, to leave points such as the norm of
zeros, or further if some observation or argument of a distribution is impossible there.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core import native
from jaxbayes.core.backend import float_dtype, on_cpu
from jaxbayes.core.compile import Traced, cached, signature, trace
from jaxbayes.core.trees import Array, PyTree, to_host
from jaxbayes.interop import sites
from jaxbayes.interop.arguments import Call
from jaxbayes.interop.sites import Site
from jaxbayes.interop.survey import Survey
from jaxbayes.target.generative import Params
from jaxbayes.target.supports import circular, discrete, interval, unit_vector

_MOVES = 1e-5, 0.0, *np.repeat([1.0, 2.0, 4.0, 8.0], 25)
"""The sizes of the noise that are tried in turn, in unconstrained coordinates."""


def prior_start(call: Call, survey: Survey, data: PyTree) -> Params:
    """The first position tried that is possible, or else the centre."""
    generator = np.random.default_rng(0)

    def noise(size: float) -> Params:
        draws = {n: size * generator.uniform(-1, 1, shape) for n, shape in survey.shapes.items()}
        return {name: np.asarray(draw, float_dtype()) for name, draw in draws.items()}

    still = noise(0)
    traced = trace(functools.partial(_moved_centre, call, survey), still, data)
    program = native.or_plain(lambda: _compiled(traced, still, data))
    for size in _MOVES:
        position, is_possible = to_host(program(traced, noise(size), data))
        if is_possible:
            return position
    return to_host(program(traced, still, data)[0])


def _compiled(*args: PyTree) -> native.Executable:
    """`Traced.__call__`, compiled as quickly as can be, since it runs only a few times."""
    shardings = tuple(x.sharding for x in jax.tree.leaves(args) if isinstance(x, jax.Array))
    build = functools.partial(native.lower, Traced.__call__, args, cpu=on_cpu(), once=True)
    program = cached((_compiled, signature(args), shardings, native.enabled()), build)
    program.compile()
    return program


def _moved_centre(call: Call, survey: Survey, noise: Params, data: PyTree) -> tuple[Params, Array]:
    from numpyro.distributions import biject_to

    def choose(site: Site) -> Array | None:
        if site["name"] not in noise:
            return None
        fn, shape = site["fn"], sites.shape_of(site)
        move = sites.at_this_step(site, noise[site["name"]]).reshape(shape)
        centre = jnp.broadcast_to(_centre(fn), shape)
        if fn.support.is_discrete:
            value = jnp.round(centre * jnp.exp(move) + move)
            inside = jnp.expand_dims(fn.support(value), tuple(range(-fn.event_dim, 0)))
            return jnp.where(inside, value, fn.support.feasible_like(value)).astype(int)
        if survey.supports.get(site["name"]) == unit_vector:
            return unit_vector.constrain(jnp.nan_to_num(centre) + move + 1e-3)[0]
        transform = biject_to(fn.support)
        free = jnp.nan_to_num(transform.inv(centre), posinf=0, neginf=0)
        free += jnp.resize(move, free.shape)
        sites.record(site, free)
        return transform(free)

    found = sites.run(call.replaced(data), choose)
    free = dict(sites.recorded(found))
    position = {name: found[name]["value"] for name in survey.supports}
    position |= {alias: free[name] for name, alias in survey.aliases.items()}
    checks = [x for site in found.values() if site["type"] == "sample" for x in _conditions(site)]
    return position, jnp.array([jnp.all(check) for check in checks]).all()


def _conditions(site: Site) -> Iterator[Array]:
    """What must be true for a site's density to be finite, as far as that is cheap to say."""
    from numpyro import distributions as dist

    fn, masked = site["fn"], False
    while isinstance(fn, dist.ExpandedDistribution | dist.Independent | dist.MaskedDistribution):
        fn, masked = fn.base_dist, masked or isinstance(fn, dist.MaskedDistribution)
    if masked:
        return
    if site["is_observed"] and not sites.constraint_of(site).event_dim:
        yield fn.support(jnp.asarray(site["value"]))
    for name, value in fn.get_args().items():
        constraint = fn.arg_constraints[name]
        if isinstance(value, jax.core.Tracer) and not dist.constraints.is_dependent(constraint):
            yield (
                ~jnp.isnan(value) if constraint.event_dim else constraint(value) & (value < np.inf)
            )


def _centre(fn: Any) -> Array:
    """The location or the mean, or the image of a base distribution's. NaN if there is none."""
    from numpyro import distributions as dist

    base = getattr(fn, "base_dist", fn)
    if isinstance(fn, dist.TransformedDistribution):
        value = _centre(base)
        for transform in fn.transforms:
            value = transform(value)
    elif isinstance(fn, dist.ExpandedDistribution | dist.Independent | dist.MaskedDistribution):
        value = _centre(base)
    elif not fn.event_shape and "loc" in vars(base):
        value = base.loc
    else:
        value = np.nan if fn.event_shape else vars(fn).get("scale", np.nan)  # as for a half-Cauchy
        with contextlib.suppress(NotImplementedError):
            value = jnp.where(jnp.isfinite(mean := fn.mean), mean, value)
    return jnp.broadcast_to(value, fn.shape()).astype(float)


def first_release_start(call: Call, survey: Survey) -> tuple[Params, dict[str, Any]]:
    """The start and the supports by which its checkpoints know a run: unconstrained zeros."""
    from numpyro import handlers
    from numpyro.distributions import biject_to, constraints

    def at_zero(site: Site) -> Array | None:
        if not sites.is_latent(site) or site["value"] is not None or site["fn"].support.is_discrete:
            return None
        transform = biject_to(site["fn"].support)
        return transform(jnp.zeros(transform.inverse_shape(sites.shape_of(site))))

    model = handlers.substitute(handlers.seed(lambda: call(), 0), substitute_fn=at_zero)
    found, init = handlers.trace(model).get_trace(), {}
    for name in survey.shapes:
        value = found[name]["value"]
        if name in survey.aliases:
            name, value = survey.aliases[name], biject_to(found[name]["fn"].support).inv(value)
        init[name] = np.asarray(value)
    arc = interval(constraints.circular.lower_bound, constraints.circular.upper_bound)
    supports = {name: arc if s == circular else s for name, s in survey.supports.items()}
    return init, supports | dict.fromkeys(survey.enumerated, discrete)
