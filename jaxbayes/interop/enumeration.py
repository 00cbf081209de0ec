"""Sum out the discrete sites that are marked for enumeration, with funsor, as NumPyro does.

NumPyro gives only the total. To keep the prior and each observation apart, the sites are put in
groups that share enumerated sites, and each group is summed within the plates that hold all of it.
"""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from jaxbayes.core.extras import require
from jaxbayes.core.trees import Array
from jaxbayes.interop import sites
from jaxbayes.interop.sites import Choose, Site


class Enumeration:
    """One run of a model, in which the sites in `names` take all their values at once."""

    def __init__(
        self, call: Callable[[], Any], choose: Choose, names: Collection[str], depth: int
    ) -> None:
        """`depth` is the number of axes that plates take up."""
        self._funsor = require("funsor", extra="numpyro")
        from numpyro import handlers, validation_enabled
        from numpyro.contrib.funsor import plate_to_enum_plate, trace

        self._call, self._choose, self._names, self._depth = call, choose, set(names), depth
        with validation_enabled(False), plate_to_enum_plate(), handlers.trace() as whole:
            self.trace = trace(self._model(observed=True)).get_trace()
        self.deterministic = {n: x["value"] for n, x in whole.items() if sites.is_deterministic(x)}
        """The values of those outside loops."""
        self._sites = [site for site in self.trace.values() if site["type"] == "sample"]
        self._is_series = any(x.startswith("_time") for site in self._sites for x in _axes(site))

    def _model(self, *, observed: bool) -> Any:
        from numpyro.contrib.funsor import enum

        def choose(site: Site) -> Array | None:
            if site["name"] in self._names:
                site["infer"]["enumerate"] = "parallel"
            elif site["is_observed"]:
                site["fn"] = site["fn"] if observed else site["fn"].mask(False)
                site["value"] = jnp.asarray(site["value"])
            return self._choose(site)

        return enum(sites.substituted(self._call, choose), -self._depth - 1)

    def _total(self, *, observed: bool) -> Array:
        from numpyro.contrib.funsor import log_density

        return log_density(self._model(observed=observed), (), {}, {})[0]

    def log_prior(self) -> Array:
        """The density of the latent sites that are not summed out."""
        if self._is_series:
            return self._total(observed=False)
        return self._summed(list(filter(sites.is_latent, self._sites)), set()).data

    def log_joint(self) -> Array:
        if self._is_series:
            return self._total(observed=True)
        return self._summed(self._sites, set()).data

    def log_likelihoods(self) -> list[Array]:
        """A term for each set of observations that is independent of the others."""
        if self._is_series:
            return [self.log_joint() - self.log_prior()]
        terms = []
        for group in self._groups():
            if not any(map(sites.is_observed, group)):
                continue
            kept = set.intersection(*map(_plates, group))
            term = self._summed(group, kept)
            if latent := list(filter(sites.is_latent, group)):
                term -= self._summed(latent, kept)
            terms.append(term.align(tuple(x for x in _axes(group[0]) if x in term.inputs)).data)
        return terms

    @property
    def shared(self) -> list[str]:
        """The enumerated sites outside every plate and series."""
        names = [] if self._is_series else sorted(self._names)
        return [name for name in names if not _plates(self.trace[name])]

    def draw_shared(self, key: Array) -> dict[str, Array]:
        """Those sites, from their posterior given the observations."""
        names = [name for name in self.shared if self.trace[name]["value"].size > 1]
        table = self._summed(self._sites, set(names)).align(tuple(names)).data
        chosen = jnp.unravel_index(jax.random.categorical(key, table.ravel()), table.shape)
        return {n: self.trace[n]["value"].ravel()[i] for n, i in zip(names, chosen, strict=True)}

    def _groups(self) -> list[list[Site]]:
        groups: list[tuple[set[str], list[Site]]] = []
        for site in self._sites:
            names, members = self._names.intersection(_axes(site)), [site]
            for other, others in [group for group in groups if group[0] & names]:
                names, members = names | other, others + members
            groups = [group for group in groups if not group[0] & names] + [(names, members)]
        return [members for _, members in groups]

    def _summed(self, group: list[Site], kept: set[str]) -> Any:
        """The sites' joint log-density, as a function of the `kept` plates and enumerated sites."""
        funsor, factors = self._funsor, []
        for site in group:
            terms, names = sites.log_prob(site), site["infer"]["dim_to_name"]
            factors.append(funsor.to_funsor(terms if names else terms.sum(), funsor.Real, names))
        plates = frozenset().union(*map(_plates, group))
        with funsor.interpretations.lazy:
            total = funsor.sum_product.sum_product(
                funsor.ops.logaddexp, funsor.ops.add, factors, (plates | self._names) - kept, plates
            )
        return funsor.optimizer.apply_optimizer(total)


def _axes(site: Site) -> list[str]:
    """The plates and enumerated sites along which a site's log-density varies, from the left."""
    return [name for _, name in sorted(site["infer"]["dim_to_name"].items())]


def _plates(site: Site) -> set[str]:
    return {frame.name for frame in site["cond_indep_stack"] if frame.dim is not None}
