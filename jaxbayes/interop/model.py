"""A NumPyro model as a `Model`, with a start and supports."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes.core import batches
from jaxbayes.core.compile import Program, signature
from jaxbayes.core.extras import require
from jaxbayes.core.trees import Array, PyTree
from jaxbayes.interop import simulation, sites, starts
from jaxbayes.interop.arguments import Call
from jaxbayes.interop.enumeration import Enumeration
from jaxbayes.interop.sites import Trace
from jaxbayes.interop.survey import Survey, survey
from jaxbayes.target import prepare_data
from jaxbayes.target.density import LogDensity
from jaxbayes.target.generative import GenerativeModel, Params
from jaxbayes.target.support import Support


class NumPyroModel(GenerativeModel):
    """Its latent sites make the prior, and its observed sites and factors the likelihood.

    Wherever it takes `data`, that is a dict of the arguments to replace.
    """

    def __init__(self, call: Call, found: Survey, *, bound: bool = False) -> None:
        derived = self._deterministic if found.deterministic else None
        super().__init__(self._log_prior, self._log_likelihood, found.supports, derived, found.dims)
        self._call, self._survey, self._is_bound = call.with_arrays(found.traced), found, bound
        self._aliases, self._shared = found.aliases, found.shared
        self.model, self.args, self.kwargs = call.model, call.args, call.kwargs

    def __repr__(self) -> str:
        name = getattr(self.model, "__name__", "model")
        return f"<NumPyro model {name} of {', '.join(self._survey.shapes)}>"

    def __call__(self, params: PyTree, data: PyTree = None) -> Array:
        if self.log_prior != self._log_prior:
            return super().__call__(params, data)
        if summed := self._enumeration(params, data):
            return summed.log_joint() + self._log_jacobian(params, data)
        trace = self._trace(params, data)
        terms = [sites.log_prob(site) for site in trace.values() if site["type"] == "sample"]
        return sum(map(jnp.sum, terms)) + sites.log_jacobian(trace)

    def sites(self, params: PyTree) -> Params:
        """Every latent and deterministic site, as NumPyro reports them. It can be `keep=`."""
        trace = self._trace(params, None)
        names = [n for n in self._survey.shapes if n in params or n not in self._survey.enumerated]
        return {name: trace[name]["value"] for name in (*names, *self._survey.deterministic)}

    def draw_prior(self, key: Array) -> Params:
        return simulation.draw_prior(key, self._call, self._survey)

    def simulate(self, key: Array, params: Params, data: PyTree = None) -> Params:
        params = self._positions(params, 0, aliased=False)
        if params and self._shared and (summed := self._enumeration(params, None)):
            key, other = jax.random.split(key)
            params = summed.draw_shared(other) | params
        return simulation.replicate(key, self._call.replaced(data), self._survey, params)

    def _trace(self, params: Params, data: PyTree) -> Trace:
        """One run. Sites that are summed out take a placeholder."""
        absent = {n: np.zeros(self._survey.shapes[n], int) for n in self._survey.enumerated}
        choose = sites.from_params(absent | dict(params), self._aliases)
        return sites.run(self._call.replaced(data), choose)

    def _enumeration(self, params: Params, data: PyTree) -> Enumeration | None:
        if not (names := [name for name in self._survey.enumerated if name not in params]):
            return None
        choose = sites.from_params(params, self._aliases, names)
        return Enumeration(self._call.replaced(data), choose, names, self._survey.depth)

    def _log_jacobian(self, params: Params, data: PyTree) -> Array:
        """From a run of its own, since an enumerated run drops what a loop records."""
        return sites.log_jacobian(self._trace(params, data)) if self._aliases else 0.0

    def _prior_terms(self, params: Params) -> tuple[Array, Array]:
        if summed := self._enumeration(params, None):
            return summed.log_prior(), self._log_jacobian(params, None)
        trace = self._trace(params, None)
        terms = [jnp.sum(sites.log_prob(s)) for s in trace.values() if sites.is_latent(s)]
        return sum(terms), sites.log_jacobian(trace)

    def _log_prior(self, params: Params) -> Array:
        return sum(self._prior_terms(params))

    def _log_prior_without_jacobians(self, params: Params) -> Array:
        return self._prior_terms(params)[0]

    def _log_likelihood(self, params: Params, data: PyTree = None) -> Array:
        if summed := self._enumeration(params, data):
            return sites.joined(summed.log_likelihoods())
        observed = filter(sites.is_observed, self._trace(params, data).values())
        return sites.joined([sites.log_prob(site) for site in observed])

    def _deterministic(self, params: Params, data: PyTree = None) -> Params:
        trace = self._trace(params, data)
        return {name: jnp.asarray(trace[name]["value"]) for name in self._survey.deterministic}

    def _aliased(self, params: Params, data: PyTree) -> Params:
        trace = self._trace(params, data)
        return {name: trace[name]["value"] for name in self._aliases}

    def _observations(self, params: Params, data: PyTree) -> Params:
        observed = filter(sites.is_observed, self._trace(params, data).values())
        return {site["name"]: site["value"] for site in observed if not sites.is_factor(site)}

    def _positions(self, values: Params, axes: int, *, aliased: bool = True) -> Params:
        if not isinstance(values, dict):
            raise TypeError(f"{self} takes its sites in a dict, but it got {values!r:.60}.")
        both = {name: alias for name, alias in self._aliases.items() if {name, alias} <= {*values}}
        dropped = {*self._survey.deterministic, *(both if aliased else both.values())}
        values = {name: value for name, value in values.items() if name not in dropped}
        if not aliased or not (lacking := [name for name in self._aliases if name in values]):
            return values
        leading = np.shape(values[lacking[0]])[:axes]
        pooled = batches.pooled(prepare_data(values), axes)
        converted = batches.map_draws(Program(self._under_aliases), pooled)
        return jax.tree.map(lambda x: x.reshape(leading + x.shape[1:]), converted)

    def _under_aliases(self, params: Params) -> Params:
        absent = {n: np.zeros(self._survey.shapes[n], int) for n in self._survey.enumerated}
        own = self._aliased(params, None)
        choose = sites.from_params(absent | params | own, {})
        free = simulation.unconstrained(self._call, choose, self._aliases)
        return free | {name: value for name, value in params.items() if name not in own}

    def _data(self) -> dict[str, Any]:
        arguments = {name: self._call.arguments[name] for name in self._survey.traced}
        return prepare_data(arguments)

    def _bound(self, data: PyTree) -> tuple["NumPyroModel", PyTree]:
        if self._is_bound:
            return self, self._data()
        call, found = self._call.replaced(data), self._survey
        changed = [n for n, x in call.arguments.items() if x is not self._call.arguments.get(n)]
        if changed:
            numeric = prepare_data({n: x for n, x in call.numeric().items() if n in found.traced})
            same_shapes = signature(numeric) == signature(self._data())
            if found.traced_bounds or not same_shapes or set(changed) - set(found.traced):
                found = survey(call)
        bound = NumPyroModel(call, found, bound=True)
        return bound, bound._data()

    @functools.cached_property
    def _init(self) -> Params:
        return starts.prior_start(self._call, self._survey, self._data())

    def _start(self, bound: GenerativeModel, init: PyTree, supports: PyTree) -> tuple[Any, Any]:
        assert isinstance(bound, NumPyroModel)
        if bound is self:
            return init, supports
        if not isinstance(init, dict):
            raise TypeError(f"init must be a dict of the model's sites, but it is {init!r:.60}.")
        before, now = self._survey, bound._survey
        if not init and not bound._init:
            raise ValueError(f"{self} has no latent site to sample, besides any that it sums out.")
        if (before.shapes, before.supports) != (now.shapes, now.supports):
            # Only what the user has changed carries over to a model of other shapes or bounds.
            init = bound._init | _changed(init, self._init)
            if isinstance(supports, dict):
                supports = now.supports | _changed(supports, before.supports)
        # A start under a site's own name was put there on purpose, so it wins over the alias.
        init = bound._positions(bound._positions(init, 0, aliased=False), 0)
        for name, value in init.items():
            if np.shape(value) != now.shapes.get(name, np.shape(value)):
                raise ValueError(
                    f'"{name}" has shape {np.shape(value)} in init, but the model\'s site has '
                    f"shape {now.shapes[name]}."
                )
        return init, supports

    def _with_prior(self, log_prior: LogDensity) -> "NumPyroModel":
        other = copy.copy(self)
        vars(other)["log_prior"] = log_prior
        return other

    def _without_data(self) -> "NumPyroModel":
        return NumPyroModel(self._call, dataclasses.replace(self._survey, traced=()))

    def _first_release_start(self, init: PyTree, supports: PyTree) -> tuple[Any, Any]:
        first_init, first_supports = starts.first_release_start(self._call, self._survey)
        first_supports |= _changed(supports or {}, self.supports)
        return first_init | _changed(init, self._init), first_supports


def _changed(given: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """The entries that are not as `from_numpyro` returned them."""
    return {n: x for n, x in given.items() if n not in own or not np.array_equal(x, own[n])}


class Converted(NamedTuple):
    """The arguments of `sample` that follow the key."""

    logdensity: NumPyroModel
    init: dict[str, Any]
    supports: dict[str, Support]


def from_numpyro(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Converted:
    """A NumPyro model that is called with these arguments, as a `Model`, a start and supports.

    Unpack it into any method, as in `sample(key, *from_numpyro(model, x, y))`. There,
    `data={"x": x2, "y": y2}` replaces arguments by name, and compiles nothing if their shapes are
    the same. Latent sites come back in `fit.draws` and deterministic ones in `fit.derived`, plates
    name the dimensions, and sites that are marked for enumeration are summed out.

    A site whose support depends on another site, or is not among `supports`, is sampled as
    `NAME_unconstrained`. `init` has it under that name, and results have it under both.

    Some arguments are static, so changing them may compile again: integers, text, arrays that hold
    NaN or that the model hands to NumPy, and float64 arrays that float32 would blur.

    Observed sites of one shape are stacked along a last axis, and sites of different shapes are
    flattened in the model's order. Where a site is summed out in a plate, `loo` leaves out whole
    elements of that plate. Along a `scan` or outside every plate, the likelihood is a single value,
    which `loo` refuses. `simulate` draws a summed-out site afresh for each row, group or series;
    one outside every plate, such as a change point, comes from its posterior given the data.
    """
    require("numpyro", extra="numpyro")
    call = Call.of(model, args, kwargs)
    found = survey(call)
    converted = NumPyroModel(call, found)
    return Converted(converted, jax.tree.map(np.array, converted._init), dict(found.supports))
