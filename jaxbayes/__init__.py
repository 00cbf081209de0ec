"""Bayesian estimation in JAX: a pure log-density goes in, estimates and draws come out."""

from jaxbayes.adaptation.contract import Adaptation, Window
from jaxbayes.adaptation.fisher import FisherAdaptation
from jaxbayes.estimation import (
    Estimate,
    bayes_factor,
    compare,
    evidence,
    laplace,
    log_predictive,
    loo,
    map_estimate,
    mle,
    pathfinder,
    predict,
    simulate,
    variational,
)
from jaxbayes.interop.model import from_numpyro
from jaxbayes.kernels import (
    Kernel,
    categorical,
    cycle,
    elliptical_slice,
    exact,
    from_blackjax,
    gibbs,
    hmc,
    mala,
    metropolis_hastings,
    mixture,
    nuts,
    random_walk,
    repeat,
    slice_sampler,
    to_blackjax,
)
from jaxbayes.loading import load
from jaxbayes.montecarlo import (
    check_kernel,
    check_model,
    expectation,
    importance,
    monte_carlo,
    rejection,
    resample,
    smc,
)
from jaxbayes.results.fit import Fit
from jaxbayes.results.plots import plot_predictive
from jaxbayes.results.problems import SamplingWarning
from jaxbayes.run.pure import diagnose, run_chains, warm_up
from jaxbayes.run.sampling import extend, sample
from jaxbayes.run.sharding import shard
from jaxbayes.target import Model, with_supports
from jaxbayes.target.matrices import lkj_logpdf
from jaxbayes.target.support import Support
from jaxbayes.target.supports import (
    circular,
    correlation_cholesky,
    covariance,
    discrete,
    interval,
    ordered,
    positive,
    positive_ordered,
    simplex,
    sum_to_zero,
    unit_interval,
    unit_vector,
)

__version__ = "0.1.0"

__all__ = [
    "Adaptation",
    "Estimate",
    "FisherAdaptation",
    "Fit",
    "Kernel",
    "Model",
    "SamplingWarning",
    "Support",
    "Window",
    "bayes_factor",
    "categorical",
    "check_kernel",
    "check_model",
    "circular",
    "compare",
    "correlation_cholesky",
    "covariance",
    "cycle",
    "diagnose",
    "discrete",
    "elliptical_slice",
    "evidence",
    "exact",
    "expectation",
    "extend",
    "from_blackjax",
    "from_numpyro",
    "gibbs",
    "hmc",
    "importance",
    "interval",
    "laplace",
    "lkj_logpdf",
    "load",
    "log_predictive",
    "loo",
    "mala",
    "map_estimate",
    "metropolis_hastings",
    "mixture",
    "mle",
    "monte_carlo",
    "nuts",
    "ordered",
    "pathfinder",
    "plot_predictive",
    "positive",
    "positive_ordered",
    "predict",
    "random_walk",
    "rejection",
    "repeat",
    "resample",
    "run_chains",
    "sample",
    "shard",
    "simplex",
    "simulate",
    "slice_sampler",
    "smc",
    "sum_to_zero",
    "to_blackjax",
    "unit_interval",
    "unit_vector",
    "variational",
    "warm_up",
    "with_supports",
]
