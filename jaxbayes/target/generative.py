"""Models that come from a probabilistic program, and what every entry point does for them."""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from jaxbayes.core.trees import Array, PyTree
from jaxbayes.target.density import LogDensity, Model

P = ParamSpec("P")
T = TypeVar("T")
Params = dict[str, Array]


class GenerativeModel(Model, abc.ABC):
    """A model that holds its own data, can simulate, and may sample a parameter under an alias.

    An alias stands for a parameter that no `Support` describes, such as one whose bounds depend on
    another. It holds unconstrained coordinates, and `log_prior` includes their Jacobian. Results
    have the parameter under both names.
    """

    _aliases: Mapping[str, str]
    """For each such parameter, the name that it is sampled under."""
    _shared: tuple[str, ...]
    """Parameters that are summed out and that all observations share."""

    @abc.abstractmethod
    def draw_prior(self, key: Array) -> Params:
        """One position from the distribution that `log_prior` describes."""

    @abc.abstractmethod
    def simulate(self, key: Array, params: Params, data: PyTree = None) -> Params:
        """Run the model forwards, drawing the observations and whatever `params` lacks."""

    @abc.abstractmethod
    def _bound(self, data: PyTree) -> tuple["GenerativeModel", PyTree]:
        """The model whose arguments `data` replaces, prior included, and the data to call it with.

        That data holds every argument that can be traced, replaced or not, so that one compiled
        program serves all data sets of the same shapes. Binding the result again does nothing.
        """

    @abc.abstractmethod
    def _start(self, bound: "GenerativeModel", init: PyTree, supports: PyTree) -> tuple[Any, Any]:
        """A start and supports that were given with this model, as `bound` takes them."""

    @abc.abstractmethod
    def _with_prior(self, log_prior: LogDensity) -> "GenerativeModel":
        """This bound model with another prior."""

    @abc.abstractmethod
    def _log_prior_without_jacobians(self, params: Params) -> Array:
        """The prior of the aliased parameters themselves, whose mode `map_estimate` finds."""

    @abc.abstractmethod
    def _aliased(self, params: Params, data: PyTree) -> Params:
        """The parameters that the aliases in one position stand for."""

    @abc.abstractmethod
    def _observations(self, params: Params, data: PyTree) -> Params:
        """The observed values, under the names that `simulate` gives their replicas."""

    @abc.abstractmethod
    def _positions(self, values: Params, axes: int, *, aliased: bool = True) -> Params:
        """A result's values, with `axes` leading axes, with each parameter under just one name."""

    @abc.abstractmethod
    def _without_data(self) -> "GenerativeModel":
        """The model that hands out no data when it is bound, as in the first release."""

    @abc.abstractmethod
    def _first_release_start(self, init: PyTree, supports: PyTree) -> tuple[Any, Any]:
        """The start and the supports that the program which gave these had in that release."""


def bind(model: Any, data: PyTree) -> tuple[Any, PyTree]:
    """The model and the data to compute with. Other densities and their data stay as they are."""
    return model._bound(data) if isinstance(model, GenerativeModel) else (model, data)


def bind_problem(
    model: LogDensity, init: PyTree, supports: PyTree, data: PyTree
) -> tuple[Any, PyTree, PyTree, PyTree]:
    """`bind`, with the start and the supports, which new data may change."""
    if not isinstance(model, GenerativeModel):
        return model, init, supports, data
    bound, data = model._bound(data)
    return bound, *model._start(bound, init, supports), data


def aliases_of(model: Any) -> Mapping[str, str]:
    """The alias of each parameter that has one."""
    return model._aliases if isinstance(model, GenerativeModel) else {}


def with_aliased(model: Any, params: PyTree, data: PyTree) -> PyTree:
    """One position, with the parameters that its aliases stand for."""
    return params | model._aliased(params, data) if aliases_of(model) else params


def with_prior(model: Model, log_prior: LogDensity) -> Model:
    """A bound model with another prior."""
    if isinstance(model, GenerativeModel):
        return model._with_prior(log_prior)
    return Model(log_prior, model.log_likelihood, model.supports)


def unpacks(function: Callable[P, T]) -> Callable[P, T]:
    """Let a function that needs no start take `*from_numpyro(...)` in place of its model."""

    @functools.wraps(function)
    def wrapped(*args: Any, **options: Any) -> T:
        for place, arg in enumerate(args[:2]):
            following = args[place + 1 : place + 3]
            if isinstance(arg, GenerativeModel) and [*map(type, following)] == [dict, dict]:
                return function(*args[: place + 1], *args[place + 3 :], **options)
        return function(*args, **options)

    return wrapped
