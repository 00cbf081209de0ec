"""Latent Dirichlet allocation (Blei, Ng and Jordan 2003), by collapsed Gibbs sampling."""

from jaxbayes.models.lda.evaluation import perplexity
from jaxbayes.models.lda.fitting import fit, prepare
from jaxbayes.models.lda.readers import read_ldac, read_uci, read_vocabulary
from jaxbayes.models.lda.result import Fit, load
from jaxbayes.models.lda.sweep import gibbs, logdensity

__all__ = [
    "Fit",
    "fit",
    "gibbs",
    "load",
    "logdensity",
    "perplexity",
    "prepare",
    "read_ldac",
    "read_uci",
    "read_vocabulary",
]
