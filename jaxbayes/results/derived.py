"""What `derived=`, `dims=` and `coords=` add to a fit, checked before any method runs."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxbayes.core import batches
from jaxbayes.core.backend import full_precision
from jaxbayes.core.compile import Program
from jaxbayes.core.trees import PyTree, named_leaves
from jaxbayes.results.fit import Fit
from jaxbayes.results.labels import Coords, Dims, Labels
from jaxbayes.results.problems import printable
from jaxbayes.target import Model
from jaxbayes.target.checks import check_inputs
from jaxbayes.target.generative import GenerativeModel, aliases_of, with_aliased
from jaxbayes.target.supports import mirror

Derived = Callable[..., Mapping[str, Any]]
FUNCTIONS: weakref.WeakKeyDictionary[Fit, Derived] = weakref.WeakKeyDictionary()
"""The `derived` of each living fit, for `extend`. A fit itself holds no code, so that it saves."""


def _derive(functions: list[Derived], params: PyTree, data: PyTree) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for function in functions:
        alone = data is None and len(inspect.signature(function).parameters) == 1
        values = function(params) if alone else function(params, data)
        if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
            raise TypeError(
                'derived must return a dict of arrays by name, such as {"odds": odds}, but it '
                f"returned {type(values).__name__}."
            )
        found |= values
    return jax.tree.map(jax.numpy.asarray, found)


def _seeing_aliased(function: Derived, model: GenerativeModel) -> Derived:
    """A user's function sees each parameter under its own name too."""

    def completed(params: PyTree, data: PyTree) -> Mapping[str, Any]:
        params = with_aliased(model, params, data)
        alone = len(inspect.signature(function).parameters) == 1
        return function(params) if alone else function(params, data)

    return completed


class Annotations:
    """The derived quantities and the labels of a fit to come: the user's, over the model's."""

    def __init__(
        self,
        model: Any,
        position: PyTree,
        data: PyTree,
        derived: Derived | None,
        dims: Dims | None,
        coords: Coords | None,
        *,
        keep: Callable[[PyTree], PyTree] | None = None,
        earlier: Fit | None = None,
    ) -> None:
        if derived is not None and not callable(derived):
            raise TypeError(f"derived must be a function of (params, data), not {derived!r:.60}.")
        defaults = [x for x in (model, earlier) if isinstance(x, Model | Fit)]
        # Whoever passes `keep` has said what to store.
        brought = model.derived if isinstance(model, Model) and keep is None else None
        own = (
            _seeing_aliased(derived, model)
            if derived and isinstance(model, GenerativeModel)
            else derived
        )
        functions = [function for function in (brought, own) if function is not None]
        self._own, self._data, self._program = derived, data, Program(_derive, functions)
        with full_precision():
            self.shapes = check_inputs(self._program, position, data) if functions else {}
        taken = named_leaves(position)
        self._aliases = dict(aliases_of(model)) if keep is None else {}
        if self._aliases:
            self._aliased = Program(model._aliased)
            taken |= self._aliased.eval_shape(position, data)
        if keep is not None and (functions or dims or coords or defaults):
            taken |= named_leaves(Program(keep).eval_shape(position))
        added = named_leaves(self.shapes)
        if hidden := [a for a in added for b in taken if _overlap(a, b)]:
            raise ValueError(
                f'derived returns "{printable(hidden[0])}", which would hide the parameter of that '
                "name. Return only new quantities, under names of their own."
            )
        shapes = {name: np.shape(leaf) for name, leaf in (taken | added).items()}
        self._labels = Labels.of(shapes, dims, coords, *defaults)

    def of_draw(self, position: PyTree) -> dict[str, Any]:
        return self._program(position, self._data) if self.shapes else {}

    def add_to(self, fit: Fit, derived: PyTree = None) -> Fit:
        """`fit` with its labels, and with the `derived` values, by default those of its draws."""
        if derived is None and self.shapes:
            derived = self._of_draws(self._program, fit)
        if self._aliases:
            draws = fit.draws | self._of_draws(self._aliased, fit)
            supports = mirror(draws, fit.supports)
            fit = replace(fit, draws=draws, supports=supports, _aliases=self._aliases)
        fit = replace(fit, derived=derived or {}, **self._labels._asdict())
        fit.problems = fit._relabelled(fit.problems)
        if self._own is not None:
            FUNCTIONS[fit] = self._own
        return fit

    def _of_draws(self, program: Program, fit: Fit) -> PyTree:
        leading = jax.tree.leaves(fit.draws)[0].shape[:2]
        with full_precision():
            values = batches.map_draws(program, batches.pooled(fit.draws), self._data)
        return jax.tree.map(lambda x: x.reshape(leading + x.shape[1:]), values)


def _overlap(first: str, second: str) -> bool:
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")
