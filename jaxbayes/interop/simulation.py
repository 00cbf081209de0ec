"""Draw from a NumPyro model's prior, and replicate its observations."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from jaxbayes.core.trees import Array
from jaxbayes.interop import sites
from jaxbayes.interop.arguments import Call
from jaxbayes.interop.sites import Choose, Site
from jaxbayes.interop.survey import Survey
from jaxbayes.target.generative import Params


def _draw(site: Site) -> Array:
    import numpyro

    try:
        return site["fn"](rng_key=numpyro.prng_key(), sample_shape=site["kwargs"]["sample_shape"])
    except NotImplementedError:
        raise ValueError(
            f'The site "{site["name"]}" cannot be drawn from, as an improper prior cannot. Give it '
            "a distribution that has a sampler."
        ) from None


def _is_reweighted(site: Site) -> bool:
    from numpyro import distributions as dist

    fn = sites.unmasked_if_unused(site)
    while isinstance(fn, dist.ExpandedDistribution | dist.Independent):
        fn = fn.base_dist
    return site["scale"] is not None or isinstance(fn, dist.MaskedDistribution)


def draw_prior(key: Array, call: Call, survey: Survey) -> Params:
    """A position, with the observations held at their values."""
    trace = sites.run(
        call, lambda site: _draw(site) if site["name"] in survey.shapes else None, key
    )
    values = {name: trace[name]["value"] for name in survey.shapes}
    for name in values:
        if _is_reweighted(trace[name]):
            raise ValueError(
                f'The site "{name}" is masked or scaled, so its draws do not follow the prior that '
                "the density has. Pass a proposal of your own, with its log-density."
            )
    position = {name: values[name] for name in survey.supports}
    return position | unconstrained(call, sites.from_params(values, {}), survey.aliases)


def unconstrained(call: Call, choose: Choose, aliases: Mapping[str, str]) -> Params:
    """The aliases of the values that `choose` gives."""
    from numpyro.distributions import biject_to

    def recording(site: Site) -> Array | None:
        value = choose(site)
        if site["name"] in aliases:
            inverse = biject_to(site["fn"].support).inv
            sites.record(site, inverse(sites.at_this_step(site, value)))
        return value

    found = sites.recorded(sites.run(call, recording)) if aliases else []
    return {aliases[name]: free for name, free in found}


def replicate(key: Array, call: Call, survey: Survey, params: Params) -> Params:
    """Every site that `params` does not give, with new draws in place of the observations."""
    given = sites.from_params(params, survey.aliases, None)

    def choose(site: Site) -> Array | None:
        if sites.is_factor(site):
            return None
        if not site["is_observed"]:
            value = given(site)
            in_scan = "_scan_current_index" in site["infer"]
            if value is not None and not in_scan and jnp.shape(value) != sites.shape_of(site):
                raise ValueError(
                    f'"{site["name"]}" has shape {jnp.shape(value)} in the fit, but shape '
                    f"{sites.shape_of(site)} with this data. To draw it afresh, leave it out."
                )
            return _draw(site) if value is None and site["value"] is None else value
        # Without a plate, only the observations say how many there are.
        fn, seen = site["fn"], np.shape(site["value"])
        batch = seen[: len(seen) - fn.event_dim]
        if all(
            1 in pair or pair[0] == pair[1]
            for pair in zip(batch[::-1], fn.batch_shape[::-1], strict=False)
        ):
            site["fn"] = fn.expand(np.broadcast_shapes(batch, fn.batch_shape))
        return _draw(site)

    return {
        name: site["value"]
        for name, site in sites.run(call, choose, key).items()
        if sites.is_deterministic(site) or (site["type"] == "sample" and not sites.is_factor(site))
        if name not in params and survey.aliases.get(name) not in params
    }
