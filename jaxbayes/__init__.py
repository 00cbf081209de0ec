"""Bayesian estimation in JAX: a pure log-density goes in, estimates and draws come out."""

from jaxbayes.loading import load
from jaxbayes.results.fit import Fit
from jaxbayes.results.problems import SamplingWarning
from jaxbayes.target import Model, with_supports
from jaxbayes.target.supports import (
    correlation_cholesky,
    discrete,
    interval,
    ordered,
    positive,
    simplex,
    unit_interval,
)

__version__ = "0.1.0"

__all__ = [
    "Fit",
    "Model",
    "SamplingWarning",
    "correlation_cholesky",
    "discrete",
    "interval",
    "load",
    "ordered",
    "positive",
    "simplex",
    "unit_interval",
    "with_supports",
]
