"""Markov transitions, one a file, and the combinators that make new ones from them."""

from jaxbayes.kernels.categorical import categorical
from jaxbayes.kernels.combinators import cycle, mixture, repeat
from jaxbayes.kernels.contract import Kernel
from jaxbayes.kernels.elliptical_slice import elliptical_slice
from jaxbayes.kernels.exact import exact
from jaxbayes.kernels.gibbs import gibbs
from jaxbayes.kernels.hmc import hmc
from jaxbayes.kernels.interop import from_blackjax, to_blackjax
from jaxbayes.kernels.mala import mala
from jaxbayes.kernels.metropolis_hastings import metropolis_hastings
from jaxbayes.kernels.no_u_turn import nuts
from jaxbayes.kernels.random_walk import random_walk
from jaxbayes.kernels.slice_sampler import slice_sampler
from jaxbayes.kernels.stochastic_gradient import sghmc, sgld

__all__ = [
    "Kernel",
    "categorical",
    "cycle",
    "elliptical_slice",
    "exact",
    "from_blackjax",
    "gibbs",
    "hmc",
    "mala",
    "metropolis_hastings",
    "mixture",
    "nuts",
    "random_walk",
    "repeat",
    "sghmc",
    "sgld",
    "slice_sampler",
    "to_blackjax",
]
