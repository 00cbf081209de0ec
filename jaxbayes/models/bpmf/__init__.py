"""Bayesian matrix factorisation (Salakhutdinov and Mnih 2008), by Gibbs sampling."""

from jaxbayes.models.bpmf.fitting import fit, prepare
from jaxbayes.models.bpmf.ratings import read_ratings
from jaxbayes.models.bpmf.result import Fit, Prediction, Recommendation, load
from jaxbayes.models.bpmf.sweep import gibbs, logdensity

__all__ = [
    "Fit",
    "Prediction",
    "Recommendation",
    "fit",
    "gibbs",
    "load",
    "logdensity",
    "prepare",
    "read_ratings",
]
