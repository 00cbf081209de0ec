"""Estimates from a model: modes, approximations, predictions, evidence and cross-validation."""

from jaxbayes.estimation.approximate import laplace, variational
from jaxbayes.estimation.comparison import bayes_factor, compare
from jaxbayes.estimation.cross_validation import Loo, loo
from jaxbayes.estimation.estimate import Estimate
from jaxbayes.estimation.marginal import Evidence, evidence
from jaxbayes.estimation.paths import pathfinder
from jaxbayes.estimation.point import map_estimate, mle
from jaxbayes.estimation.predictive import log_predictive, predict, simulate

__all__ = [
    "Estimate",
    "Evidence",
    "Loo",
    "bayes_factor",
    "compare",
    "evidence",
    "laplace",
    "log_predictive",
    "loo",
    "map_estimate",
    "mle",
    "pathfinder",
    "predict",
    "simulate",
    "variational",
]
