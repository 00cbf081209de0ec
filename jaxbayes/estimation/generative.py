"""Read a fit or an estimate with a generative model, such as one from NumPyro."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxbayes.core.trees import PyTree
from jaxbayes.estimation.estimate import Estimate
from jaxbayes.results.fit import Fit
from jaxbayes.target.generative import GenerativeModel, aliases_of, bind


def bind_with(model: Any, source: Any, data: PyTree, *, aliased: bool) -> tuple[Any, Any, PyTree]:
    """`bind`, and the source with each parameter under one name.

    Ask for them `aliased` to get the density that made the source. With new data an alias could
    stand for another value, so there the parameters' own names are the ones to use.
    """
    model, data = bind(model, data)
    if aliases_of(model) and isinstance(source, Fit):
        draws = model._positions(source.draws, 2, aliased=aliased)
        source = replace(source, draws=draws, supports=None, _continuation=None, _aliases={})
    elif aliases_of(model) and isinstance(source, Estimate):
        params = model._positions(source.params, np.ndim(source.converged), aliased=aliased)
        source = replace(source, params=params)
    return model, source, data


def require_independent(model: Any, caller: str) -> None:
    """Refuse a model whose observations inform each other through a sum that ties them."""
    if isinstance(model, GenerativeModel) and model._shared:
        raise ValueError(
            f'{caller} needs observations that are independent given the draws, but all share "'
            f'{model._shared[0]}", which is summed out. Remove its mark for enumeration, and give '
            "it a Gibbs block."
        )
