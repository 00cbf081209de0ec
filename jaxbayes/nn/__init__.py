"""Any Flax NNX network made Bayesian: `fit` it, and predict with honest uncertainty."""

import jaxbayes.nn.versions  # noqa: F401
from jaxbayes.nn import metrics
from jaxbayes.nn.architectures.bert import Bert, BertClassifier
from jaxbayes.nn.architectures.lstm import LSTM
from jaxbayes.nn.architectures.mlp import MLP
from jaxbayes.nn.architectures.transformer import Transformer
from jaxbayes.nn.density import as_model
from jaxbayes.nn.fitting import fit
from jaxbayes.nn.methods.full_batch import MCLMC, NUTS
from jaxbayes.nn.methods.laplace import Laplace
from jaxbayes.nn.methods.online_newton import IVON
from jaxbayes.nn.methods.optimization import MAP, Ensemble
from jaxbayes.nn.methods.stochastic import SGHMC, SGLD
from jaxbayes.nn.methods.variational import VI
from jaxbayes.nn.optimizers import ivon, ivon_moments
from jaxbayes.nn.posterior import Posterior, load
from jaxbayes.nn.predictions import Classification, Regression
from jaxbayes.nn.priors import Prior

__all__ = [
    "IVON",
    "LSTM",
    "MAP",
    "MCLMC",
    "MLP",
    "NUTS",
    "SGHMC",
    "SGLD",
    "VI",
    "Bert",
    "BertClassifier",
    "Classification",
    "Ensemble",
    "Laplace",
    "Posterior",
    "Prior",
    "Regression",
    "Transformer",
    "as_model",
    "fit",
    "ivon",
    "ivon_moments",
    "load",
    "metrics",
]
