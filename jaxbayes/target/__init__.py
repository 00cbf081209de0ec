"""A log-density and its parameters: supports, flattening and checks."""

from jaxbayes.target.checks import prepare_problem
from jaxbayes.target.density import Model, Target, as_target, with_supports
from jaxbayes.target.inputs import prepare_data, prepare_position
from jaxbayes.target.layout import Layout

__all__ = [
    "Layout",
    "Model",
    "Target",
    "as_target",
    "prepare_data",
    "prepare_position",
    "prepare_problem",
    "with_supports",
]
