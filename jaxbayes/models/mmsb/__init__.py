"""The mixed-membership stochastic blockmodel (Airoldi, Blei, Fienberg and Xing 2008)."""

from jaxbayes.models.mmsb.fitting import fit, prepare
from jaxbayes.models.mmsb.network import read_edges
from jaxbayes.models.mmsb.result import Fit, load
from jaxbayes.models.mmsb.sweep import gibbs, logdensity

__all__ = ["Fit", "fit", "gibbs", "load", "logdensity", "prepare", "read_edges"]
